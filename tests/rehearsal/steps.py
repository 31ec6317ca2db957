"""Tiny training steps, to take with and without the fast path."""

import torch

from dm3d_plugin.config.overrides import load_config
from dm3d_plugin.models import build_model
from dm3d_plugin.training.optimization import build_optimizer, build_scheduler
from dm3d_plugin.training.step import TrainingStep
from tests.support import TINY_MODELNET

BATCHES = 5


def batch_of(seed, clouds=4):
    sizes = torch.tensor([40, 33 + seed, 50, 36][:clouds])
    coord = torch.rand(int(sizes.sum()), 3, generator=torch.Generator().manual_seed(seed))
    labels = {
        "category": (torch.arange(clouds) + seed) % 4,
        "cls_token": 0 * sizes,
        "segment": (coord[:, 1] > 0.5).long(),
    }
    return {"coord": coord, "offset": sizes.cumsum(0), **labels}


def build_step(options=(), wrap=lambda model: model):
    config = load_config("modelnet40", TINY_MODELNET | {"scheduler.warmup_epochs": 1, "compile": False} | dict(options))
    torch.manual_seed(0)
    model = wrap(build_model(config.model.to_dict()))
    optimizer = build_optimizer(config, model)
    return TrainingStep(model, optimizer, build_scheduler(config, optimizer, BATCHES), config, BATCHES)


def with_exact_rates(step):
    """A graph then reads the very rates that a plain step has as Python's numbers."""
    step.device_rates = [torch.zeros((), dtype=torch.float64) for _ in step.optimizer.param_groups]
    return step


def train(step, before_step=lambda step, index: None, batch_of=batch_of):
    """The state after one epoch, with a random number, which shows whether the checks drew any."""
    torch.manual_seed(1)
    with_exact_rates(step).model.train()
    for index in range(BATCHES):
        before_step(step, index)
        step(batch_of(index), index)
    return {**step.module.state_dict(), "random": torch.rand(1)}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=1e-6)


def outcomes(runner):
    return {layer: verdict.split(":")[0].split(",")[0] for layer, verdict in runner.fast_path.verdicts.items()}
