import json

import numpy as np
import pytest
import torch

from dm3d_plugin import build_model
from dm3d_plugin.cli import main
from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.models.weights import ModelCard, save_weights
from tests.support import TINY_BACKBONE, TINY_PYRAMID


def save_untrained(path, name, options):
    """Random weights, with BatchNorm set from real activations so that the output depends on the input."""
    config = load_config(name, options).to_dict()
    torch.manual_seed(0)
    model = build_model(config["model"])
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 1.0
    coord = torch.randn(8, 100, 3) * torch.rand(8, 1, 3) / 2
    model({"coord": coord.flatten(0, 1), "offset": torch.arange(1, 9) * 100, "cls_token": torch.arange(8) % 4})
    save_weights(path, model, ModelCard.from_config(config))
    return path


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    options = {**TINY_BACKBONE, "data.val.transform.1.count": 64}
    return save_untrained(tmp_path_factory.mktemp("weights") / "model.safetensors", "modelnet40_small", options)


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory):
    options = TINY_PYRAMID | {"model.backbone.num_points": 32}
    return save_untrained(tmp_path_factory.mktemp("weights") / "model.safetensors", "demo", options)


@pytest.fixture
def shape():
    """300 points whose coordinates every text format holds exactly."""
    return np.round(np.random.default_rng(0).normal(size=(300, 3)) * (1, 2, 0.5) * 64) / 64


@pytest.fixture
def run_predict(capsys):
    """Runs `dm3d predict --json`, and gives the exit status, the parsed output and the messages."""

    def run(weights, *words):
        capsys.readouterr()
        status = main(["predict", "--json", "--weights", str(weights), *map(str, words)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if out else None, err

    return run
