"""A 3×3×3 convolution over a grid's occupied cells, as a gather and a matrix product."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import autocast_down, use_cpu_loops, use_kernels
from .substitution import substitutable

GATHERED_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 26}
ROWS_WORTH_SKIPPING, ROWS_AT_ONCE = 256, 8192


@substitutable
def grid_conv(x: Tensor, weight: Tensor, adjacent: Tensor) -> Tensor:
    """[T, C'] the sum over k of x[adjacent[:, k]] @ weight[k], for `x` [T, C] and `weight` [27, C, C'].

    `adjacent` is a `Grid`'s. Empty cells count as zeros.
    """
    return _GridConv.apply(autocast_down(x), autocast_down(weight), adjacent)


def _neighbourhoods(x: Tensor, adjacent: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, and the features around them [rows, 27 C]."""
    take = partial(torch.ops.dm3d.take_rows, x) if use_kernels(x) else partial(F.pad(x, (0, 0, 0, 1)).index_select, 0)
    width = adjacent.shape[1] * x.shape[1]
    step = max(256, GATHERED_AT_ONCE.get(x.device.type, 1 << 22) // width)
    for first in range(0, len(x), step):
        rows = slice(first, first + step)
        yield rows, take(adjacent[rows].flatten()).view(-1, width)


def _over_occupied_cells(x: Tensor, weight: Tensor, adjacent: Tensor) -> Tensor:
    """A product for each of the 27 directions, without the empty cells: on a surface, two thirds of them."""
    y = x.new_zeros(len(x), weight.shape[2])
    for part, table in zip(y.split(ROWS_AT_ONCE), adjacent.split(ROWS_AT_ONCE), strict=True):
        for sources, matrix in zip(table.T.contiguous(), weight, strict=True):
            rows = (sources < len(x)).nonzero()[:, 0]
            product = x.index_select(0, sources.index_select(0, rows)) @ matrix
            part.index_copy_(0, rows, product.add_(part.index_select(0, rows)))
    return y


class _GridConv(torch.autograd.Function):
    """Adjacency is mutual, so both gradients come from one gather of dy: no atomics, and only x is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, adjacent: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, adjacent)
        if use_cpu_loops(x) and not use_kernels(x) and len(x) >= ROWS_WORTH_SKIPPING:
            return _over_occupied_cells(x, weight, adjacent)
        y = x.new_empty(len(x), weight.shape[2])
        for rows, around in _neighbourhoods(x, adjacent):
            torch.mm(around, weight.flatten(0, 1), out=y[rows])
            del around  # before the next is gathered
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, adjacent = ctx.saved_tensors
        mirrored = weight.flip(0).mT.flatten(0, 1)  # [27 C', C]
        dx, dmirrored = x.new_empty(x.shape), x.new_zeros(mirrored.shape)
        for rows, around in _neighbourhoods(dy, adjacent):
            torch.mm(around, mirrored, out=dx[rows])
            dmirrored.addmm_(around.T, x[rows])
            del around
        return dx, dmirrored.unflatten(0, (len(weight), -1)).mT.flip(0), None
