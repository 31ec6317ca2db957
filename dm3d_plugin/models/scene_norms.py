"""Norms with their own weights and statistics for each data set, as in Point Prompt Training (Wu et al. 2024)."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from ..errors import InputError


class ConditionalNorm(nn.Module):
    """`count` copies of a norm. It acts as the one numbered `active`, and has that one's attributes."""

    def __init__(self, norm: nn.Module, count: int) -> None:
        super().__init__()
        self.norms, self.active = nn.ModuleList(deepcopy(norm) for _ in range(count)), 0

    def forward(self, x: Tensor) -> Tensor:
        return self.norms[self.active](x)

    def __getattr__(self, name: str) -> Any:
        if name in ("weight", "bias", "eps", "normalized_shape"):
            return getattr(self.norms[self.active], name)
        return super().__getattr__(name)


def make_norms_conditional(model: nn.Module, count: int) -> None:
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, nn.LayerNorm | nn.BatchNorm1d):
                setattr(module, name, ConditionalNorm(child, count))


def choose_norms(model: nn.Module, conditions: Sequence[str], condition: str | Sequence[str] | None) -> None:
    """`condition` is the batch's: a data set's name, or that name for each cloud."""
    names = {condition} if isinstance(condition, str) else set(condition or conditions)
    if len(names) != 1 or not names <= set(conditions):
        raise InputError(
            f"This model has norms for each of {', '.join(conditions)}. The batch's `condition` must name one of them "
            f"for all its clouds, but it is {condition!r}."
        )
    active = conditions.index(names.pop())
    for module in model.modules():
        if isinstance(module, ConditionalNorm):
            module.active = active
