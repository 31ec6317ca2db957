import csv
import json
import statistics

import pytest
from scipy.stats import ttest_ind

from dm3d_plugin.cli import main
from dm3d_plugin.experiments.study import difference
from tests.support import TINY_DEMO, as_options, cache_outside_home, read_metrics  # noqa: F401

NO_GDR = ["--vary", "no $GDR$", "model.backbone.block.reordering=off"]


def study(out, *words, **options):
    overrides = as_options(TINY_DEMO | {"epoch": 1} | options)
    return main(["study", "demo", "--out", str(out), "--engine", "standalone", *words, *overrides])


def test_a_study_reports_every_seed_and_trains_only_what_is_new(tmp_path, capsys):
    assert study(tmp_path, "--seeds", "3", *NO_GDR) == 0
    first = (tmp_path / "demo/seed3/model.safetensors").stat().st_mtime_ns
    assert study(tmp_path, "--seeds", "0", "3", *NO_GDR) == 0
    assert (tmp_path / "demo/seed3/model.safetensors").stat().st_mtime_ns == first

    whole, ablated = json.loads((tmp_path / "study.json").read_text())["recipes"]
    runs = [read_metrics(tmp_path / f"demo_no_gdr/seed{seed}") for seed in (0, 3)]
    assert runs[0]["training_loss"] != runs[1]["training_loss"]
    scores = [run["instance_miou"] for run in runs]
    assert ablated["instance_miou_by_seed"] == scores
    assert (ablated["instance_miou"], ablated["instance_miou_std"]) == (
        statistics.fmean(scores),
        statistics.stdev(scores),
    )
    assert whole["parameters"] == ablated["parameters"] + 1  # the one block's σ_t
    with open(tmp_path / "study.csv") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["demo", "demo: no $GDR$"]
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")

    assert whole["difference"] is None
    assert ablated["difference"] == pytest.approx(ablated["instance_miou"] - whole["instance_miou"])
    assert whole["macs"] >= ablated["macs"] > 0 and whole["latency_ms"] > 0 and whole["peak_bytes"] > 0
    assert r"| demo: no \$GDR\$ |" in (tmp_path / "study.md").read_text()
    assert f"demo: no \\$GDR\\$ & {ablated['instance_miou']:.4f} $\\pm$" in (tmp_path / "study.tex").read_text()

    capsys.readouterr()
    assert study(tmp_path, "--seeds", "0", epoch=2) == 1
    assert "trained with epoch=1 (now 2)" in capsys.readouterr().err


def test_a_difference_has_welchs_interval():
    scores, baseline = [0.91, 0.92, 0.9], [0.8, 0.88, 0.85]
    interval = ttest_ind(scores, baseline, equal_var=False).confidence_interval()
    assert list(difference(scores, baseline).values()) == pytest.approx([0.91 - 2.53 / 3, *interval])
    assert list(difference([1, 1], [0.5, 0.5]).values()) == [0.5] * 3
    assert list(difference([1], [0.5]).values()) == [0.5, None, None]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vary", "model.backbone.depth=2"], "takes a name and then"),
        (["--vary", "a", "seed=1"], "sets seed itself"),
        (["--vary", "a", "model.backbone.block.reordering=of"], "Unknown reordering 'of'"),
        (["--vary", "a b", "epoch=1", "--vary", "A-B", "epoch=2"], "a distinct name"),
    ],
)
def test_a_bad_study_is_refused_before_any_training(words, message, tmp_path, capsys):
    assert study(tmp_path / "out", *words) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
