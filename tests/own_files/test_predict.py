import csv
import os
from dataclasses import replace

import laspy
import numpy as np
import pytest
import torch

from dm3d_plugin import build_model, load, predict
from dm3d_plugin.cli import main
from dm3d_plugin.data.files import read_cloud
from dm3d_plugin.data.readers.synthetic import SyntheticParts
from dm3d_plugin.data.samples import OBJECT_POINTS, rotate_up
from dm3d_plugin.errors import InputError
from dm3d_plugin.models.weights import ModelCard, save_weights
from dm3d_plugin.prediction import model_input
from tests.support import TINY_DEMO, dm3d

TETRAHEDRON = "OFF4 4 0\n0 0 0\n1 0 0\n0 2 0\n0 0 3\n3 0 1 2\n3 0 1 3\n3 0 2 3\n3 1 2 3\n"


def test_units_position_and_up_axis_do_not_matter(classifier, segmenter, shape, device):
    classify, segment = load(classifier, device), load(segmenter, device)
    x, y, z = shape.T
    z_up = np.stack([x, -z, y], axis=1) / 1024 + (5e5, 5e6, 300)
    expected = predict(classify, shape).probabilities
    np.testing.assert_allclose(predict(classify, z_up, up="z").probabilities, expected, atol=1e-4)
    assert np.abs(predict(classify, z_up).probabilities - expected).max() > 1e-3
    labels = predict(segment, shape, category="lamp").labels
    assert len(set(labels)) > 1
    assert (predict(segment, z_up, up="z", category="Lamp").labels == labels).all()


@pytest.mark.parametrize(("up", "new_up"), [(a, b) for a in "xyz" for b in "xyz"])
def test_turning_never_mirrors(up, new_up):
    axes = rotate_up(np.eye(3), up, new_up)
    assert np.linalg.det(axes) == 1 and axes["xyz".index(up), "xyz".index(new_up)] == 1


def test_a_result_does_not_depend_on_its_batch_or_the_models_mode(classifier, shape, device):
    model = load(classifier, device)
    alone = predict(model, shape)
    together = predict(model.train(), [shape[:5], torch.from_numpy(shape), shape[::-1] ** 3] * 4)
    np.testing.assert_allclose(together[10].probabilities, alone.probabilities, atol=1e-5)
    assert model.training and together[0].notes and not alone.notes


def test_a_sparse_cloud_is_repeated_up_to_the_trained_count(classifier, shape):
    coord = model_input(load(classifier), shape[:16])["coord"]
    assert len(coord) == 64 and len(coord.unique(dim=0)) == 16


def test_every_point_of_a_large_cloud_gets_its_neighbours_label(segmenter, shape, device):
    model = load(segmenter, device)
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0]["coord"])))
    labels = predict(model, np.tile(shape, (100, 1)), category="Lamp").labels.reshape(100, -1)
    assert seen == [OBJECT_POINTS] and (labels == labels[0]).all() and len(set(labels[0])) > 1


def test_labels_follow_their_points_when_the_preprocessing_drops_some(segmenter, shape, device):
    model = load(segmenter, device)
    model.card.preprocessing.insert(1, dict(type="DM3DFarthestPoints", count=100))
    model.register_forward_hook(
        lambda _, x, y: {"seg_logits": torch.eye(10, device=device)[(x[0]["coord"][:, 0] > 0) * 1]}
    )
    two_lumps = shape + np.where(np.arange(300) % 2, 50, -50)[:, None]
    assert (predict(model, two_lumps, category="Table").labels == np.arange(300) % 2).all()


def test_missing_features_are_named(classifier, shape):
    card = load(classifier).card
    card.model["backbone"]["in_channels"] = 6
    model = build_model(card.model)
    with pytest.raises(InputError, match="dm3d_plugin.load"):
        predict(model, shape)
    model.card = replace(card, preprocessing=[dict(type="DM3DCollect", feat_keys=["normal"])])
    with pytest.raises(InputError, match="needs each point's normal"):
        predict(model, shape)
    normal = np.tile([0.0, 1.0, 0.0], (300, 1))
    assert model_input(model, np.hstack([shape, normal]), up="z")["feat"][0].tolist() == [0, 0, -1]


def test_weights_without_a_card_get_the_usual_preprocessing(classifier, shape):
    model = load(classifier)
    model.card = ModelCard(model.card.model)
    assert len(model_input(model, shape)["coord"]) == 1024
    assert predict(model, shape * 1000).label == predict(model, shape).label
    assert predict(model, shape).label.isdecimal()


def test_a_checkpoint_with_its_config_predicts_like_the_weights(classifier, shape, tmp_path, run_predict):
    model = load(classifier)
    torch.save({"state_dict": model.state_dict()}, tmp_path / "model.pth")
    data = dict(names=model.card.class_names, val=dict(transform=model.card.preprocessing))
    (tmp_path / "config.py").write_text(f"epoch = eval_epoch = 1\nmodel = {model.card.model}\ndata = {data}")
    np.save(tmp_path / "a.npy", shape)
    from_checkpoint = run_predict(tmp_path / "model.pth", tmp_path / "a.npy", "--config", tmp_path / "config.py")
    assert from_checkpoint[:2] == run_predict(classifier, tmp_path / "a.npy")[:2]


def test_bad_files_are_named_and_the_rest_classified(classifier, shape, tmp_path, run_predict):
    folder = tmp_path / "in"
    (folder / "none").mkdir(parents=True)
    np.savetxt(folder / "a.xyz", shape)
    rows = "\r\n".join(";".join(map(str, [*row, 7])) for row in shape)
    (folder / "c.CSV").write_text(f"My scan\r\nX;Y;Z;Time\r\n\r\n{rows}\r\n", encoding="utf-8-sig")
    (folder / "b.ply").write_bytes(b"")
    (folder / "d.off").write_text(TETRAHEDRON)
    status, results, messages = run_predict(classifier, folder, folder / "none", tmp_path / "absent.pcd")
    assert status == 1 and [result["points"] for result in results] == [300, 300, 4]
    assert results[0] == {**results[1], "file": str(folder / "a.xyz")}
    assert results[0]["label"] == predict(load(classifier), shape).label and 0 < results[0]["probability"] < 1
    assert all(text in messages for text in ("b.ply: it is empty", "absent.pcd", "none: the folder", "3 of 6"))


def test_names_stay_text_in_the_table_and_the_terminal(classifier, shape, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = load(classifier)
    save_weights("w.safetensors", model, replace(model.card, class_names=["=[/b]$x^$"] * 40))
    np.save("@sum.npy", shape)
    assert main(["predict", "--weights", "w.safetensors", "@sum.npy", "--out", "out"]) == 0
    assert "=[/b]$x^$" in capsys.readouterr().out
    with open("out/predictions.csv") as file:
        assert list(csv.reader(file))[1][:2] == ["'@sum.npy", "'=[/b]$x^$"]


def test_labelled_files_keep_rows_coordinates_and_faces(segmenter, shape, tmp_path, run_predict):
    with_gaps = np.insert(shape + (5e5, 5e6, 0), [0, 100], np.nan, axis=0)
    np.save(tmp_path / "$gaps^$.npy", with_gaps)
    (tmp_path / "mesh.off").write_text(TETRAHEDRON)
    status, (gaps, mesh), _ = run_predict(segmenter, tmp_path, "--out", tmp_path / "out")
    assert (status, gaps["points"], gaps["skipped"]) == (0, 302, 2)
    written, clean = read_cloud(gaps["output"]), predict(load(segmenter), shape)
    np.testing.assert_array_equal(written.coord, with_gaps)
    np.testing.assert_array_equal(written.labels(), np.insert(clean.labels, [0, 100], -1))
    assert gaps["category"] == clean.category and 0 < gaps["category_probability"] <= 1
    assert len(np.unique(written.color, axis=0)) == len(gaps["classes"]) + 1
    assert len(read_cloud(mesh["output"]).faces) == 4 and (read_cloud(mesh["output"]).labels() >= 0).all()
    assert (tmp_path / "out" / "mesh_labelled.png").read_bytes().startswith(b"\x89PNG")
    assert len(run_predict(segmenter, tmp_path, "--out", tmp_path / "out", "--no-pictures")[1]) == 2


def test_a_name_in_latin_1_is_kept_and_results_are_never_inputs(classifier, segmenter, shape, tmp_path, capsys):
    np.save(tmp_path / os.fsdecode(b"caf\xe9.npy"), shape)
    for weights in (segmenter, classifier, classifier):
        assert main(["predict", "--weights", str(weights), str(tmp_path), "--out", str(tmp_path)]) == 0
        assert capsys.readouterr().out.count("300 points") == 1
    assert {b"caf\xe9_labelled.ply", b"caf\xe9_labelled.png"} < set(os.listdir(bytes(tmp_path)))
    (tmp_path / os.fsdecode(b"caf\xe9.npy")).unlink()
    assert main(["predict", "--weights", str(classifier), str(tmp_path)]) == 1
    assert "only earlier results" in capsys.readouterr().err


def test_each_point_has_the_probabilities_of_its_shapes_parts(segmenter, shape):
    model, cloud = load(segmenter), np.vstack([shape, [[500, 0, 0], [np.nan] * 3]])
    result = predict(model, cloud, category="Lamp")
    assert np.array_equal(np.array(list(result.names))[result.probabilities[:-1].argmax(1)], result.labels[:-1])
    np.testing.assert_allclose(result.probabilities.sum(1), [1] * 301 + [0], atol=1e-5)
    assert np.array_equal(result.probabilities.max(1), result.confidence) and "did not see 1 of" in result.notes[0]
    assert predict(model, cloud, category="Lamp", probabilities=False).probabilities is None


def test_las_gives_las(segmenter, shape, tmp_path, run_predict):
    las = laspy.create(point_format=3)
    las.header.offsets, las.header.scales = (5e5, 5e6, 0), (1 / 64,) * 3
    las.x, las.y, las.z = (shape + (5e5, 5e6, 0)).T
    las.write(tmp_path / "site.las")
    _, [result], _ = run_predict(segmenter, tmp_path / "site.las", "--out", tmp_path, "--no-pictures")
    written = laspy.read(result["output"])
    assert (written.X == las.X).all() and (written.label == predict(load(segmenter), shape).labels).all()


def test_no_input_or_earlier_result_is_replaced(segmenter, shape, tmp_path, run_predict):
    inputs = [tmp_path / name for name in ("a/scan.xyz", "b/scan.xyz", "b/Scan.txt", "x.xyz")]
    for number, path in enumerate(inputs):
        path.parent.mkdir(exist_ok=True)
        np.savetxt(path, shape[number:])

    def outputs(*words):
        status, results, _ = run_predict(segmenter, *words, "--out", tmp_path, "--no-pictures")
        assert status == 0
        return [result["output"] for result in results]

    first = outputs(*inputs)
    assert [len(read_cloud(path)) for path in first] == [300, 299, 298, 297]
    assert not set(outputs(*inputs)) & set(first)
    assert outputs(*inputs, "--overwrite") == first
    assert first[3] not in outputs(inputs[3], first[3], "--overwrite")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--category", "sofa"], "knows Table, Lamp"),
        (["--device", "abacus"], "cannot be used"),
        (["--top", 0], "--top"),
        (["--field", "my labels"], "A field's name"),
    ],
)
def test_bad_options_are_refused_before_any_file_is_read(segmenter, run_predict, words, message):
    status, results, messages = run_predict(segmenter, "absent.ply", *words)
    assert (status, results) == (1, None) and message in messages and "absent.ply" not in messages


@pytest.mark.parametrize("array", [np.zeros((0, 3)), np.full((5, 3), np.nan), np.zeros(7), np.zeros((4, 100, 3))])
def test_bad_arrays_are_refused(classifier, array):
    with pytest.raises(InputError):
        predict(load(classifier), array)


def test_a_finished_run_infers_the_category_of_new_shapes(segmenter, tmp_path, device):
    sizes = {f"data.{split}.points": 256 for split in ("train", "val")} | {"data.train.count": 48}
    options = {**TINY_DEMO, **sizes, "epoch": 1, "model.backbone.num_points": 128, "model.backbone.num_patches": 16}
    assert dm3d("train", "demo", options, out=tmp_path) == 0
    model, reader = load(tmp_path / "model.safetensors", device), SyntheticParts("test", 24, 256)
    shapes = [reader.read(index)["coord"] for index in range(24)]
    results = predict(model, shapes)
    right = [result.category == model.card.category_names[index % 4] for index, result in enumerate(results)]
    assert np.mean(right) > 0.7 and not results[0].notes
    assert set(results[0].labels) <= set(model.category_parts[model.card.category_names.index(results[0].category)])
    assert "guess" in predict(load(segmenter, device), shapes[0]).notes[0]
