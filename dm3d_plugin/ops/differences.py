"""Sums over the differences between each row's neighbours and the row itself."""

import torch
from torch import Tensor

from .backend import at_least_float32, use_cpu_loops
from .neighbours import Neighbours
from .resampling import gather_reference


def difference_context(x: Tensor, neighbours: Neighbours, is_point: Tensor, own_weight: float) -> tuple[Tensor, Tensor]:
    """Two summaries [T, C] of the `difference_means`, m and a, of `x` [T, C].

    They are m + a, plus `own_weight` times x where `is_point` [T, 1]; and |m| + a, which gets no gradient.
    """
    if not neighbours.use_kernels(x) and use_cpu_loops(wide := at_least_float32(x)):
        from .cpu.differences import DifferenceContext

        context, contrast = DifferenceContext.apply(wide, neighbours.index, is_point, own_weight)
        return context.to(x.dtype), contrast.to(x.dtype)
    mean, magnitude = difference_means(x, neighbours).unbind()
    return mean + magnitude + own_weight * x * is_point, (mean.abs() + magnitude).detach()


def difference_means(x: Tensor, neighbours: Neighbours) -> Tensor:
    """[2, T, C] the means over j of x_j - x_i and of |x_j - x_i|, for `x` [T, C]."""
    if neighbours.use_kernels(x):
        return torch.ops.dm3d.difference_moments(x, neighbours.index, neighbours.edges, neighbours.bounds, False)
    differences = gather_reference(x, neighbours.index) - x[:, None]
    return torch.stack([differences.mean(1), differences.abs().mean(1)])


def difference_moments(x: Tensor, neighbours: Neighbours) -> Tensor:
    """[T, 2] the means over j and over the channels of x_j - x_i and of its square, in at least float32."""
    if neighbours.use_kernels(x):
        partial = torch.ops.dm3d.difference_moments(x, neighbours.index, neighbours.edges, neighbours.bounds, True)
        return partial.sum(2).T / x.shape[1]
    x = at_least_float32(x)
    differences = (gather_reference(x, neighbours.index) - x[:, None]).flatten(1)
    return torch.stack([differences.mean(1), differences.square().mean(1)], 1)
