"""Tracing is slow, so most is shown on the pipeline that both formats trace. test_docs.py exports too."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import dm3d_plugin
from dm3d_plugin.cli import main
from dm3d_plugin.errors import InputError
from dm3d_plugin.export import export, exporting
from dm3d_plugin.export.operators import SUBSTITUTES
from dm3d_plugin.export.pipeline import Pipeline
from dm3d_plugin.ops.substitution import substitute
from dm3d_plugin.prediction import model_input
from tests.tiny_models import SPHERE, classifier, save, segmenter

pytestmark = pytest.mark.skipif(torch.__version__ < exporting.OLDEST_TORCH, reason="export needs a later torch")
FARTHEST = dict(type="DM3DFarthestPoints", count=48)
PLUS = dict(depth=2, frequencies=2, alternate=True, decoder=dict(type="query", hidden_channels=8))


def cloud(size):
    return np.random.default_rng(size).normal(3, [5, 2, 1], (size, 3)).astype(np.float32)


@torch.no_grad()
def ordinary(model, source, category=None):
    batch = model_input(model, source) | ({} if category is None else {"cls_token": torch.tensor([category])})
    return model(batch)[model.logits_key]


@torch.no_grad()
def piped(model, coord):
    with substitute(SUBSTITUTES):
        return Pipeline(model)(torch.from_numpy(coord))


def test_a_part_segmenter_runs_in_onnx_runtime(tmp_path, capsys, assert_near):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, out = segmenter(normals=True, **PLUS), tmp_path / "new" / "model.ONNX"
    assert main(["export", "--weights", save(model, tmp_path), "--out", str(out), "--float64"]) == 0
    assert "Checked in ONNX Runtime" in capsys.readouterr().out
    assert list(out.parent.iterdir()) == [out]

    graph = onnx.load(out)
    assert {opset.domain for opset in graph.opset_import} == {""} and not graph.functions
    assert sum(node.op_type == "Scan" for node in graph.graph.node) == 4  # the sampling, the curve and two blocks
    assert dm3d_plugin.__path__[0].encode() not in out.read_bytes()
    session = onnxruntime.InferenceSession(out, providers=["CPUExecutionProvider"])
    assert session.get_inputs()[0].shape == session.get_inputs()[1].shape == ["points", 3]
    assert json.loads(session.get_modelmeta().custom_metadata_map["dm3d_card"])["class_names"] == model.card.class_names

    def run(coord, category=1):
        inputs = {"coord": coord, "feat": cloud(len(coord))[::-1].copy(), "cls_token": np.array([category])}
        return session.run(["seg_logits"], inputs)[0]

    for size in 1, 5, 32, 700, 3000:  # fewer than a patch, than the tokens, exactly `num_points`, and more
        coord = cloud(size) + np.array([5e5, 6e6, 0])
        expected = ordinary(model, dm3d_plugin.data.files.Cloud(coord, normal=cloud(size)[::-1]), 1)
        logits = run(coord)
        assert_near(logits[:, 2:], expected[:, 2:], 1e-4, f"{size} points")
        assert (logits.argmax(1) >= 2).all()
    assert np.isnan(run(coord, category=-1)).all() and np.isnan(run(coord, category=2)).all()
    coord[7] = np.nan
    assert np.isnan(run(coord)).all()


def test_a_classifier_runs_from_pt2_without_the_package(tmp_path, assert_near):
    model = classifier([SPHERE, FARTHEST])
    report = export(model, tmp_path / "model.pt2")
    assert (report.inputs, report.output) == ({"coord": "float32 [points, 3]"}, {"cls_logits": "float32 [1, 3]"})
    assert all(parameter.requires_grad for parameter in model.parameters())
    clouds = [cloud(size) for size in (20, 48, 3000)]
    np.savez(tmp_path / "clouds.npz", *clouds)
    script = """
import sys; sys.modules["dm3d_plugin"] = None
import numpy, torch
model = torch.export.load("model.pt2").module()
print([model(torch.from_numpy(coord)).tolist() for coord in numpy.load("clouds.npz").values()])
"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    assert_near(json.loads(printed), torch.stack([ordinary(model, coord) for coord in clouds]), 1e-4)


@pytest.mark.parametrize("steps", [[SPHERE], [SPHERE, FARTHEST], [FARTHEST], []])
@pytest.mark.parametrize("size, scale", [(20, 1), (48, 1), (90, 1), (90, 0.1)])
def test_the_preprocessing_is_that_of_predict(steps, size, scale, assert_near):
    model, coord = classifier(steps), cloud(size) * scale
    assert_near(piped(model, coord), ordinary(model, coord), 1e-5)


def test_what_cannot_be_exported_is_refused_by_name(tmp_path):
    foreign = classifier()
    foreign.backbone = torch.nn.Identity()
    sampled = segmenter()
    sampled.card.preprocessing.insert(1, FARTHEST)
    cases = {"Identity": foreign, "GridSample": classifier([dict(type="GridSample")]), "DM3DFarthestPoints": sampled}
    for name, model in cases.items():
        with pytest.raises(InputError, match=f"Cannot export .* {name}"):
            export(model, tmp_path / "model.pt2")
    with pytest.raises(InputError, match=r"\.onnx or \.pt2"):
        export(classifier(), tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


def test_a_file_that_fails_its_check_replaces_nothing(tmp_path, monkeypatch, capsys):
    class Faulty:
        def write(self, program, path, output, card):
            path.write_text("wrong")

        def open(self, path):
            return lambda inputs: np.zeros((1, 3))

    monkeypatch.setattr(exporting, "_trace", lambda *arguments: None)
    monkeypatch.setitem(exporting.FORMATS, ".pt2", Faulty)
    out = tmp_path / "model.pt2"
    out.write_text("earlier")
    command = ["export", "--weights", save(classifier(), tmp_path), "--out", str(out)]
    assert main(command) == 1 and "exists already" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 1 and "differ from the model's" in capsys.readouterr().err
    assert out.read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2
