"""Parts of a training step that are taken for the self-check, and then undone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..models.graphs import Outputs
from ..models.self_check import GRADIENT, Results, repeatable, restoring
from .gradients import FlatGradients

TRIAL_RATE = 0.618  # of the peak. Unlike the rate at the capture, and large enough for an update to show.


class Trials:
    def __init__(self, model: nn.Module, optimizer: Optimizer, gradients: FlatGradients | None) -> None:
        self.model, self.optimizer, self.gradients = model, optimizer, gradients

    def backward(self, call: Callable[[], Outputs], update: Callable[[], object] | None = None) -> Results:
        """The loss, gradients and statistics of a forward and backward `call`, and of an `update` after it."""
        statistics = statistics_of(self.model)
        with self._undone():
            self.optimizer.zero_grad()
            if self.gradients:
                self.gradients.flat.zero_()
            before = flatten(statistics) if statistics else None
            results = {"the loss": call()["loss"].clone()}
            if before is not None:
                results["the change of the statistics"] = flatten(statistics) - before
            if self.gradients:
                self.gradients.attach()
            named = self.model.named_parameters()
            results |= {GRADIENT + name: each.grad.clone() for name, each in named if each.grad is not None}
            return results | (self.update(update) if update else {})

    def update(self, call: Callable[[], object]) -> Results:
        """How a `call` of the optimiser changes the weights, at another learning rate."""
        parameters, groups = list(self.model.parameters()), self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        try:
            with self._undone():
                for group in groups:
                    group["lr"] = TRIAL_RATE * group.get("initial_lr", group["lr"])
                before = flatten(parameters)
                call()
                return {"the change of the weights": flatten(parameters) - before}
        finally:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    @contextmanager
    def _undone(self) -> Iterator[None]:
        parameters, state = list(self.model.parameters()), self.optimizer.state
        gradients, entries = [each.grad for each in parameters], {key: dict(entry) for key, entry in state.items()}
        held = [*parameters, *self.model.buffers(), *optimizer_tensors(self.optimizer)]
        held += [self.gradients.flat] if self.gradients else [each for each in gradients if each is not None]
        try:
            with restoring(held), repeatable(self.model):
                yield
        finally:
            state.clear()
            state.update(entries)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient


def statistics_of(model: nn.Module) -> list[Tensor]:
    """The buffers that a forward pass in training may change."""
    return [each for name, each in model.named_buffers() if name.endswith(("running_mean", "running_var"))]


def optimizer_tensors(optimizer: Optimizer) -> list[Tensor]:
    return [value for entry in optimizer.state.values() for value in entry.values() if isinstance(value, Tensor)]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.detach().flatten() for each in tensors])
