"""Steps on groups of K rows, such as the points of patches. They read so much memory that each pass counts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backend import use_kernels
from .pointwise import batch_norm
from .statistics import track_statistics


def group_max(x: Tensor) -> Tensor:
    """[G, C] the maximum over each group of `x` [G, K, C]. Its gradient needs the winners, and not `x`."""
    if use_kernels(x):
        return torch.ops.dm3d.group_max(x)[0]
    if not x.requires_grad:
        return x.amax(1)
    # Pooling finds the winners eight times as fast as `max` on a CPU.
    return F.max_pool2d(x[:, None].permute(0, 3, 1, 2), (1, x.shape[1])).flatten(1)


def batch_norm_relu(x: Tensor, shift: Tensor, norm: nn.BatchNorm1d) -> Tensor:
    """[G, K, C] ReLU(norm(x + shift)), for `x` [G, K, C] and a `shift` [G, C] for each group."""
    rows = x.shape[0] * x.shape[1]
    is_plain = type(norm) is nn.BatchNorm1d and norm.momentum is not None and (not norm.training or rows > 1)
    if not (is_plain and use_kernels(x)):  # SyncBatchNorm, for one, must talk to the other ranks
        return batch_norm((x + shift[:, None].to(x.dtype)).flatten(0, 1), norm, relu=True).view_as(x)
    running: Any = norm
    mean, variance = running.running_mean, running.running_var
    if norm.training:
        with torch.no_grad():
            # Sums of distances from the first row, which lose nothing to a large mean.
            away, squared = torch.ops.dm3d.norm_sums(x, shift, None, None).sum(0) / rows
            mean, variance = away + x[0, 0] + shift[0], (squared - away * away).clamp(min=0)
            track_statistics(norm, mean, variance, rows)
    return _NormReLU.apply(x, shift, norm.weight, norm.bias, mean, (variance + norm.eps).rsqrt(), norm.training)


class _NormReLU(torch.autograd.Function):
    """With `from_batch`, the gradient allows for `mean` and `reciprocal` being those of x + shift."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        shift: Tensor,
        gamma: Tensor,
        beta: Tensor,
        mean: Tensor,
        reciprocal: Tensor,
        from_batch: bool,
    ) -> Tensor:
        affine = torch.stack([mean, gamma * reciprocal, beta]).float()
        ctx.save_for_backward(x, shift, affine, reciprocal)
        ctx.share = from_batch / (x.shape[0] * x.shape[1])
        return torch.ops.dm3d.norm_relu(x, shift, affine)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, shift, affine, reciprocal = ctx.saved_tensors
        dbeta, dscale = torch.ops.dm3d.norm_sums(x, shift, affine, dy).sum(0)
        through_statistics = torch.stack([dbeta, dscale * reciprocal * reciprocal]) * ctx.share
        dx, dshift = torch.ops.dm3d.norm_relu_backward(x, shift, affine, dy, through_statistics)
        return dx, dshift, dscale * reciprocal, dbeta, None, None, None
