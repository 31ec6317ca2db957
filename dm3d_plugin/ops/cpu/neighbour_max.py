"""The maximum over neighbours on a CPU. The backward pass needs only the rows that won."""

from typing import Any

import numba
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .compiling import compiled
from .threads import run_tasks

ROWS_OF_A_TASK = 2048


@compiled
def _forward(tasks: ndarray, source: ndarray, index: ndarray, relative: bool, top: ndarray, winner: ndarray) -> None:
    """`winner` is empty if no gradient is needed."""
    channels, last = source.shape[1], index.shape[1] - 1
    best, best_row = np.empty(channels, np.float32), np.empty(channels, np.int32)
    for first in tasks:
        for row in range(first, min(first + ROWS_OF_A_TASK, len(index))):
            for c in range(channels):
                best[c], best_row[c] = -np.inf, index[row, 0]
            for j in range(0, last + 1, 4):  # Four at a time keep the running maximum in registers.
                r0, r1 = np.int32(index[row, j]), np.int32(index[row, min(j + 1, last)])
                r2, r3 = np.int32(index[row, min(j + 2, last)]), np.int32(index[row, min(j + 3, last)])
                x0, x1, x2, x3 = source[r0], source[r1], source[r2], source[r3]
                for c in range(channels):
                    value, at = _larger(best[c], best_row[c], x0[c], r0)
                    value, at = _larger(value, at, x1[c], r1)
                    value, at = _larger(value, at, x2[c], r2)
                    best[c], best_row[c] = _larger(value, at, x3[c], r3)
            out = top[row]
            if relative:
                own = source[row]
                for c in range(channels):
                    out[c] = best[c] - own[c]
            else:
                for c in range(channels):
                    out[c] = best[c]
            if len(winner):
                won = winner[row]
                for c in range(channels):
                    won[c] = best_row[c]


@numba.njit(inline="always")
def _larger(value: float, row: np.int32, other: float, other_row: np.int32) -> tuple[float, np.int32]:
    wins = (other > value) | (other != other)  # NaN is passed on
    return other if wins else value, other_row if wins else row


@compiled
def _backward(dy: ndarray, winner: ndarray, dx: ndarray) -> None:
    for row in range(dy.shape[0]):
        for c in range(dy.shape[1]):
            dx[np.uint32(winner[row, c]), c] += dy[row, c]


class NeighbourMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, relative: bool) -> Tensor:
        top = source.new_empty(len(index), source.shape[1])
        winner = torch.empty(len(index) * ctx.needs_input_grad[0], source.shape[1], dtype=torch.int32)
        tasks = np.arange(0, len(index), ROWS_OF_A_TASK)
        run_tasks(_forward, tasks, index.numel() * source.shape[1], source, index, relative, top, winner)
        ctx.save_for_backward(winner)
        ctx.shape, ctx.relative = source.shape, relative
        return top

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        dy = dy.contiguous()
        dx = -dy if ctx.relative else dy.new_zeros(ctx.shape)
        _backward(dy.numpy(), ctx.saved_tensors[0].numpy(), dx.numpy())
        return dx, None, None
