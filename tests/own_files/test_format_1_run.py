"""A run folder that release 0.2 wrote, stopped after 20 of 21 epochs. Never write that fixture again."""

import json
import shutil
from pathlib import Path

import pytest

from dm3d_plugin import load
from dm3d_plugin.cli import main
from dm3d_plugin.prediction import model_input
from tests.own_files.data import write_lumps
from tests.support import dm3d, read_metrics

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1" / "run"
GAVE = json.loads((FIXTURE / "outputs.json").read_text())
FILES = ["model.safetensors", "model/model_last.pth", "model/model_best.pth"]


@pytest.fixture(autouse=True)
def beside_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURE, "run")
    Path("run/config.txt").rename("run/config.py")
    write_lumps(Path("data"))


@pytest.mark.parametrize("name", FILES)
def test_its_weights_give_what_they_gave(name):
    model = load(f"run/{name}")
    logits = model(model_input(model, "data/0.csv"))["seg_logits"]
    assert logits[:8].flatten().tolist() == pytest.approx(GAVE["first_logits"], abs=1e-4)
    assert (
        main(["test", "--engine", "standalone", "--weights", f"run/{name}", "--data", "data", "--out", "scores"]) == 0
    )
    assert (read_metrics("scores")["miou"], read_metrics("scores")["points"]) == (GAVE["miou"], GAVE["points"])


@pytest.mark.parametrize("config", ["custom_segmentation", "run/config.py"])
def test_new_files_with_the_old_names_are_all_scored(config):
    weights = shutil.copy("run/model.safetensors", ".") if config.endswith(".py") else "run/model.safetensors"
    assert dm3d("test", config, data=write_lumps(Path("new"), seed=1), weights=weights, out="scores") == 0
    assert (read_metrics("scores")["samples"], read_metrics("scores")["label_fields"]) == (5, ["kind"])


@pytest.mark.parametrize("config", ["custom_segmentation", "run/config.py"])
def test_it_resumes_and_ends_in_format_2(config, capsys):
    assert dm3d("train", config, {"epoch": 22}, data="data", out="run", resume=True) == 1
    assert "epoch=21 (now 22)" in capsys.readouterr().err
    assert dm3d("train", config, data="data", out="run", resume=True) == 0
    assert read_metrics("run")["training_loss"] == pytest.approx(GAVE["final_training_loss"], rel=1e-3)
    card = load("run/model.safetensors").card
    assert (card.label_field, card.ignored_labels, len(card.training_files)) == ("kind", [255], 4)


def test_fine_tuning_keeps_its_whole_model_and_its_split(capsys):
    options = {"folder.label": "kind", "folder.ignore": 255, "epoch": 1}
    assert dm3d("train", "custom_segmentation", options, data="data", weights="run/model.safetensors", out="new") == 0
    assert "100.0% of the parameters" in capsys.readouterr().out
    assert read_metrics("new")["files"] == json.loads(Path("run/split.json").read_text())["held_out"]
