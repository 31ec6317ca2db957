"""The offset network's summary of each token's ball on a CPU, with the differences never written."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_index, check_shapes
from .compiling import compiled
from .simd import LANES, absolute, add_to, full, load, store, where_less
from .threads import run_tasks, shards, strided


@compiled
def _forward(
    tasks: ndarray, x: ndarray, index: ndarray, is_point: ndarray, own_weight: float, context: ndarray,
    contrast: ndarray,
) -> None:  # fmt: skip
    count = index.shape[1]
    for _, start, end in tasks:
        for row in range(start, end):
            for c in range(0, x.shape[1], LANES):
                own, sums, magnitudes = load(x, (row, c)), full(0), full(0)
                for j in range(count):
                    difference = load(x, (index[row, j], c)) - own
                    sums, magnitudes = sums + difference, magnitudes + absolute(difference)
                store(context, (row, c), (sums + magnitudes) * (1 / count) + own * (own_weight * is_point[row, 0]))
                store(contrast, (row, c), (absolute(sums) + magnitudes) * (1 / count))


@compiled
def _backward(
    tasks: ndarray, x: ndarray, index: ndarray, is_point: ndarray, own_weight: float, dy: ndarray, dx: ndarray
) -> None:
    for _, first, last in tasks:
        for row in range(len(x)):
            for c in range(first, last, LANES):
                own, gradient = load(x, (row, c)), load(dy, (row, c))
                down, each = gradient * (own_weight * is_point[row, 0]), gradient * (1 / index.shape[1])
                for j in range(index.shape[1]):
                    other = load(x, (index[row, j], c))
                    ddifference = each * where_less(other, own, 0, where_less(own, other, 2, 1))
                    add_to(dx, (index[row, j], c), ddifference)
                    down -= ddifference
                add_to(dx, (row, c), down)


class DifferenceContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, is_point: Tensor, own_weight: float) -> tuple[Tensor, Tensor]:
        rows, ctx.work, ctx.own_weight = x.shape[0], x.numel() * index.shape[1], own_weight
        check_index(index, rows, rows)
        check_shapes((is_point, (rows, 1)))
        context, contrast = x.new_empty(x.shape), x.new_empty(x.shape)
        run_tasks(_forward, shards(rows, ctx.work), ctx.work, x, index, is_point, own_weight, context, contrast)
        ctx.save_for_backward(x, index, is_point)
        ctx.mark_non_differentiable(contrast)
        ctx.set_materialize_grads(False)
        return context, contrast

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        dx, tasks = dy.new_zeros(dy.shape), shards(dy.shape[1], ctx.work, LANES)
        run_tasks(_backward, tasks, ctx.work, *ctx.saved_tensors, ctx.own_weight, strided(dy), dx)
        return dx, None, None, None
