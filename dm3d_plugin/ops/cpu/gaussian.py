"""The Gaussian gather of DSR and GDR on a CPU: the weights, their softmax and the sum in one pass."""

import math
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_index, check_shapes
from .compiling import compiled, inlined
from .simd import LANES, add_to, exp, full, load, store, total
from .threads import add_up, run_tasks, shards


@inlined
def _squared_distance(vectors: ndarray, shift: ndarray, row: int, j: int) -> np.float32:
    squared = np.float32(0)
    for axis in range(shift.shape[1]):
        squared += (vectors[row, j, axis] - shift[row, axis]) ** 2
    return squared


@inlined
def _dot(a: ndarray, b: ndarray, row: int) -> float:
    products = full(0)
    for c in range(0, a.shape[1], LANES):
        products += load(a, (row, c)) * load(b, (row, c))
    return total(products)


@compiled
def _forward(
    tasks: ndarray, source: ndarray, index: ndarray, vectors: ndarray, shift: ndarray, keeps_own: ndarray,
    width: float, weight: ndarray, y: ndarray,
) -> None:  # fmt: skip
    """`weight` [T, k and padding] arrives full of minus infinity."""
    count, channels = index.shape[1], source.shape[1]
    for _, start, end in tasks:
        for row in range(start, end):
            top, sums = -np.inf, full(0)
            for j in range(count):
                weight[row, j] = -_squared_distance(vectors, shift, row, j) * (1 / width)
                top = max(top, weight[row, j])
            for j in range(0, count, LANES):
                store(weight, (row, j), exp(load(weight, (row, j)) - top))
                sums += load(weight, (row, j))
            for j in range(0, count, LANES):
                store(weight, (row, j), load(weight, (row, j)) / total(sums))
        for row in range(start, end):
            has_own = len(keeps_own) and keeps_own[row, 0]
            own_weight = 1 / (1 + math.exp(-math.sqrt(_dot(source, source, row)))) if has_own else 0
            for c in range(0, channels, LANES):
                gathered = load(source, (row, c)) * own_weight if has_own else full(0)
                for j in range(count):
                    gathered += load(source, (index[row, j], c)) * weight[row, j]
                store(y, (row, c), gathered)


@compiled
def _backward(
    tasks: ndarray, source: ndarray, index: ndarray, vectors: ndarray, shift: ndarray, keeps_own: ndarray,
    weight: ndarray, width: float, dy: ndarray, dsource: ndarray, dshift: ndarray, dwidth: ndarray,
) -> None:  # fmt: skip
    count, dweight = index.shape[1], np.empty(index.shape[1])
    for shard, first, last in tasks:
        for row in range(len(index)):
            mean, weights = 0.0, 0.0
            for j in range(count):
                other, factor, products = index[row, j], weight[row, j], full(0)
                dweight[j] = 0
                if factor == 0:  # as half of a narrow window's are
                    continue
                for c in range(first, last, LANES):
                    products += load(dy, (row, c)) * load(source, (other, c))
                    add_to(dsource, (other, c), load(dy, (row, c)) * factor)
                dweight[j] = total(products)
                mean, weights = mean + dweight[j] * factor, weights + factor
            for j in range(count):
                dsquared = (mean / weights - dweight[j]) * weight[row, j] * (1 / width)
                dwidth[shard] -= dsquared * _squared_distance(vectors, shift, row, j) * (1 / width)
                for axis in range(shift.shape[1]):
                    dshift[shard, row, axis] += 2 * dsquared * (shift[row, axis] - vectors[row, j, axis])
            if len(keeps_own) and keeps_own[row, 0]:
                norm = math.sqrt(_dot(source, source, row))
                own_weight = 1 / (1 + math.exp(-norm))
                radial = _dot(dy, source, row) * own_weight * (1 - own_weight) / norm if norm else 0
                for c in range(first, last, LANES):
                    add_to(dsource, (row, c), load(dy, (row, c)) * own_weight + load(source, (row, c)) * radial)


class GaussianGather(torch.autograd.Function):
    """The inputs are those of `gaussian_gather`, with a `keeps_own` of no rows for None."""

    @staticmethod
    def forward(ctx: Any, width: Tensor, *inputs: Tensor) -> Tensor:
        source, index, vectors, shift, keeps_own = inputs
        rows, count = source.shape[0], index.shape[1]
        check_index(index, rows, rows)
        check_shapes((vectors, (rows, count, shift.shape[1])), (shift, (rows, vectors.shape[2])))
        check_shapes((keeps_own, (keeps_own.shape[0] and rows, 1)))
        y, weight = source.new_empty(source.shape), source.new_full((rows, count + -count % LANES), -math.inf)
        ctx.work, ctx.width = y.numel() * count, width.item()
        run_tasks(_forward, shards(rows, ctx.work), ctx.work, *inputs, ctx.width, weight, y)
        ctx.save_for_backward(*inputs, weight)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved, tasks = ctx.saved_tensors, shards(dy.shape[1], ctx.work, LANES)
        dsource, dshift, dwidth = (
            dy.new_zeros(dy.shape),
            dy.new_zeros(len(tasks), *saved[3].shape),
            np.zeros(len(tasks)),
        )
        run_tasks(_backward, tasks, ctx.work, *saved, ctx.width, dy, dsource, dshift, dwidth)
        return dy.new_full((), dwidth.sum()), dsource, None, None, add_up(dshift), None
