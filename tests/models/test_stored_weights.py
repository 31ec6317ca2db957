"""Files of each released format must open, and give what they gave. Never write these fixtures again."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dm3d_plugin
from dm3d_plugin.data.files import Cloud

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")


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


def format_2_input():
    random = np.random.RandomState(0)
    return Cloud(random.uniform(0, (4, 4, 1), (200, 3)), fields={"intensity": random.randint(0, 200, 200)})


@pytest.mark.parametrize(
    ("name", "decisions"),
    [
        ("classification", dict(task="classification", class_names=["a", "b"], up=None)),
        ("segmentation", dict(label_field="kind", ignored_labels=[255], feature_scales={"strength": 255}, up="y")),
        ("scene", dict(task="semantic_segmentation", class_labels=[2, 4], merged_labels=[[3, 4]], unit="metre")),
    ],
)
def test_format_2_predicts_what_it_did(name, decisions, assert_near):
    model = dm3d_plugin.load(FORMAT_2 / f"{name}.safetensors")
    probabilities = dm3d_plugin.predict(model, format_2_input()).probabilities
    assert_near(probabilities, load_file(FORMAT_2 / "outputs.safetensors")[name], 1e-4)
    assert {key: getattr(model.card, key) for key in decisions} == decisions and model.card.training_files
