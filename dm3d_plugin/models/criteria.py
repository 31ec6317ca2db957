"""A task model's losses, from a list of configs as in Pointcept.

Each takes `logits` [N, classes] and `labels` [N]. None waits for a GPU, and a batch without labels gives 0.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..building import Spec, choose
from ..errors import InputError
from ..ops.backend import at_least_float32
from .registry import build_foreign

RAREST_FRACTION = 0.002  # `balance` weighs rarer classes little more than one of this fraction


class CrossEntropyLoss(nn.Module):
    """The weighted mean cross-entropy of the labelled rows, as in PyTorch.

    Args:
        loss_weight: multiplies the loss.
        ignore_index: the label of rows that do not count.
        label_smoothing: the fraction of each label that is spread over all classes.
        weight: a weight for each class.
        balance: also weighs each class by its fraction of the batch to the power `-balance`. With 1, all count alike.
    """

    capturable = True
    compilable = ("forward",)
    weight: Tensor | None

    def __init__(
        self,
        loss_weight: float = 1.0,
        ignore_index: int = -1,
        label_smoothing: float = 0.0,
        weight: Sequence[float] | None = None,
        balance: float = 0.0,
    ) -> None:
        super().__init__()
        if not (0 <= label_smoothing <= 1 and 0 <= balance <= 1):
            raise InputError(f"label_smoothing and balance are from 0 to 1, not {label_smoothing} and {balance}.")
        if weight is not None and not (all(0 <= each < math.inf for each in weight) and any(weight)):
            raise InputError(f"The class weights must be finite, at least 0 and not all 0, unlike {list(weight)}.")
        self.loss_weight, self.ignore_index = loss_weight, ignore_index
        self.label_smoothing, self.balance = label_smoothing, balance
        self.register_buffer("weight", None if weight is None else torch.tensor(weight).float(), persistent=False)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        log_p, is_labelled = at_least_float32(logits).log_softmax(1), labels != self.ignore_index
        labels = labels * is_labelled
        weight = self._class_weights(log_p, labels, is_labelled)
        row_weight = weight[labels] * is_labelled
        total = (log_p.gather(1, labels[:, None])[:, 0] * row_weight).sum()
        if self.label_smoothing:
            total = total.lerp(((log_p * weight).mean(1) * is_labelled).sum(), self.label_smoothing)
        mass = row_weight.sum()
        return -self.loss_weight * total / (mass + (mass == 0))

    def _class_weights(self, log_p: Tensor, labels: Tensor, is_labelled: Tensor) -> Tensor:
        classes = log_p.shape[1]
        weight = log_p.new_ones(classes) if self.weight is None else self.weight.to(log_p)
        if len(weight) != classes:
            raise InputError(f"The loss has {len(weight)} class weights, but the model has {classes} classes.")
        if self.balance:
            counts = labels.new_zeros(classes).index_add_(0, labels, is_labelled.long())
            weight = weight * (counts / counts.sum().clamp(min=1) + RAREST_FRACTION) ** -self.balance
        return weight


def lovasz_slopes(is_member: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., N] how much each row adds to 1 - IoU if it is wrong after those before it. The worst row comes first."""
    missed, members = is_member.cumsum(-1), is_member.sum(-1, keepdim=True)
    union = members + torch.arange(1, is_member.shape[-1] + 1, device=is_member.device) - missed
    jaccard = 1 - (members - missed).to(dtype) / union
    return jaccard - F.pad(jaccard[..., :-1], (1, 0))


class LovaszLoss(nn.Module):
    """The Lovász-softmax loss (Berman et al. 2018): a convex stand-in for 1 - IoU, averaged over the classes present.

    Args:
        mode: only "multiclass". Pointcept's loss of this name serves the others.
        ignore_index: the label of rows that do not count. Negative labels never do.
        loss_weight: multiplies the loss.
    """

    capturable = True

    def __init__(self, mode: str = "multiclass", ignore_index: int | None = -1, loss_weight: float = 1.0) -> None:
        super().__init__()
        if mode != "multiclass":
            raise InputError(f"DM3D's Lovász loss has only the mode 'multiclass'; {mode!r} needs Pointcept's.")
        self.ignore_index, self.loss_weight = -1 if ignore_index is None else ignore_index, loss_weight

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        is_labelled = (labels != self.ignore_index) & (labels >= 0)
        p = at_least_float32(logits).softmax(1).T  # [classes, N]
        is_member = (labels == torch.arange(len(p), device=p.device)[:, None]) & is_labelled
        is_present = is_member.any(1)
        if p.is_cpu and not torch.compiler.is_compiling():  # Sorting is the cost, and here a shape may follow the data.
            p, is_member = p[is_present], is_member[is_present]
        # Rows without a label have no error, so they sort last and add nothing.
        errors, order = (torch.where(is_member, 1 - p, p) * is_labelled).sort(dim=1, descending=True)
        slopes = lovasz_slopes(is_member.gather(1, order), p.dtype) * is_member.any(1, keepdim=True)
        return self.loss_weight * (errors * slopes).sum() / is_present.sum().clamp(min=1)


LOSSES: dict[str, Callable[..., Any]] = {
    prefix + loss.__name__: loss for prefix in ("", "DM3D") for loss in (CrossEntropyLoss, LovaszLoss)
}


def _build_loss(config: Spec) -> Any:
    """Ours on both engines. Pointcept's, if it is imported, serves the names and options that ours lack."""
    own = LOSSES.get(config.get("type", ""))
    takes_all = own is not None and config.keys() <= {"type", *inspect.signature(own).parameters}
    is_ours = takes_all and config.get("mode", "multiclass") == "multiclass"
    return (None if is_ours else build_foreign(config)) or choose(LOSSES, config, "loss")


class Criteria(nn.Module):
    """The sum of the losses that `configs` name; cross-entropy if there is none. It adds nothing to a state dict."""

    def __init__(self, configs: Sequence[Spec] | None) -> None:
        super().__init__()
        self.losses = [_build_loss(config) for config in configs or [{"type": "CrossEntropyLoss"}]]
        self.capturable = all(getattr(loss, "capturable", False) for loss in self.losses)
        # As submodules, their class weights move to the model's device.
        self.weighted = nn.ModuleList(loss for loss in self.losses if isinstance(loss, CrossEntropyLoss))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = at_least_float32(logits)
        first, *others = (loss(logits, labels) for loss in self.losses)
        return sum(others, first)
