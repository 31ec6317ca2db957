"""The model against outputs of the authors' classifier, with random weights on synthetic clouds."""

from pathlib import Path

import numpy as np
import pytest
import torch

import dm3d_plugin
from dm3d_plugin import ops
from dm3d_plugin.models import authors

GOLDEN = {
    key: torch.from_numpy(a) for key, a in np.load(Path(__file__).parents[1] / "fixtures/classifier-small.npz").items()
}
OUTPUTS, GRADIENTS = 3e-5, 2e-4


def under(prefix):
    return {key.removeprefix(prefix): value for key, value in GOLDEN.items() if key.startswith(prefix)}


@pytest.fixture(autouse=True)
def few_programs(backend, device, monkeypatch):
    """The interpreter's time goes by the program, so it gets large tiles here. tests/ops runs the usual ones."""
    if backend == "triton" and device.type == "cpu":
        from dm3d_plugin.ops.kernels import launch, scan

        monkeypatch.setattr(launch.Tiling, "shape", lambda tile, channels: (128, 128))
        monkeypatch.setattr(scan, "BLOCK", 128)
        monkeypatch.setattr(scan, "WARPS_TO_FILL", 1)


@pytest.fixture
def model(tmp_path, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.save({"base_model": {f"module.{key}": value for key, value in under("weights/").items()}}, tmp_path / "a.pth")
    return dm3d_plugin.load(tmp_path / "a.pth", device, num_patches=96, patch_size=16)


def batch_of(numbers, device):
    clouds = [GOLDEN[f"cloud{number}/coord"] for number in numbers]
    offset = torch.tensor([len(cloud) for cloud in clouds]).cumsum(0)
    return {"coord": torch.cat(clouds).to(device), "offset": offset.to(device)}


def record(module):
    calls = {}
    module.register_forward_hook(lambda _, inputs, output: calls.update(inputs=inputs, output=output))
    return calls


def test_every_step_and_gradient_of_the_first_block(model, backend, device, assert_near):
    block, fusion = model.backbone.blocks[0], model.backbone.blocks[0].mixer.fusion
    whole, norm, deformation, fuse = (record(m) for m in (block, block.mixer_norm, block.mixer.deformation, fusion))
    last = record(model.backbone.blocks[-1])
    logits = model(batch_of([0], device))["cls_logits"][0]
    logits.square().sum().backward()

    tokens, geometry, position = whole["inputs"]
    deformed = deformation["output"]
    paths = ops.gate_paths(*fuse["inputs"][:2])
    ours = {
        "coord": GOLDEN["cloud0/coord"],
        "centers": geometry.coord[1:],
        "tokens": tokens,
        "position": position,
        "after_local": norm["inputs"][0],
        "moved": (geometry.coord + deformed.displacement)[1:],
        "shift": deformed.shift[1:],
        "reordered": deformed.features[1:],
        **dict(zip(["path_forward", "path_channel", "path_deformable"], paths, strict=True)),
        "block_out": whole["output"],
        "encoded": last["output"],
        "logits": logits,
    }
    for key, expected in under("cloud0/grad/").items():
        name = authors.rename(key)
        parameter = model.get_parameter(name)
        gradient = parameter.grad / parameter.exp() if name.endswith("log_sigma") else parameter.grad
        assert_near(gradient, authors.rearrange(name, expected), GRADIENTS, key)
    fusion.out_proj.weight.data = torch.eye(96, device=device)  # it is folded in, so `fused` is never formed
    ours["fused"] = fusion(*fuse["inputs"])
    for key, expected in under("cloud0/").items():
        if not key.startswith("grad/"):
            assert_near(ours[key], expected, OUTPUTS, key)


@torch.no_grad()
def test_clouds_in_one_batch_give_what_they_give_alone(model, backend, device, assert_near):
    last = record(model.backbone.blocks[-1])
    logits = model(batch_of([0, 1, 2], device))["cls_logits"]
    centres, encoded = last["inputs"][1].coord.view(3, 97, 3)[:, 1:], last["output"].view(3, 97, -1)
    for number in range(3):
        expected = under(f"cloud{number}/")
        assert torch.equal(centres[number].cpu(), expected["centers"])
        assert_near(encoded[number], expected["encoded"], OUTPUTS)
        assert_near(logits[number], expected["logits"], OUTPUTS)
