"""The depthwise convolution along packed sequences, with its SiLU, on a CPU.

A vector of channels goes through a chunk of rows at a time, copied with their surroundings and the padding.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_shapes
from .compiling import compiled, inlined
from .simd import LANES, add_to, full, load, scratch, sigmoid, silu_slope, store
from .threads import cloud_tasks, run_tasks, strided

ROWS_OF_A_TASK, CHUNK = 512, 32
X, LINEAR, DY, WEIGHT = range(4)  # the rows of the scratch space


@inlined
def _copy(x: ndarray, origin: int, rows: int, start: int, end: int, c: int, held: ndarray, kind: int) -> None:
    """With zeros for the rows outside `start` to `end`."""
    for k in range(rows):
        store(held, (kind, k), load(x, (origin + k, c)) if start <= origin + k < end else full(0))


@inlined
def _correlate(held: ndarray, kind: int, rows: int, taps: int, bias: Any, sign: int) -> None:
    """Writes LINEAR. With `sign` = -1, the taps are reversed."""
    for k in range(0, rows, 4):
        y0, y1, y2, y3 = bias, bias, bias, bias
        for tap in range(taps):
            w, at = load(held, (WEIGHT, tap if sign > 0 else taps - 1 - tap)), k + tap
            y0, y1 = y0 + w * load(held, (kind, at)), y1 + w * load(held, (kind, at + 1))
            y2, y3 = y2 + w * load(held, (kind, at + 2)), y3 + w * load(held, (kind, at + 3))
        store(held, (LINEAR, k), y0)
        store(held, (LINEAR, k + 1), y1)
        store(held, (LINEAR, k + 2), y2)
        store(held, (LINEAR, k + 3), y3)


@compiled
def _convolve(
    tasks: ndarray, x: ndarray, weight: ndarray, bias: ndarray, lookahead: int, silu: bool, dy: ndarray, out: ndarray,
    dweights: ndarray,
) -> None:  # fmt: skip
    """Writes the result to `out`; or, given rows of `dy`, the gradient of x, and each task's part of `dweights`."""
    taps, behind = len(weight), len(weight) - 1 - lookahead
    held = scratch(4, CHUNK + 2 * taps + 4)
    for task, first, last, start, end in tasks:
        for origin in range(first, last, CHUNK):
            rows = min(CHUNK, last - origin)
            # The gradient of these rows comes from all the results that read them.
            low, reached = (origin - lookahead, rows + taps - 1) if len(dy) else (origin, rows)
            for c in range(0, x.shape[1], LANES):
                _copy(weight, 0, taps, 0, taps, c, held, WEIGHT)
                _copy(x, low - behind, reached + taps - 1, start, end, c, held, X)
                if silu or not len(dy):
                    _correlate(held, X, reached, taps, load(bias, (c,)), 1)
                if len(dy):
                    _copy(dy, low, reached, start, end, c, held, DY)
                    for k in range(reached if silu else 0):
                        linear = load(held, (LINEAR, k))
                        store(held, (DY, k), load(held, (DY, k)) * silu_slope(linear, sigmoid(linear)))
                    for tap in range(taps + 1):  # the last is the bias
                        sums = full(0)
                        for k in range(lookahead, lookahead + rows):
                            sums += load(held, (DY, k)) * (load(held, (X, k + tap)) if tap < taps else full(1))
                        add_to(dweights, (task, tap, c), sums)
                    _correlate(held, DY, rows, taps, full(0), -1)
                for k in range(rows):
                    y = load(held, (LINEAR, k))
                    store(out, (origin + k, c), y * sigmoid(y) if silu and not len(dy) else y)


@lru_cache(maxsize=8)
def _plan(sizes: tuple[int, ...]) -> ndarray:
    """Each task's number, its rows, and those of its sequence."""
    tasks = [
        (first, min(first + ROWS_OF_A_TASK, end), start, end)
        for _, start, end in cloud_tasks(sizes).tolist()
        for first in range(start, end, ROWS_OF_A_TASK)
    ]
    return np.array([(number, *task) for number, task in enumerate(tasks)])


_NO_DY, _NO_DWEIGHTS = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)


class SequenceConv(torch.autograd.Function):
    """`tensors` are each path's input, weight and bias in turn."""

    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], lookaheads: list[int], silu: bool, *tensors: Tensor) -> Tensor:
        ctx.tasks, ctx.lookaheads, ctx.silu = _plan(sizes), lookaheads, silu
        rows, channels = shape = tensors[0].shape
        y = tensors[0].new_empty(len(lookaheads), *shape)
        for path, out in enumerate(y.numpy()):
            x, weight, bias = tensors[3 * path : 3 * path + 3]
            check_shapes((x, shape), (weight, (weight.shape[0], channels)), (bias, (channels,)))
            if not 0 <= lookaheads[path] < weight.shape[0]:
                raise ValueError(f"A filter of {len(weight)} taps cannot look {lookaheads[path]} rows ahead")
            arguments = strided(x), weight, bias, lookaheads[path], silu, _NO_DY, out, _NO_DWEIGHTS
            run_tasks(_convolve, ctx.tasks, rows * weight.numel(), *arguments)
        ctx.save_for_backward(*tensors)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        gradients: list[Tensor] = []
        for path, its_dy in enumerate(dy.contiguous().numpy(force=True)):
            x, weight, bias = tensors[3 * path : 3 * path + 3]
            dx, parts = x.new_empty(x.shape), np.zeros((len(ctx.tasks), weight.shape[0] + 1, x.shape[1]), np.float32)
            arguments = strided(x), weight, bias, ctx.lookaheads[path], ctx.silu, its_dy, dx, parts
            run_tasks(_convolve, ctx.tasks, x.shape[0] * weight.numel(), *arguments)
            dweights = parts.sum(0)
            gradients += dx, torch.from_numpy(dweights[:-1]), torch.from_numpy(dweights[-1])
        return None, None, None, *gradients
