"""What training decided holds in testing and prediction, and a score covers exactly what the user gave."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from dm3d_plugin import build_model, load, predict
from dm3d_plugin.cli import main
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.dataset import open_clouds
from dm3d_plugin.data.files import read_cloud
from dm3d_plugin.models.weights import ModelCard, save_weights
from dm3d_plugin.prediction import model_input
from tests.experiments.shrinking import tiny_options
from tests.models.test_stored_weights import FORMAT_2
from tests.own_files.data import terrain, write_csv, write_las, write_lumps
from tests.support import dm3d, read_metrics

FOLDER = {"folder.label": "kind", "folder.ignore": 255, "folder.features": "strength", "folder.up": "y"}


def tiny(root, name="custom_segmentation", **options):
    shrunk = tiny_options(name, root / "unused")
    return {key: value for key, value in shrunk.items() if key != "data_root"} | {"folder.points": 32, **options}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("decided")
    options = tiny(root, **FOLDER, epoch=20, provenance={"terms": "CC0"}) | {"optimizer.lr": 0.01}
    assert dm3d("train", "custom_segmentation", options, data=write_lumps(root / "data"), out=root / "run") == 0
    return root / "run"


@pytest.fixture
def weights(run, tmp_path):
    """Away from the run's folder."""
    return shutil.copy(run / "model.safetensors", tmp_path)


@pytest.fixture
def score(tmp_path):
    def run_test(weights, data, options=None, config="custom_segmentation"):
        assert dm3d("test", config, options, data=data, weights=weights, out=tmp_path / "scores", overwrite=True) == 0
        return read_metrics(tmp_path / "scores")

    return run_test


def test_weights_and_checkpoints_hold_the_same_decisions(run, tmp_path):
    card = load(run / "model.safetensors").card
    assert (card.task, card.label_field, card.ignored_labels, card.up) == ("object_segmentation", "kind", [255], "y")
    assert (card.class_labels, card.feature_scales, len(card.training_files)) == ([3, 70], {"strength": 255}, 4)
    assert (card.provenance["terms"], card.provenance["scores"]["miou"]) == ("CC0", read_metrics(run)["miou"])
    assert load(shutil.copy(run / "model/model_last.pth", tmp_path)).card == card
    best = load(shutil.copy(run / "model/model_best.pth", tmp_path)).card
    assert replace(best, provenance=card.provenance) == card


@pytest.mark.parametrize("flat", [False, True])
def test_a_test_repeats_trainings_score_without_its_options(run, weights, score, capsys, flat):
    results = score(weights, run.parent / "data", config=run / "config.py" if flat else "custom_segmentation")
    held_out = json.loads((run / "split.json").read_text())["held_out"]
    assert (results["miou"], results["points"], results["files"]) == (read_metrics(run)["miou"], 72, held_out)
    said = capsys.readouterr().out
    assert f"Scoring 1 file ({held_out[0]})" in said and "Label field: kind. Ignored labels: 255." in said
    assert "Left out, as trained on, or a copy of a training file: 4 files" in said


def test_every_new_file_is_scored_whatever_its_name(weights, score, tmp_path):
    results = score(weights, write_lumps(tmp_path / "new", 7, seed=1))
    assert (results["samples"], results["points"], results["left_out"]) == (7, 7 * 72, {})


def test_a_training_file_is_known_in_another_format_order_and_place(run, weights, score, tmp_path, capsys):
    trained = next(name for name in ("0.csv", "1.csv") if name not in read_metrics(run)["files"])
    cloud = read_cloud(run.parent / "data" / trained).take(np.arange(80)[::-1])
    columns = *(cloud.coord * 25.4 + 1000).T.round(2), cloud.field("intensity"), cloud.field("kind")
    write_csv(tmp_path / "new/other.txt", "x,y,z,intensity,kind", *columns)
    assert dm3d("test", "custom_segmentation", data=tmp_path / "new", weights=weights) == 1
    assert "no file to score: 1 trained on" in capsys.readouterr().err
    assert score(weights, write_lumps(tmp_path / "new", 1, seed=1))["files"] == ["0.csv"]


def test_the_files_up_axis_is_rotated_to_the_models(weights, score, tmp_path):
    cloud = read_cloud(write_lumps(tmp_path / "upright", 1, seed=1) / "0.csv")
    (x, y, z), fields = cloud.coord.T, (cloud.field("intensity"), cloud.field("kind"))
    write_csv(tmp_path / "lying/0.csv", "x,y,z,intensity,kind", x, -z, y, *fields)
    upright = score(weights, tmp_path / "upright")["confusion_matrix"]
    assert score(weights, tmp_path / "lying", {"folder.up": "z"})["confusion_matrix"] == upright
    assert score(weights, tmp_path / "lying")["confusion_matrix"] != upright


def test_the_mean_is_over_the_classes_present(weights, score, tmp_path):
    results = score(weights, write_lumps(tmp_path / "new", 1, seed=1, kinds=(3, 3, 255)))
    assert [row["points"] for row in results["per_class"]] == [72, 0]
    assert results["miou"] == results["per_class"][0]["iou"] > 0


def test_predictions_are_neither_learnt_nor_scored(run, weights, score, tmp_path, monkeypatch):
    monkeypatch.chdir(write_lumps(tmp_path / "new", seed=1))
    assert main(["predict", ".", "--weights", weights, "--no-pictures"]) == 0
    results = score(weights, ".")
    assert results["samples"] == len(results["left_out"]["written by dm3d predict"]) == 5
    data = load_config("custom_segmentation", {"data_root": "."}).data
    assert sorted(data.train.file_names + data.val.file_names) == [f"{index}.csv" for index in range(5)]
    with pytest.raises(ValueError, match="5 written by dm3d predict"):
        load_config("custom_segmentation", {"data_root": "predictions", "folder.label": "predicted_label"})


def test_fine_tuning_on_a_grown_folder_scores_nothing_that_was_trained_on(run, weights, tmp_path):
    data = shutil.copytree(run.parent / "data", tmp_path / "grown")
    write_lumps(data / "more", 3, seed=1)
    unseen = {*read_metrics(run)["files"], "more/0.csv", "more/1.csv", "more/2.csv"}
    for seed in range(4):
        options = {"data_root": str(data), "weight": weights, **FOLDER, "folder.split_seed": seed}
        held_out = load_config("custom_segmentation", options).data.val.file_names
        assert len(held_out) == 2 and set(held_out) <= unseen
    assert (
        dm3d(
            "train",
            "custom_segmentation",
            {**FOLDER, "epoch": 1},
            data=data / "more",
            weights=weights,
            out=tmp_path / "run",
        )
        == 0
    )
    card = load(tmp_path / "run/model.safetensors").card
    assert len(card.training_files) == 4 + 2 and card.provenance["started_from"]["terms"] == "CC0"


@pytest.mark.parametrize("recorded", [{"strength": 255}, {}])
def test_one_intensity_does_not_change_the_others(run, recorded):
    model, cloud = load(run / "model.safetensors"), read_cloud(run.parent / "data/0.csv")
    model.card.feature_scales, plain = recorded, cloud.field("intensity") / 255

    def seen(values):
        return model_input(model, replace(cloud, fields={"intensity": values}))["feat"][1:, 0].numpy()

    for odd in 256, 65_535:
        np.testing.assert_allclose(seen(np.r_[odd, cloud.field("intensity")[1:]]), plain[1:], atol=1e-6)
    np.testing.assert_allclose(seen(plain), plain[1:], atol=1e-6)  # fractions
    np.testing.assert_allclose(seen(plain * 65_535), plain[1:], atol=1e-6)


def test_a_dark_file_keeps_the_scale_of_training(run):
    model, cloud = load(run / "model.safetensors"), read_cloud(run.parent / "data/0.csv")
    model.card.feature_scales = {"strength": 4095}
    np.testing.assert_allclose(model_input(model, cloud)["feat"][:, 0], cloud.field("intensity") / 4095, atol=1e-6)


def test_strays_change_nothing_else_in_training_or_prediction(run, tmp_path):
    model, cloud = load(run / "model.safetensors"), read_cloud(run.parent / "data/0.csv")
    rows = np.r_[0, np.arange(80), 1]
    noisy = cloud.take(rows)
    noisy.coord[[0, -1]] = (40, 0, 0), (-3e6, 1e5, 7)
    assert np.array_equal(predict(model, noisy).labels[1:-1], predict(model, cloud).labels)
    samples = []
    for name, points in ("clean", cloud), ("noisy", noisy):
        write_csv(tmp_path / name / "0.csv", "x,y,z,label", *points.coord.T, points.field("kind"))
        samples.append(
            open_clouds(load_config("custom_segmentation", {"data_root": str(tmp_path / name)}).data.train)[0]
        )
    assert np.array_equal(samples[0]["coord"], samples[1]["coord"])


def test_resuming_and_studies_follow_moved_data_and_refuse_other_data(tmp_path, capsys):
    options = tiny(tmp_path, **FOLDER)
    first, other = write_lumps(tmp_path / "first"), write_lumps(tmp_path / "other", seed=1)

    def study(data):
        words = ["study", "custom_segmentation", "--seeds", "0", "--engine", "standalone", "--data", str(data)]
        return main([*words, "--out", str(tmp_path / "study"), "--options", *(f"{k}={v}" for k, v in options.items())])

    def resume(data):
        out = tmp_path / "study/custom_segmentation/seed0"
        return dm3d("train", "custom_segmentation", options, data=data, out=out, resume=True)

    assert study(first) == 0
    moved = first.rename(tmp_path / "moved")
    for command in study, resume:
        assert command(other) == 1 and "with other data" in capsys.readouterr().err
        assert command(moved) == 0


def test_names_in_latin_1_are_trained_on_and_reported(tmp_path):
    folders = [tmp_path / "data" / os.fsdecode(name) for name in (b"caf\xe9", b"th\xe9")]
    for seed, folder in enumerate(folders):
        for path in list(write_lumps(folder, 3, seed).iterdir()):
            path.rename(folder / (os.fsdecode(b"\xe4") + path.name))
    options = tiny(tmp_path, "custom_classification")
    assert dm3d("train", "custom_classification", options, data=tmp_path / "data", out=tmp_path / "run") == 0
    assert "caf\\xe9" in (tmp_path / "run/per_class.csv").read_text()
    words = ["--weights", str(tmp_path / "run/model/model_best.pth"), "--out", str(tmp_path / "out")]
    assert main(["predict", str(folders[0]), *words]) == 0
    assert dm3d("test", tmp_path / "run/config.py", weights=tmp_path / "run/model.safetensors") == 0


def test_a_renamed_class_folder_is_refused_with_a_checkpoint_too(classifier, tmp_path, capsys):
    model = load(classifier)
    torch.save({"state_dict": model.state_dict(), **model.card.metadata()}, tmp_path / "model.pth")
    write_lumps(tmp_path / "data/XBox", 2)
    flags = dict(data=tmp_path / "data", weights=tmp_path / "model.pth")
    assert dm3d("test", "custom_classification", **flags, out=tmp_path / "scores") == 0
    assert read_metrics(tmp_path / "scores")["per_class"][39]["samples"] == 2
    write_lumps(tmp_path / "data/aeroplane", 1, seed=1)
    assert dm3d("test", "custom_classification", **flags) == 1
    assert "the model has no class 'aeroplane'" in capsys.readouterr().err


def test_pre_training_weights_do_not_predict(run, tmp_path, capsys):
    config = load_config("pretrain/modelnet40", tiny_options("pretrain/modelnet40", tmp_path)).to_dict()
    save_weights(tmp_path / "w.safetensors", build_model(config["model"]), ModelCard.from_config(config))
    cloud = str(run.parent / "data/0.csv")
    for words in ["predict", cloud], ["inspect", cloud]:
        assert main([*words, "--weights", str(tmp_path / "w.safetensors"), "--out", str(tmp_path / "out")]) == 1
        assert "come from pre-training" in capsys.readouterr().err


def test_a_predicted_scan_is_scored_against_its_own_classification(score, tmp_path, capsys):
    weights, scan = FORMAT_2 / "scene.safetensors", write_las(tmp_path / "new/0.laz", *terrain(7, 1500, (10, 10)))
    expected = score(weights, scan.parent, config="custom_scene")
    for out, field in ("beside", []), ("over", ["--field", "classification"]):
        words = ["--weights", str(weights), "--out", str(tmp_path / out), "--no-pictures", *field]
        assert main(["predict", str(scan), *words]) == 0
    results = score(weights, tmp_path / "beside", config="custom_scene")
    assert results["miou"] == expected["miou"] < 1 and results["label_fields"] == ["classification"]
    for out, options in ("over", None), ("beside", {"folder.label": "label"}):
        assert dm3d("test", "custom_scene", options, data=tmp_path / out, weights=weights) == 1
        assert "no file to score: 1 written by dm3d predict" in capsys.readouterr().err
