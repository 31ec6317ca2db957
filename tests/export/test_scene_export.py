"""Tracing is slow, so one small model is exported. The rest is shown on the pipeline that is traced."""

import numpy as np
import pytest
import torch

from dm3d_plugin import build_model, predict
from dm3d_plugin.data.files import Cloud
from dm3d_plugin.errors import InputError
from dm3d_plugin.export import export, exporting, grids
from dm3d_plugin.export.operators import SUBSTITUTES
from dm3d_plugin.export.scene_pipeline import ScenePipeline
from dm3d_plugin.models.weights import ModelCard
from dm3d_plugin.ops import use_backend
from dm3d_plugin.ops.substitution import substitute

pytestmark = pytest.mark.skipif(torch.__version__ < exporting.OLDEST_TORCH, reason="export needs a later torch")
MAP = (5e5, 6e6, 300)
SIZES = dict(stride=[2], enc_channels=[8, 8], enc_convs=[1, 0], dec_channels=[8], dec_convs=[0], dec_depths=[0])


def segmenter(layer, feat_keys, keys=(), **options):
    torch.manual_seed(0)
    backbone = dict(SIZES, type="DM3D-v1m2", layer=layer, grid_size=0.4, enc_depths=[0, 1]) | options
    model = build_model(config := dict(type="DM3DSegmentor", num_classes=3, backbone=backbone)).eval()
    steps = [
        dict(type=f"DM3D{name}") for name in ["CenterShift", "NormalizeColor", *["Height"] * ("height" in feat_keys)]
    ]
    steps.append(dict(type="DM3DGridSample", grid_size=0.4 if keys else 0.2, return_grid_coord=bool(keys)))
    model.card = ModelCard(config, [*steps, dict(type="DM3DCollect", keys=keys, feat_keys=feat_keys)], up="z")
    return model


def tile(size):
    random = np.random.default_rng(size)
    return Cloud(random.uniform(0, (9, 7, 1), (size, 3)) + MAP, random.integers(256, size=(size, 3), dtype=np.uint8))


@torch.no_grad()
def piped(model, coord, feat):
    with use_backend("torch"), substitute(SUBSTITUTES | grids.GRID_SUBSTITUTES):
        return ScenePipeline(model)(torch.from_numpy(coord), torch.from_numpy(feat).float()).softmax(1)


def test_a_tile_goes_from_raw_points_to_logits_in_onnx_runtime(tmp_path, assert_near):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model = segmenter("neighbour", [], in_channels=0, heights=[4], order="z", block=dict(paths=["forward"]))
    report = export(model, tmp_path / "model.onnx", float64=True)
    assert (report.inputs, report.output) == ({"coord": "float64 [points, 3]"}, {"seg_logits": "float32 [points, 3]"})
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    for size in 1, 2, 9000:
        [logits] = session.run(None, {"coord": (coord := tile(size).coord)})
        assert_near(torch.from_numpy(logits).softmax(1), predict(model, coord).probabilities, 1e-4, f"{size} points")
    for odd in np.nan, 0:
        coord[7] = odd
        assert np.isnan(session.run(None, {"coord": coord})[0]).all()


@pytest.mark.parametrize(
    "model",
    [
        lambda: segmenter("neighbour", ["color"], in_channels=3, heights=[1, 8], stride=[4], order="hilbert-trans"),
        lambda: segmenter("convolution", ["color", "height"], in_channels=4),
        lambda: segmenter("convolution", ["coord", "color"], ["grid_coord"], in_channels=6),
    ],
)
def test_the_traced_steps_give_what_predict_gives(model, assert_near, monkeypatch):
    monkeypatch.setattr(grids, "ROWS_AT_ONCE", 100)
    model, cloud = model(), tile(500)
    assert_near(piped(model, cloud.coord, cloud.color), predict(model, cloud).probabilities, 1e-4)


def test_what_float32_cannot_resolve_gives_nan():
    model, cloud = segmenter("convolution", ["color"], in_channels=3, enc_depths=[0, 0]), tile(50)
    assert piped(model, np.float32(cloud.coord), cloud.color).isnan().all()
    assert piped(model, np.float32(cloud.coord - MAP), cloud.color).isfinite().all()


def test_an_encoder_alone_is_refused(tmp_path):
    with pytest.raises(InputError, match="enc_mode"):
        export(segmenter("neighbour", [], in_channels=0, enc_mode=True), tmp_path / "model.pt2")
