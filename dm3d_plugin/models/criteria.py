"""A task model's losses, from a list of configs as in Pointcept."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ..building import Spec, choose
from ..ops.backend import at_least_float32
from .registry import build_foreign


class CrossEntropyLoss:
    """Takes the place of Pointcept's loss of this name where Pointcept is not imported."""

    def __init__(self, loss_weight: float = 1.0, ignore_index: int = -1, label_smoothing: float = 0.0) -> None:
        self.loss_weight, self.ignore_index, self.label_smoothing = loss_weight, ignore_index, label_smoothing

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(logits, labels, ignore_index=self.ignore_index, label_smoothing=self.label_smoothing)
        return self.loss_weight * loss


LOSSES = {"CrossEntropyLoss": CrossEntropyLoss}


class Criteria:
    """The sum of the losses; cross-entropy if none is named."""

    def __init__(self, configs: Sequence[Spec] | None) -> None:
        self.losses = [
            build_foreign(config) or choose(LOSSES, config, "loss")
            for config in configs or [{"type": "CrossEntropyLoss"}]
        ]
        # Others, such as Lovász's, wait for the device.
        self.capturable = all(config["type"] in LOSSES for config in configs or ())

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        first, *others = (loss(at_least_float32(logits), labels) for loss in self.losses)
        return sum(others, first)
