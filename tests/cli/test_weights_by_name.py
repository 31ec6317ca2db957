"""Weights that are enough by themselves: by name, and scored without a config."""

import csv
import shutil

import pytest

from dm3d_plugin import load, pretrained
from dm3d_plugin.cli import main
from dm3d_plugin.models.weights import save_weights
from tests.support import TINY_DEMO, TINY_MODELNET, dm3d, read_metrics, write_modelnet


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("named")
    options = {**TINY_MODELNET, "epoch": 1, "provenance": {"terms": "for research"}}
    assert dm3d("train", "modelnet40_small", options, data=write_modelnet(root / "data"), out=root / "shapes") == 0
    assert dm3d("train", "demo", {**TINY_DEMO, "epoch": 1}, out=root / "parts") == 0
    for name in "shapes", "parts":
        shutil.copy(root / name / "model.safetensors", root / f"{name}.safetensors")
    return root


@pytest.fixture(autouse=True)
def shipped(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "FOLDER", trained)
    monkeypatch.chdir(tmp_path)


def score(*words):
    return main(["test", "--engine", "standalone", "--out", "scores", "--overwrite", "--weights", *map(str, words)])


def test_a_name_works_as_a_path_does_and_a_file_of_that_name_wins(trained, tmp_path, capsys):
    (tmp_path / "shapes").mkdir()
    assert load("shapes").card.task == "classification"
    assert dm3d("train", "demo", {**TINY_DEMO, "epoch": 1}, weights="parts", out="tuned") == 0
    assert main(["predict", str(trained / "data/xbox/xbox_0001.txt"), "--weights", "shape"]) == 1
    assert "The shipped weights are parts, shapes." in capsys.readouterr().err
    shutil.copy(trained / "shapes/model/model_last.pth", "parts")
    assert load("parts").card.task == "classification"


def test_they_are_listed_with_their_scores_and_terms(trained, capsys):
    assert main(["weights"]) == 0
    listed = capsys.readouterr().out
    assert listed.startswith("parts\n  task: part_segmentation") and "terms: for research" in listed
    assert f"scores: accuracy {read_metrics(trained / 'shapes')['accuracy']:.4g}" in listed
    assert main(["weights", "shapes"]) == 0 and "wardrobe, xbox\n  up: y" in capsys.readouterr().out
    assert str(trained).encode() not in (trained / "shapes.safetensors").read_bytes()


def test_without_a_config_the_folders_layout_says_what_is_scored(trained, capsys):
    assert score("shapes", "--data", trained / "data") == 0
    assert read_metrics("scores")["confusion_matrix"] == read_metrics(trained / "shapes")["confusion_matrix"]
    shutil.copytree(trained / "data/xbox", "own/xbox")
    assert score("shapes", "--data", "own") == 0 and read_metrics("scores")["samples"] == 6
    assert score("shapes") == 1 and "--data" in capsys.readouterr().err


def test_weights_alone_cannot_name_a_class_that_runs_code(capsys):
    model = load("parts")
    model.card.preprocessing.insert(0, {"type": "PointClip"})
    save_weights("odd.safetensors", model, model.card)
    assert score("odd.safetensors") == 1 and "asks for 'PointClip'" in capsys.readouterr().err


def test_corruptions_are_scored_beside_the_clean_split(trained, tmp_path):
    assert score("parts", "--corruptions") == 0
    results = read_metrics("scores")
    assert results["instance_miou"] == read_metrics(trained / "parts")["instance_miou"]
    with open("scores/corruptions.csv") as file:
        written = [float(row["instance_miou"]) for row in csv.DictReader(file)]
    assert written == [row["instance_miou"] for row in results["corruptions"]] and len(written) == 22
    assert len(set(written)) > 5 and (tmp_path / "scores/corruptions.png").read_bytes().startswith(b"\x89PNG")
