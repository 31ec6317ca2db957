import csv
import json
import statistics

import pytest

from dm3d_plugin.cli import main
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

    capsys.readouterr()
    assert study(tmp_path, "--seeds", "0", epoch=2) == 1
    assert "trained with epoch=1 (now 2)" in capsys.readouterr().err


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
