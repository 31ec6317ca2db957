"""Strays and coarse coordinates, mostly on the pipeline that both formats trace."""

import numpy as np
import pytest
import torch

from dm3d_plugin import load, predict
from dm3d_plugin.data.files import Cloud
from dm3d_plugin.export.exporting import OLDEST_TORCH, export
from dm3d_plugin.export.pipeline import Pipeline
from tests.export.test_export import FARTHEST
from tests.models.test_stored_weights import FORMAT_2
from tests.tiny_models import SPHERE, classifier, segmenter

SHAPE = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (200, 3))).float()
STRAYS = torch.tensor([[9.0, 0, 0], [0, -4e6, 0]])


@torch.no_grad()
def test_strays_change_no_other_logit_and_take_the_nearest_points():
    noisy = torch.cat([STRAYS[:1], SHAPE, STRAYS[1:]])
    whole = Pipeline(classifier([SPHERE, FARTHEST]))
    assert torch.equal(whole(noisy), whole(SHAPE))
    parts, category = Pipeline(segmenter()), torch.tensor([1])
    first, last = torch.cdist(STRAYS.double(), SHAPE.double()).argmin(1).tolist()
    assert torch.equal(parts(noisy, cls_token=category), parts(SHAPE, cls_token=category)[[first, *range(200), last]])


@pytest.mark.parametrize(
    ("offset", "dtype", "is_resolved"),
    [(1e3, torch.float32, True), (5e6, torch.float32, False), (5e6, torch.float64, True)],
)
@torch.no_grad()
def test_a_cloud_that_float32_cannot_resolve_gives_nan(offset, dtype, is_resolved):
    logits = Pipeline(classifier())((SHAPE.double() + offset).to(dtype))
    assert (logits.isfinite() if is_resolved else logits.isnan()).all()


@pytest.mark.skipif(torch.__version__ < OLDEST_TORCH, reason="export needs a later torch")
def test_a_traced_pyramid_leaves_strays_out_as_predict_does(tmp_path, assert_near):
    model, noisy = load(FORMAT_2 / "segmentation.safetensors"), torch.cat([SHAPE, STRAYS])
    export(model, tmp_path / "model.pt2")
    logits = torch.export.load(tmp_path / "model.pt2").module()(noisy, feat=torch.full((202, 1), 0.5))
    result = predict(model, Cloud(noisy.double().numpy(), fields={"intensity": np.full(202, 0.5)}))
    assert_near(logits.softmax(1), result.probabilities, 1e-4)
