"""Means of neighbours' differences and of their magnitudes or squares on a CPU, with the differences never written."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_index
from .simd import LANES, absolute, add_to, compiled, full, load, store, total, where_less
from .threads import run_tasks, shards


@compiled
def _forward(tasks: ndarray, x: ndarray, index: ndarray, squared: bool, y: ndarray) -> None:
    count, channels = index.shape[1], x.shape[1]
    for _, start, end in tasks:
        for row in range(start, end):
            first, second = full(0), full(0)
            for c in range(0, channels, LANES):
                own = load(x, (row, c))
                for j in range(count):
                    difference = load(x, (index[row, j], c)) - own
                    first += difference
                    second += difference * difference if squared else absolute(difference)
                if not squared:
                    store(y, (0, row, c), first * (1 / count))
                    store(y, (1, row, c), second * (1 / count))
                    first, second = full(0), full(0)
            if squared:
                y[0, row, 0], y[1, row, 0] = total(first) / (count * channels), total(second) / (count * channels)


@compiled
def _backward(tasks: ndarray, x: ndarray, index: ndarray, squared: bool, dy: ndarray, dx: ndarray) -> None:
    weight = 1 / (index.shape[1] * (x.shape[1] if squared else 1))
    for _, first, last in tasks:
        for row in range(len(x)):
            for c in range(first, last, LANES):
                dfirst = (full(dy[0, row, 0]) if squared else load(dy, (0, row, c))) * weight
                dsecond = (full(dy[1, row, 0]) if squared else load(dy, (1, row, c))) * weight
                own, down = load(x, (row, c)), full(0)
                for j in range(index.shape[1]):
                    difference = load(x, (index[row, j], c)) - own
                    sign = where_less(difference, 0, -1, where_less(0, difference, 1, 0))
                    ddifference = dfirst + dsecond * (2 * difference if squared else sign)
                    add_to(dx, (index[row, j], c), ddifference)
                    down -= ddifference
                add_to(dx, (row, c), down)


class DifferenceMoments(torch.autograd.Function):
    """[2, T, C] with magnitudes; or with squares [2, T, 1], averaged over the channels too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, squared: bool) -> Tensor:
        check_index(index, len(x), len(x))
        y, work = x.new_empty(2, len(x), 1 if squared else x.shape[1]), x.numel() * index.shape[1]
        run_tasks(_forward, shards(len(x), work), work, x, index, squared, y)
        ctx.save_for_backward(x, index)
        ctx.squared, ctx.work = squared, work
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        x, index = ctx.saved_tensors
        dx = x.new_zeros(x.shape)
        run_tasks(_backward, shards(x.shape[1], ctx.work, LANES), ctx.work, x, index, ctx.squared, dy, dx)
        return dx, None, None
