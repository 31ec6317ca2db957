"""What must hold for any model and any clouds, tried on ones drawn from a seed."""

import copy
import random

import pytest
import torch

from dm3d_plugin import ops
from dm3d_plugin.models.block import PATHS
from dm3d_plugin.models.fusion import FUSIONS
from dm3d_plugin.models.reordering import REORDERINGS
from dm3d_plugin.models.resampling import RESAMPLINGS

DEGENERATE = {
    "one point": lambda size: torch.rand(1, 3),
    "all the same": lambda size: torch.rand(1, 3).expand(size, 3),
    "a line": lambda size: torch.randn(size, 1) * torch.randn(3),
    "tiny": lambda size: torch.rand(size, 3) * 1e-12,
    "huge": lambda size: torch.randn(size, 3) * 1e3,
}


def logits_of(outputs):
    return outputs.get("cls_logits", outputs.get("seg_logits")).clamp(min=-99)  # not the masked parts


@pytest.fixture
def drawn(seed, tiny_model):
    """A model with random parts and sizes, and the generator that chose them."""
    rng = random.Random(seed)
    block = dict(
        paths=rng.choice([PATHS, PATHS, rng.sample(PATHS, 2)]),
        resampling=rng.choice(list(RESAMPLINGS)),
        reordering=rng.choice(list(REORDERINGS)),
        fusion=rng.choice(list(FUSIONS)),
        states=rng.choice([2, 5, 16]),
    )
    sizes = dict(channels=rng.choice([12, 36]), num_patches=rng.randint(2, 13), patch_size=rng.randint(2, 6))
    sizes["depth"] = min(1 + seed // 2, 3)  # the first seeds also go through Triton's slow interpreter
    if seed % 4 in (0, 1):
        sizes |= dict(frequencies=3, alternate=True, decoder=dict(type="query", hidden_channels=8))
    model = tiny_model(("classifier", "parts")[seed % 2], block=block, radius=rng.uniform(0.05, 1), **sizes)
    torch.manual_seed(seed)
    return model, rng


@pytest.mark.parametrize("seed", range(18))
@torch.no_grad()
def test_a_clouds_result_depends_neither_on_its_batch_nor_on_the_global_seed(drawn, batch_of):
    model, rng = drawn[0].eval(), drawn[1]
    clouds = [torch.randn(rng.choice([1, 7, 48, 150]), 3) * rng.choice([0.01, 0.5, 20]) for _ in range(4)]
    alone = [logits_of(model(batch_of([cloud]))) for cloud in clouds]
    order = rng.sample(range(4), 4)
    torch.manual_seed(rng.randrange(2**31))
    together = logits_of(model(batch_of([clouds[index] for index in order])))
    torch.testing.assert_close(together, torch.cat([alone[index] for index in order]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_the_kernels_agree_with_the_references(drawn, backend, batch_of, assert_near):
    """In float64, every operator takes its plain definition."""

    def results(model, dtype):
        logits = logits_of(model(batch_of([cloud.to(dtype) for cloud in clouds])))
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()), materialize_grads=True)
        return logits, torch.cat([gradient.flatten() for gradient in gradients])

    model, rng = drawn[0].eval(), drawn[1]
    clouds = [torch.rand(rng.randint(30, 60), 3) for _ in range(2)]
    with ops.use_backend("torch"):
        expected = results(copy.deepcopy(model).double(), torch.float64)
    for ours, wanted in zip(results(model, torch.float32), expected, strict=True):
        assert_near(ours, wanted, 2e-4)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_degenerate_clouds_give_finite_outputs_and_gradients(drawn, dtype, batch_of, device):
    for name, make in DEGENERATE.items():
        model, cloud = copy.deepcopy(drawn[0]), make(drawn[1].randint(2, 60))
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(batch_of([cloud, torch.rand(30, 3)]))["loss"]
            assert logits_of(model.eval()(batch_of([cloud]))).isfinite().all(), name
        loss.backward()
        gradients = {key: each.grad for key, each in model.named_parameters() if each.grad is not None}
        assert [key for key, gradient in gradients.items() if not gradient.isfinite().all()] == [], name
