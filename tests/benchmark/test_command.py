import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from dm3d_plugin import build_model
from dm3d_plugin.benchmark import cases, networks
from dm3d_plugin.cli import main
from dm3d_plugin.config.overrides import load_config
from tests.host.harness import needs_pointcept
from tests.support import ROOT, TINY_BACKBONE, as_options

TINY = as_options(TINY_BACKBONE)
QUICK = ["--points", "64", "--batch-size", "2", "--seconds", "0"]


@pytest.fixture
def benchmark_with(tmp_path):
    def run(*arguments, status=0):
        assert main(["benchmark", "--json", str(tmp_path / "out.json"), *arguments]) == status
        return json.loads((tmp_path / "out.json").read_text())

    return run


def test_models_side_by_side(benchmark_with, tmp_path, capsys):
    sizes = ["--points", "64", "96", "--batch-size", "2", "--seconds", "0"]
    report = benchmark_with("modelnet40_small", "shapenetpart_small", *sizes, *TINY, "compile=False")
    results, printed = report["results"], capsys.readouterr().out
    assert [(each["subject"], each["points"], each["mode"]) for each in results if "error" not in each] == [
        (subject, points, mode)
        for subject in ("modelnet40_small", "shapenetpart_small")
        for points in (64, 96)
        for mode in ("size", "inference", "training")
    ]
    size, inference, training = results[:3]
    model = build_model(load_config("modelnet40_small", TINY_BACKBONE).model.to_dict())
    assert size["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    assert f"{size['parameters']:,}" in printed and "2 × 96" in printed
    assert training["peak_bytes"] > 4 * 4 * size["parameters"]  # weights, gradients and AdamW's two moments
    assert training["clouds_per_s"] == pytest.approx(2000 / training["time_ms"]["median"])
    assert inference["graph"] == training["graph"] == torch.cuda.is_available()
    assert report["machine"]["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_bare_backbone_with_options_of_its_own(benchmark_with, tmp_path):
    narrow = [
        f"model.backbone.{each}" for each in ("stride=[2]", "enc_channels=8,8", "enc_convs=1,0", "enc_depths=0,1")
    ]
    options = [*narrow, "model.backbone.enc_mode=True", "2:model.backbone.in_channels=9"]
    plot = ["--plot", str(tmp_path / "bars.svg")]
    results = benchmark_with(
        "DM3D-v1m2", "DM3D-v1m2", *QUICK, *plot, "--only", "size", "training", "--options", *options
    )
    first, training, second, _ = results["results"]
    assert (first["subject"], second["subject"]) == ("DM3D-v1m2 (1)", "DM3D-v1m2 (2)")
    assert second["parameters"] == first["parameters"] + 3 * 8
    assert training["input"] == "rooms" and "time_ms" in training
    assert "<svg" in (tmp_path / "bars.svg").read_text(encoding="utf-8")


def test_what_cannot_run_is_listed_and_the_rest_go_on(benchmark_with, capsys):
    subjects = ["modelnet40_small", "modelnet40_small", "--only", "training", "--points", "64", "--seconds", "0"]
    options = [*TINY, "compile=False", "1:model.backbone.depht=2"]
    unbuilt, alone, pair = benchmark_with(*subjects, "--batch-size", "1", "2", *options)["results"]
    assert "depht" in unbuilt["error"] and "one cloud" in alone["error"] and "time_ms" in pair
    assert "Could not run modelnet40_small (2), training, 1 × 64 points" in capsys.readouterr().out


def test_an_interrupted_run_keeps_its_results(benchmark_with, monkeypatch, capsys):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setitem(networks.PREPARATIONS, "inference", interrupt)
    results = benchmark_with("modelnet40_small", *QUICK, *TINY, status=130)["results"]
    assert [each["mode"] for each in results] == ["size"] and "parameters" in capsys.readouterr().out


def test_every_operator(benchmark_with, monkeypatch, device, tmp_path):
    monkeypatch.setitem(cases.SCANS, device.type, [(3, 3), (1, 4)])
    monkeypatch.setitem(cases.CLOUDS, device.type, 1)
    monkeypatch.setitem(cases.ROOM_POINTS, device.type, 50)
    monkeypatch.setattr(cases, "TOKENS", 9)
    monkeypatch.setattr(cases, "SAMPLINGS", [(16, 4)])
    results = benchmark_with("--ops", "--seconds", "0")["results"]
    ours = [each for each in results if each["backend"] != "mamba-ssm"]
    assert [each for each in ours if "error" in each] == []
    assert {each["operator"] for each in ours} == {case.operator for case in cases.cases(device)}
    assert all(
        "forward_backward_ms" in each for each in ours if each["operator"] in ("selective_scan", "weighted_gather")
    )
    assert (tmp_path / "out.png").is_file()


def test_a_run_that_measures_nothing_fails(benchmark_with, monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.selective_scan_interface", None)
    results = benchmark_with("--ops", "scan", "--backends", "mamba-ssm", status=1)["results"]
    assert all("mamba_ssm" in each["error"] for each in results)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo --options epoch=3", "would change nothing"),
        ("demo --options ptv3:compile=False", "the subjects are demo"),
        ("demo --options compile=yes", "compile must be one of"),
        ("demo --options compile", "key=value"),
        ("demo --device cuda:99", "--device cuda:99 cannot be used"),
        ("demo --seconds nan", "--seconds"),
        ("demo --points 1000000 --batch-size 1000", "at most"),
        ("demo --plot out.doc", "must end in"),
        ("demo --ops", "takes no subjects"),
        ("--backends torch", "goes with --ops"),
        ("--ops convolve", "sequence_conv"),
    ],
)
def test_mistakes_are_refused_before_anything_is_measured(arguments, message, capsys):
    assert main(["benchmark", *arguments.split()]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.parametrize("name", ["metrics.json", "metrics.png"])
def test_other_files_are_not_replaced(tmp_path, name):
    (path := tmp_path / name).write_text('{"accuracy": 0.9}')
    assert main(["benchmark", "--json", str(tmp_path / "metrics.json")]) == 1
    assert path.read_text() == '{"accuracy": 0.9}'


@needs_pointcept
def test_peers_are_measured_or_listed_with_the_reason(tmp_path):
    """In a process of its own, since importing Pointcept changes the registries."""
    tool = ROOT / "tools" / "benchmark.py"
    arguments = ["ptv3", "SpUNet-v1m1", "demo", "--only", "size", "--points", "64", "--device", "cpu"]
    done = subprocess.run([sys.executable, tool, *arguments, "--json", "out.json"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    *baselines, ours = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [peer["subject"] for peer in baselines] == ["ptv3", "SpUNet-v1m1"] and ours["macs"]["scan"] > 0
    assert "enable_flash=False" in baselines[0]["notes"][0]
    if not (find_spec("spconv") or find_spec("spconv_triton")):
        assert all("spconv is not installed" in peer["error"] for peer in baselines)


@pytest.mark.skipif(find_spec("pointcept") is not None, reason="Pointcept is installed, so it cannot be hidden")
def test_without_pointcept_a_peer_is_listed_and_a_wrong_name_refused(benchmark_with, monkeypatch, capsys):
    monkeypatch.delenv("POINTCEPT_ROOT", raising=False)
    (peer,) = benchmark_with("ptv3", status=1)["results"]
    assert "POINTCEPT_ROOT" in peer["error"]
    assert main(["benchmark", "demo", "modelnet4"]) == 1
    assert "'modelnet4' is neither" in capsys.readouterr().err
