import os

import numpy as np
import pytest
import safetensors.torch
import torch

import dm3d_plugin
from dm3d_plugin.errors import InputError
from dm3d_plugin.models.weights import ModelCard, load_weights, save_weights


@pytest.fixture
def saved(tiny_model, tiny_config, tmp_path):
    model = tiny_model("parts").eval()
    save_weights(tmp_path / "model.safetensors", model, ModelCard(tiny_config("parts"), class_names=list("abcde")))
    return model, tmp_path / "model.safetensors"


def test_saved_weights_open_with_nothing_else(saved, batch_of, device):
    model, path = saved
    opened, batch = dm3d_plugin.load(path, device), batch_of([torch.rand(60, 3)])
    assert not opened.training
    assert opened.card.class_names == list("abcde")
    assert torch.equal(opened(batch)["seg_logits"], model(batch)["seg_logits"])


def test_pointcepts_checkpoint_opens_with_its_config(saved, tiny_config, tmp_path):
    state = {f"module.{name}": tensor.cpu() for name, tensor in saved[0].state_dict().items()}
    torch.save({"state_dict": state, "best_metric_value": np.float64(0.5)}, tmp_path / "last.pth")
    with pytest.raises(InputError, match="Pass config="):
        dm3d_plugin.load(tmp_path / "last.pth")
    opened = dm3d_plugin.load(tmp_path / "last.pth", config=tiny_config("parts"))
    assert all(torch.equal(tensor, state[f"module.{name}"]) for name, tensor in opened.state_dict().items())


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, tmp_path / "other.pth")
    with pytest.raises(InputError, match=r"other\.pth: opening it would run \w+\.mkdir"):
        dm3d_plugin.load(tmp_path / "other.pth")
    assert not (tmp_path / "ran").exists()


def test_a_file_cannot_choose_a_model_that_would_fetch_or_unpickle(saved, tiny_config, tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr("dm3d_plugin.models.registry.foreign_builders", [built.append])
    config = tiny_config("parts") | {"backbone": dict(type="DM3DVoxelAdapter", backbone=dict(type="Concerto-v1m1"))}
    save_weights(tmp_path / "other.safetensors", saved[0], ModelCard(config))
    with pytest.raises(InputError, match=r"other\.safetensors asks for the model 'Concerto-v1m1'"):
        dm3d_plugin.load(tmp_path / "other.safetensors")
    assert not built
    assert dm3d_plugin.load(tmp_path / "other.safetensors", config=tiny_config("parts")).category_parts


def test_missing_truncated_newer_and_mismatched_files_are_named(saved, tiny_model, tmp_path):
    path = saved[1]
    with pytest.raises(InputError, match=r"does not match the model: .* in the file and .* in the model"):
        load_weights(tiny_model("parts", channels=48), path)
    with pytest.raises(InputError, match=r"no weights file at .*absent\.pth"):
        dm3d_plugin.load(tmp_path / "absent.pth")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors: it is damaged or truncated"):
        dm3d_plugin.load(path)
    safetensors.torch.save_file({"x": torch.ones(1)}, path, {"dm3d_format": "3"})
    with pytest.raises(InputError, match="has format 3; this release reads up to 2"):
        dm3d_plugin.load(path)
