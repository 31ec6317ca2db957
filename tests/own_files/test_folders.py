import json
import shutil

import numpy as np
import pytest
import torch

from dm3d_plugin import load, predict
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.data.dataset import open_clouds
from dm3d_plugin.errors import InputError
from tests.host.harness import needs_pointcept, run_patched
from tests.support import TINY_PYRAMID, command_line, dm3d, read_metrics

TINY = {**TINY_PYRAMID, "folder.points": 32, "epoch": 2}
del TINY["model.backbone.num_points"]
CLASSES = {"flat disc": (1, 0.05, 1), "=rod's": (0.05, 1, 0.05)}


def write_classes(root, layout="{name}", count=4, classes=CLASSES):
    """Files of unequal sizes, in two formats, at map coordinates."""
    rng = np.random.default_rng(len(layout))
    for name, axes in classes.items():
        folder = root / layout.format(name=name)
        folder.mkdir(parents=True)
        for index in range(count):
            coord = rng.normal(size=(20 + 25 * index, 3)) * axes + 5e6
            np.save(folder / f"{index}.npy", coord) if index % 2 else np.savetxt(folder / f"{index}.XYZ", coord)
    return root


def write_labelled(root, low=3, high=70, header="x,y,z,part"):
    """Two lumps, one above the other, and in each file a point without a position and one without a label."""
    root.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for index in range(4):
        rows = [[*rng.normal((0, 8 * (row % 2), 0)), high if row % 2 else low] for row in range(60 + 10 * index)]
        rows += [["nan", "nan", "nan", low], [0, 0, 0, ""]]
        (root / f"{index}.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return root


def files_of(name, data, split, **options):
    return open_clouds(load_config(name, {"data_root": str(data), **options}).data[split]).names


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data, options = write_classes(root / "data"), {**TINY, "epoch": 60, "optimizer.lr": 0.02, "folder.split_seed": 5}
    options["model.head.dropout"] = 0.0
    assert dm3d("train", "custom_classification", options, data=data, out=root / "run") == 0
    return data, root / "run"


def test_two_classes_of_four_files_are_learnt(trained):
    data, run = trained
    assert (read_metrics(run)["accuracy"], read_metrics(run)["samples"]) == (1, 2)
    model = load(run / "model.safetensors")
    assert [predict(model, data / name / "3.npy").label for name in CLASSES] == list(CLASSES)
    with pytest.raises(InputError, match="folder.up"):
        predict(model, data / "flat disc/3.npy", up="z")


def test_testing_follows_the_recorded_split_and_the_weights_classes(trained, tmp_path):
    data, run = trained
    weights, held_out = run / "model.safetensors", json.loads((run / "split.json").read_text())["held_out"]
    config = load_config("custom_classification", {"data_root": str(data), "weight": str(weights)}, testing=True)
    assert open_clouds(config.data.test).names == held_out != files_of("custom_classification", data, "test")
    fresh = write_classes(tmp_path / "fresh", "{name}/new", 3, {"flat disc": CLASSES["flat disc"]})
    for number, name in enumerate(("custom_classification", run / "config.py")):
        assert dm3d("test", name, data=fresh, weights=weights, out=tmp_path / str(number)) == 0
        assert [row["samples"] for row in read_metrics(tmp_path / str(number))["per_class"]] == [0, 3]


def test_the_seeded_split_keeps_a_shapes_formats_together(tmp_path):
    data = write_classes(tmp_path, count=10)
    for path in data.glob("*/*.XYZ"):
        shutil.copy(path, path.with_suffix(".txt"))
    (data / "classes.txt").write_text("disc\nrod\n")
    train, val = ({n.split(".")[0] for n in files_of("custom_classification", data, s)} for s in ("train", "val"))
    assert (len(train), len(val)) == (16, 4) and not train & val


@pytest.mark.parametrize("layout", ["{split}/{{name}}", "{{name}}/{split}"])
def test_split_folders_are_honoured(tmp_path, layout):
    for split, count in (("Train", 3), ("test", 1)):
        write_classes(tmp_path, layout.format(split=split), count)
    sizes = [len(files_of("custom_classification", tmp_path, split)) for split in ("train", "val", "test")]
    write_classes(tmp_path, layout.format(split="validation"), 2)
    sizes += [len(files_of("custom_classification", tmp_path, split)) for split in ("train", "val", "test")]
    assert sizes == [6, 2, 2, 6, 4, 2]


@pytest.mark.parametrize(("names", "keeps_head"), [(list(CLASSES), True), (["cat", "dog"], False)])
def test_fine_tuning_takes_the_weights_size_and_a_new_head_for_new_classes(trained, tmp_path, names, keeps_head):
    data = write_classes(tmp_path / "data", classes=dict(zip(names, CLASSES.values(), strict=True)))
    start, options = trained[1] / "model.safetensors", {"epoch": 1, "optimizer.lr": 1e-9}
    assert dm3d("train", "custom_classification", options, data=data, weights=start, out=tmp_path / "run") == 0
    before, after = load(start), load(tmp_path / "run/model.safetensors")
    assert torch.allclose(before.backbone.class_token, after.backbone.class_token, atol=1e-6)
    assert torch.allclose(before.head[-1].weight, after.head[-1].weight, atol=1e-6) == keeps_head
    assert after.backbone.num_points == 32


def test_either_task_starts_from_the_others_weights(classifier, segmenter, tmp_path):
    for name, data, start in (
        ("custom_classification", write_classes(tmp_path / "classes"), segmenter),
        ("custom_segmentation", write_labelled(tmp_path / "labelled"), classifier),
    ):
        assert dm3d("train", name, {"epoch": 1}, data=data, weights=start, out=tmp_path / name) == 0
        assert load(tmp_path / name / "model.safetensors").backbone.channels == load(start).backbone.channels


@pytest.mark.parametrize(
    ("labels", "options", "names"),
    [
        ((3, 70), {"folder.label": "kind", "folder.names": {70: "head"}}, {3: "3", 70: "head"}),
        (("body", "head"), {"folder.label": -1}, {0: "body", 1: "head"}),
    ],
)
def test_predictions_have_the_files_own_labels(tmp_path, labels, options, names):
    data = write_labelled(tmp_path / "data", *labels, header="x,y,z,kind")
    options = {**TINY, **options, "epoch": 30, "optimizer.lr": 0.01}
    assert dm3d("train", "custom_segmentation", options, data=data, out=tmp_path / "run") == 0
    result = predict(load(tmp_path / "run/model.safetensors"), data / "0.csv")
    assert read_metrics(tmp_path / "run")["miou"] > 0.9 and result.names == names and result.category is None
    assert result.labels[:61].tolist() == [*list(names) * 30, -1]


def test_the_classes_follow_the_files_and_the_options(tmp_path):
    def labels(**options):
        return load_config("custom_segmentation", {"data_root": str(tmp_path), **options}).data.labels

    write_labelled(tmp_path)
    assert labels() == [3, 70]
    (tmp_path / "0.csv").write_text("x,y,z,part\n0,0,0,255\n")
    assert labels() == [3, 70, 255] and labels(**{"folder.ignore": 255}) == [3, 70]


@pytest.mark.parametrize(
    ("name", "change", "options", "message"),
    [
        ("custom_classification", lambda d: shutil.rmtree(d / "flat disc"), {}, "has 1 (=rod's)"),
        ("custom_classification", lambda d: np.save(d / "x.npy", np.eye(3)), {}, "x.npy lies in no class's folder"),
        ("custom_classification", lambda d: (d / "flat disc/1.npy").write_text(""), {}, "1.npy: it is empty"),
        ("custom_classification", lambda d: write_classes(d, "val/{name}"), {}, "outside the train, val and test"),
        ("custom_classification", None, {"folder.features": "color"}, "needs each point's colour"),
        ("custom_classification", None, {"folder.size": "scannet_small"}, "different backbones"),
        ("custom_classification", None, {"model.head.num_classes": 5}, "lists 2 classes"),
        ("custom_segmentation", None, {}, "folder.label=NAME"),
    ],
)
def test_a_folder_that_cannot_work_is_explained(tmp_path, capsys, name, change, options, message):
    data = write_classes(tmp_path / "data")
    if change:
        change(data)
    assert dm3d("train", name, {**TINY, **options}, data=data, out=tmp_path / "run") == 1
    assert message in capsys.readouterr().err


def test_the_folder_must_be_named(tmp_path, capsys):
    assert dm3d("train", "custom_classification", TINY, out=tmp_path) == 1
    assert "--data" in capsys.readouterr().err


@needs_pointcept
def test_pointcept_fine_tunes_on_a_folder(segmenter, tmp_path):
    flags = dict(engine="pointcept", data=write_labelled(tmp_path / "data"), weights=segmenter, out=tmp_path / "run")
    run_patched("dm3d", *command_line("train", "custom_segmentation", {"epoch": 2}, **flags))
    assert (read_metrics(tmp_path / "run")["engine"], read_metrics(tmp_path / "run")["samples"]) == ("pointcept", 1)
    assert load(tmp_path / "run/model.safetensors").card.class_labels == [3, 70]
