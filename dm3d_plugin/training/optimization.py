"""The optimiser and the learning-rate schedule."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..building import choose
from ..config.load import Config
from ..errors import InputError
from ..models import is_decayed
from .muon import Muon

logger = logging.getLogger(__name__)


class WarmupCosine(LRScheduler):
    """Linear from `start_lr` to each group's rate, then a cosine down to `final_lr`. It steps with the optimiser.

    `epochs` is the length of the run. Our trainers supply it; under Pointcept's own, the config must.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: int,
        epochs: int,
        warmup_epochs: float = 10,
        start_lr: float = 1e-6,
        final_lr: float = 1e-6,
    ) -> None:
        if min(warmup_epochs, start_lr, final_lr) < 0:
            raise InputError("The scheduler's warmup_epochs, start_lr and final_lr cannot be negative.")
        if warmup_epochs >= epochs:
            logger.info(f"{warmup_epochs} epochs of warm-up would fill the run, so it takes the first tenth instead.")
            warmup_epochs = epochs / 10
        self.total_steps, self.warmup_steps = total_steps, round(total_steps * warmup_epochs / epochs)
        self.start_lr, self.final_lr = start_lr, final_lr
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = self.last_epoch
        if step < self.warmup_steps:
            floor, height = self.start_lr, step / self.warmup_steps
        else:
            done = min(1.0, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
            floor, height = self.final_lr, self.decay(done)
        return [min(floor, peak) * (1 - height) + peak * height for peak in map(float, self.base_lrs)]

    def decay(self, done: float) -> float:
        return (1 + math.cos(math.pi * done)) / 2


class WarmupLinear(WarmupCosine):
    """The same, with a straight line down."""

    def decay(self, done: float) -> float:
        return 1 - done


OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "AdamW": torch.optim.AdamW,
    "Adam": torch.optim.Adam,
    "SGD": torch.optim.SGD,
    "DM3DMuon": Muon,
}
SCHEDULERS: dict[str, Callable[..., LRScheduler]] = {"DM3DWarmupCosine": WarmupCosine, "DM3DWarmupLinear": WarmupLinear}


def build_optimizer(config: Config, model: nn.Module) -> Optimizer:
    groups = parameter_groups(model, config.optimizer.get("lr"), config.param_dicts or ())
    if OPTIMIZERS.get(config.optimizer.get("type")) is Muon:
        groups = _without_muon_on_logits(groups, model)
    return choose(OPTIMIZERS, config.optimizer, "optimizer", params=groups, fused=True)


def _without_muon_on_logits(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    """Orthogonal updates would move a rare class's logits as far as a common one's."""
    heads = [each for name, each in model.named_parameters() if "head" in name and each.ndim == 2]
    for group in groups if heads else ():
        if any(each is heads[-1] for each in group["params"]):
            rest = {**group, "params": [each for each in group["params"] if each is not heads[-1]]}
            last = {**group, "params": heads[-1:], "muon": False}
            return [each for each in (rest if each is group else each for each in groups) if each["params"]] + [last]
    return groups


def parameter_groups(model: nn.Module, lr: float, rules: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Spare the parameters that take no weight decay, and apply `param_dicts`: a name's first matching rule."""
    groups: dict[tuple[int, bool], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rule = next((index for index, rule in enumerate(rules) if rule.get("keyword", "") in name), -1)
            groups.setdefault((rule, not is_decayed(name, parameter)), {"params": []})["params"].append(parameter)
    for index, settings in enumerate(rules):
        if unknown := settings.keys() - {"keyword", "lr", "lr_scale", "momentum", "weight_decay"}:
            raise InputError(f"param_dicts takes keyword, lr, lr_scale, momentum and weight_decay, not {unknown}.")
        if all(rule != index for rule, _ in groups):
            raise InputError(f"The keyword {settings.get('keyword')!r} in param_dicts matches no parameter.")
    for (rule, spared), group in groups.items():
        group.update(rules[rule] if rule >= 0 else {})
        group.pop("keyword", None)
        if "lr_scale" in group:
            group["lr"] = group.get("lr", lr) * group.pop("lr_scale")
        if spared:
            group["weight_decay"] = 0.0
    return [groups[key] for key in sorted(groups)]


def total_steps(config: Config, batches: int) -> int:
    """The optimiser's steps in a run of epochs of so many batches. Each epoch ends with a step."""
    return config.epoch * math.ceil(batches / config.gradient_accumulation_steps)


def build_scheduler(config: Config, optimizer: Optimizer, batches: int) -> LRScheduler:
    length = {"total_steps": total_steps(config, batches), "epochs": config.epoch}
    return choose(SCHEDULERS, config.scheduler, "scheduler", optimizer=optimizer, **length)
