"""The depthwise convolution along packed sequences, with its SiLU, on a CPU."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_shapes
from .simd import LANES, Vector, add_to, compiled, inlined, load, sigmoid, silu_slope, store
from .threads import run_tasks, shards, strided


@inlined
def _taps_inside(position_ids: ndarray, row: int, taps: int, lookahead: int) -> tuple[int, int, int]:
    """The row that tap 0 reads, and the range of the taps that stay in the sequence of `row`."""
    behind, ahead = taps - 1 - lookahead, 0
    while ahead < lookahead and row + ahead + 1 < len(position_ids) and position_ids[row + ahead + 1]:
        ahead += 1
    return row - behind, max(0, behind - position_ids[row]), behind + ahead + 1


@inlined
def _correlate(x: ndarray, weight: ndarray, bias: ndarray, origin: int, low: int, high: int, c: int) -> Vector:
    y = load(bias, (c,))
    for tap in range(low, high):
        y += load(weight, (tap, c)) * load(x, (origin + tap, c))
    return y


@compiled
def _forward(
    tasks: ndarray, x: ndarray, weight: ndarray, bias: ndarray, position_ids: ndarray, lookahead: int, silu: bool,
    y: ndarray,
) -> None:  # fmt: skip
    for _, start, end in tasks:
        for row in range(start, end):
            origin, low, high = _taps_inside(position_ids, row, len(weight), lookahead)
            for c in range(0, x.shape[1], LANES):
                linear = _correlate(x, weight, bias, origin, low, high, c)
                store(y, (row, c), linear * sigmoid(linear) if silu else linear)


@compiled
def _backward(
    tasks: ndarray, x: ndarray, weight: ndarray, bias: ndarray, position_ids: ndarray, lookahead: int, silu: bool,
    dy: ndarray, dx: ndarray, dweight: ndarray, dbias: ndarray,
) -> None:  # fmt: skip
    for _, first, last in tasks:
        for row in range(len(x)):
            origin, low, high = _taps_inside(position_ids, row, len(weight), lookahead)
            for c in range(first, last, LANES):
                dlinear = load(dy, (row, c))
                if silu:
                    linear = _correlate(x, weight, bias, origin, low, high, c)
                    dlinear *= silu_slope(linear, sigmoid(linear))
                add_to(dbias, (c,), dlinear)
                for tap in range(low, high):
                    add_to(dweight, (tap, c), dlinear * load(x, (origin + tap, c)))
                    add_to(dx, (origin + tap, c), dlinear * load(weight, (tap, c)))


class SequenceConv(torch.autograd.Function):
    """`tensors` are each path's input, weight and bias in turn."""

    @staticmethod
    def forward(ctx: Any, position_ids: Tensor, lookaheads: list[int], silu: bool, *tensors: Tensor) -> Tensor:
        y = tensors[0].new_empty(len(lookaheads), *tensors[0].shape)
        for path, lookahead in enumerate(lookaheads):
            x, weight, bias = tensors[3 * path : 3 * path + 3]
            check_shapes((x, y.shape[1:]), (weight, (weight.shape[0], y.shape[2])), (bias, y.shape[2:]))
            work = x.shape[0] * weight.numel()
            arguments = strided(x), weight, bias, position_ids, lookahead, silu, y[path]
            run_tasks(_forward, shards(x.shape[0], work), work, *arguments)
        ctx.save_for_backward(position_ids, *tensors)
        ctx.lookaheads, ctx.silu = lookaheads, silu
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        position_ids, *tensors = ctx.saved_tensors
        gradients = [each.new_zeros(each.shape) for each in tensors]
        for path, lookahead in enumerate(ctx.lookaheads):
            own = slice(3 * path, 3 * path + 3)
            x, weight, bias = tensors[own]
            work = x.shape[0] * weight.numel()
            arguments = strided(x), weight, bias, position_ids, lookahead, ctx.silu, dy[path], *gradients[own]
            run_tasks(_backward, shards(x.shape[1], work, LANES), work, *arguments)
        return None, None, None, *gradients
