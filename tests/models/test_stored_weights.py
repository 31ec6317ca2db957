"""Files of each released format must open, and give what they gave. Never write these fixtures again."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import dm3d_plugin

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.mark.parametrize(
    "task", ["classifier", "part_segmentor", "part_segmentor_plus", "segmentor", "masked_autoencoder"]
)
@torch.no_grad()
def test_format_1_opens_whole(task, assert_near):
    model = dm3d_plugin.load(FORMAT_1 / f"{task}.safetensors")
    outputs = model(load_file(FORMAT_1 / "batch.safetensors"))
    expected = load_file(FORMAT_1 / f"{task}-outputs.safetensors")
    assert outputs.keys() == expected.keys()
    for key, wanted in expected.items():
        assert_near(outputs[key].clamp(min=-10), wanted.clamp(min=-10), 1e-4, key)  # masked parts would set the scale
    assert model.card.class_names == ["a", "b", "c", "d"]
    assert model.card.preprocessing[0] == {"type": "DM3DUnitSphere"}
