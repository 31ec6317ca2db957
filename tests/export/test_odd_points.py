"""Strays and coarse coordinates, on the pipeline that both formats trace."""

import numpy as np
import pytest
import torch

from dm3d_plugin.export.pipeline import Pipeline
from tests.export.test_export import FARTHEST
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
