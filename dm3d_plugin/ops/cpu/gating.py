"""Tri-Path Fusion's gates and grouped 1×1 convolution on a CPU. The gated paths exist only for a few rows at a time."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

from .checks import check_shapes
from .compiling import compiled, inlined
from .simd import LANES, add_to, full, load, scratch, sigmoid, silu_slope, store
from .threads import add_up, run_tasks, shards, strided

ROWS = 16


@inlined
def _gate(scanned: ndarray, gates0: ndarray, gates1: ndarray, row: int, held: ndarray, gated: ndarray, k: int) -> None:
    """Writes `gated[k]` [3, E]. In stages, since a sigmoid of a sigmoid would keep the processor waiting."""
    for c in range(0, gated.shape[2], LANES):
        gate0, gate1 = load(gates0, (row, c)), load(gates1, (row, c))
        open0, open1 = sigmoid(gate0), sigmoid(gate1)
        store(held, (0, c // LANES), load(scanned, (0, row, c)) * gate0 * open0)
        store(held, (1, c // LANES), load(scanned, (1, row, c)) * gate1 * open1)
        store(held, (2, c // LANES), load(scanned, (2, row, c)))
        store(held, (6, c // LANES), open0)
        store(held, (7, c // LANES), open1)
    for path in range(3):
        for v in range(held.shape[1]):
            store(held, (3 + path, v), sigmoid(load(held, (path, v))))
    for v in range(held.shape[1]):
        vote0, vote1, vote2 = load(held, (3, v)), load(held, (4, v)), load(held, (5, v))
        store(gated, (k, 0, v * LANES), 0.5 * load(held, (0, v)) * (vote1 + vote2))
        store(gated, (k, 1, v * LANES), 0.5 * load(held, (1, v)) * (vote0 + vote2))
        store(gated, (k, 2, v * LANES), 0.5 * load(held, (2, v)) * (vote0 + vote1))


@compiled
def _multiply(x: ndarray, weight: ndarray, y: ndarray) -> None:
    """`weight` is [groups, inputs, outputs and padding]. A group overwrites the surplus of the one before it."""
    groups, inputs, _ = weight.shape
    outputs, last = y.shape[1] // groups, min(len(x), len(y)) - 1
    for r0 in range(0, last + 1, 4):  # four rows share each load of the weights
        r1, r2, r3 = np.uintp(min(r0 + 1, last)), np.uintp(min(r0 + 2, last)), np.uintp(min(r0 + 3, last))
        for group in range(groups):
            for o in range(0, outputs, LANES):
                y0, y1, y2, y3 = full(0), full(0), full(0), full(0)
                for i in range(inputs):
                    w, c = load(weight, (group, i, o)), np.uintp(group * inputs + i)
                    y0, y1, y2, y3 = y0 + w * x[r0, c], y1 + w * x[r1, c], y2 + w * x[r2, c], y3 + w * x[r3, c]
                store(y, (r0, group * outputs + o), y0)
                store(y, (r1, group * outputs + o), y1)
                store(y, (r2, group * outputs + o), y2)
                store(y, (r3, group * outputs + o), y3)


@compiled
def _forward(tasks: ndarray, scanned: ndarray, gates0: ndarray, gates1: ndarray, weight: ndarray, y: ndarray) -> None:
    channels = scanned.shape[2]
    held, gated = scratch(8, -(-channels // LANES)), np.empty((ROWS, 3, channels), np.float32)
    for _, start, end in tasks:
        for origin in range(start, end, ROWS):
            rows = min(ROWS, end - origin)
            for k in range(rows):
                _gate(scanned, gates0, gates1, origin + k, held, gated, k)
            _multiply(gated.reshape(ROWS, -1), weight, y[origin : origin + rows])


@compiled
def _backward(
    tasks: ndarray, scanned: ndarray, gates0: ndarray, gates1: ndarray, weight: ndarray, dy: ndarray,
    dscanned: ndarray, dgates: ndarray, dweight: ndarray,
) -> None:  # fmt: skip
    """`weight` and each shard of `dweight` are [groups, outputs, inputs and padding]."""
    (groups, outputs, padded), channels = weight.shape, scanned.shape[2]
    held, gated = scratch(8, -(-channels // LANES)), np.empty((ROWS, 3, channels), np.float32)
    dgated, flat = np.empty((ROWS, 3, channels), np.float32), gated.reshape(ROWS, -1)
    for shard, start, end in tasks:
        for origin in range(start, end, ROWS):
            rows = min(ROWS, end - origin)
            _multiply(dy[origin : origin + rows], weight, dgated.reshape(ROWS, -1))
            for k, row in enumerate(range(origin, origin + rows)):
                _gate(scanned, gates0, gates1, row, held, gated, k)
                for v, c in enumerate(range(0, channels, LANES)):
                    out0, out1, out2 = load(held, (0, v)), load(held, (1, v)), load(held, (2, v))
                    vote0, vote1, vote2 = load(held, (3, v)), load(held, (4, v)), load(held, (5, v))
                    d0, d1, d2 = load(dgated, (k, 0, c)), load(dgated, (k, 1, c)), load(dgated, (k, 2, c))
                    dout0 = 0.5 * (d0 * (vote1 + vote2) + vote0 * (1 - vote0) * (d1 * out1 + d2 * out2))
                    dout1 = 0.5 * (d1 * (vote0 + vote2) + vote1 * (1 - vote1) * (d0 * out0 + d2 * out2))
                    dout2 = 0.5 * (d2 * (vote0 + vote1) + vote2 * (1 - vote2) * (d0 * out0 + d1 * out1))
                    gate0, gate1 = load(gates0, (row, c)), load(gates1, (row, c))
                    open0, open1 = load(held, (6, v)), load(held, (7, v))
                    store(dscanned, (0, row, c), dout0 * gate0 * open0)
                    store(dscanned, (1, row, c), dout1 * gate1 * open1)
                    store(dscanned, (2, row, c), dout2)
                    store(dgates, (0, row, c), dout0 * load(scanned, (0, row, c)) * silu_slope(gate0, open0))
                    store(dgates, (1, row, c), dout1 * load(scanned, (1, row, c)) * silu_slope(gate1, open1))
            for group in range(groups):
                for i in range(0, padded, LANES):
                    for o in range(outputs):
                        products, column = full(0), np.uintp(group * outputs + o)
                        for k in range(rows):
                            products += load(flat, (k, 3 * group * outputs + i)) * dy[np.uintp(origin + k), column]
                        add_to(dweight, (shard, group, o, i), products)


def _padded(weight: Tensor) -> Tensor:
    return F.pad(weight, (0, -weight.shape[2] % LANES))


class GatedMix(torch.autograd.Function):
    """[T, E] from the scans [3, T, E], two gates [T, E] and a weight [groups, E / groups, 3E / groups]."""

    @staticmethod
    def forward(ctx: Any, scanned: Tensor, gate0: Tensor, gate1: Tensor, weight: Tensor) -> Tensor:
        (groups, size, _), shape = weight.shape, scanned.shape[1:]
        check_shapes((scanned, (3, shape[0], groups * size)), (gate0, shape), (gate1, shape))
        check_shapes((weight, (groups, size, 3 * size)))
        y, ctx.work = scanned.new_empty(shape), scanned.numel() * size
        inputs = scanned, strided(gate0), strided(gate1), _padded(weight.mT)
        run_tasks(_forward, shards(shape[0], ctx.work), ctx.work, *inputs, y)
        ctx.save_for_backward(scanned, gate0, gate1, weight)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        scanned, gate0, gate1, weight = ctx.saved_tensors
        tasks, padded = shards(dy.shape[0], ctx.work), _padded(weight)
        dscanned, dgates = scanned.new_empty(scanned.shape), dy.new_empty(2, *dy.shape)
        dweight, inputs = dy.new_zeros(len(tasks), *padded.shape), (scanned, strided(gate0), strided(gate1), padded)
        run_tasks(_backward, tasks, ctx.work, *inputs, dy, dscanned, dgates, dweight)
        return dscanned, *dgates.unbind(), add_up(dweight)[..., : weight.shape[2]]
