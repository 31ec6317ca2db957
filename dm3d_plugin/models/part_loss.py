"""A loss for parts that is taken shape by shape, as their score is."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..ops import Packing
from ..ops.backend import at_least_float32
from .criteria import lovasz_slopes


class PartLoss(nn.Module):
    """Cross-entropy over the parts of each shape's category, plus `lovasz_weight` times the shape's Lovász loss.

    Negative labels do not count.
    """

    parts: Tensor

    def __init__(self, category_parts: Sequence[Sequence[int]], lovasz_weight: float = 1.0) -> None:
        super().__init__()
        if not category_parts or lovasz_weight < 0:
            raise InputError("part_loss needs category_parts, and a lovasz_weight of at least 0.")
        self.lovasz_weight = lovasz_weight
        most = max(map(len, category_parts))
        padded = [[*parts, *[-1] * (most - len(parts))] for parts in category_parts]
        self.register_buffer("parts", torch.tensor(padded), persistent=False)

    def forward(self, logits: Tensor, labels: Tensor, category: Tensor, packing: Packing) -> Tensor:
        """From `logits` [N, all parts], `labels` [N] and each shape's `category` [B]."""
        return packing.reduce(self._of_shapes, logits, labels, packing.broadcast(category)).mean()

    def _of_shapes(self, logits: Tensor, labels: Tensor, category: Tensor) -> Tensor:
        parts = self.parts[category[:, 0], :, None]  # [b, P, 1]. The points go last, where a CPU's loops are long.
        is_own, is_labelled = parts >= 0, labels[:, None] >= 0
        own_logits = logits.mT.gather(1, parts.clamp(min=0).expand(-1, -1, logits.shape[1]))
        log_p = at_least_float32(own_logits).masked_fill(~is_own, -1e4).log_softmax(1)
        truth, evenly = ((labels[:, None] == parts) & is_labelled).to(log_p.dtype), is_own / is_own.sum(1, keepdim=True)
        loss = -(log_p * truth).sum((1, 2)) / is_labelled.sum((1, 2)).clamp(min=1)
        errors, order = (truth - log_p.exp() * is_labelled).abs().sort(dim=2, descending=True)
        lovasz = (errors * lovasz_slopes(truth.bool().gather(2, order), errors.dtype) * evenly).sum((1, 2))
        return loss + self.lovasz_weight * lovasz
