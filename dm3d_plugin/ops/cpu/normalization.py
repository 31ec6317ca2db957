"""BatchNorm in training on a CPU, with the sum or the ReLU that follows it: two passes each way."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from ..statistics import track_statistics
from .compiling import compiled
from .simd import LANES, add_to, full, load, maximum, store, where_less
from .threads import run_tasks, shards

ROWS_AT_ONCE = 32  # Their sums stay in registers, and so lose little to rounding.


@compiled
def _moments(tasks: ndarray, x: ndarray, sums: ndarray) -> None:
    """Of the distances from the first row, which lose nothing to a large mean."""
    for shard, start, end in tasks:
        for first in range(start, end, ROWS_AT_ONCE):
            for c in range(0, x.shape[1], LANES):
                origin, plain, squared = load(x, (0, c)), full(0), full(0)
                for row in range(first, min(first + ROWS_AT_ONCE, end)):
                    z = load(x, (row, c)) - origin
                    plain += z
                    squared += z * z
                add_to(sums, (shard, 0, c), plain)
                add_to(sums, (shard, 1, c), squared)


@compiled
def _forward(tasks: ndarray, x: ndarray, affine: ndarray, residual: ndarray, relu: bool, y: ndarray) -> None:
    """`affine` holds the mean, the scale and the bias."""
    for _, start, end in tasks:
        for row in range(start, end):
            for c in range(0, x.shape[1], LANES):
                out = (load(x, (row, c)) - load(affine, (0, c))) * load(affine, (1, c)) + load(affine, (2, c))
                if len(residual):
                    out += load(residual, (row, c))
                store(y, (row, c), maximum(out, full(0)) if relu else out)


@compiled
def _gradient_sums(tasks: ndarray, x: ndarray, affine: ndarray, y: ndarray, dy: ndarray, sums: ndarray) -> None:
    """`y` is empty without a ReLU."""
    for shard, start, end in tasks:
        for first in range(start, end, ROWS_AT_ONCE):
            for c in range(0, x.shape[1], LANES):
                mean, dbias, dscale = load(affine, (0, c)), full(0), full(0)
                for row in range(first, min(first + ROWS_AT_ONCE, end)):
                    gradient = where_less(0, load(y, (row, c)), load(dy, (row, c)), 0) if len(y) else load(dy, (row, c))
                    dbias += gradient
                    dscale += gradient * (load(x, (row, c)) - mean)
                add_to(sums, (shard, 0, c), dbias)
                add_to(sums, (shard, 1, c), dscale)


@compiled
def _backward(
    tasks: ndarray, x: ndarray, affine: ndarray, y: ndarray, dy: ndarray, through: ndarray, dx: ndarray
) -> None:
    for _, start, end in tasks:
        for row in range(start, end):
            for c in range(0, x.shape[1], LANES):
                gradient = where_less(0, load(y, (row, c)), load(dy, (row, c)), 0) if len(y) else load(dy, (row, c))
                gradient -= load(through, (0, c)) + load(through, (1, c)) * (load(x, (row, c)) - load(affine, (0, c)))
                store(dx, (row, c), gradient * load(affine, (1, c)))


class BatchNorm(torch.autograd.Function):
    """It takes a `residual` or a ReLU, but not both."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, relu: bool, norm: Any
    ) -> Tensor:
        x, rows, tasks = x.contiguous(), len(x), shards(len(x), x.numel())
        sums, y = x.new_zeros(len(tasks), 2, x.shape[1]), x.new_empty(x.shape)
        run_tasks(_moments, tasks, x.numel(), x, sums)
        away, squared = sums.sum(0) / rows
        mean, variance = away + x[0], (squared - away * away).clamp_(min=0)
        track_statistics(norm, mean, variance, rows)
        reciprocal = (variance + norm.eps).rsqrt()
        affine = torch.stack([mean, weight * reciprocal, bias])
        run_tasks(_forward, tasks, x.numel(), x, affine, x[:0] if residual is None else residual, relu, y)
        ctx.save_for_backward(x, affine, y if relu else x[:0], reciprocal)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, y, reciprocal = ctx.saved_tensors
        dy, tasks = dy.contiguous(), shards(len(x), x.numel())
        sums, dx = x.new_zeros(len(tasks), 2, x.shape[1]), torch.empty_like(x)
        run_tasks(_gradient_sums, tasks, x.numel(), x, affine, y, dy, sums)
        dbias, dscale = sums.sum(0)
        through_statistics = torch.stack([dbias, dscale * reciprocal * reciprocal]) / len(x)
        run_tasks(_backward, tasks, x.numel(), x, affine, y, dy, through_statistics, dx)
        return dx, dscale * reciprocal, dbias, dy if ctx.needs_input_grad[3] else None, None, None
