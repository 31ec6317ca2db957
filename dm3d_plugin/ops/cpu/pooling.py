"""Local's softmax pooling on a CPU, which never writes its [T, k, 2C] scores."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_index, check_shapes
from .simd import LANES, Vector, add_to, compiled, exp, full, inlined, load, maximum, scratch, store, total
from .threads import run_tasks, shards

FEATURE, SCORE, WEIGHT = range(3)  # what is held for each edge of a row


@inlined
def _pool(
    x: ndarray, index: ndarray, closeness: ndarray, row: int, c: int, half: int, gain: Vector, beta: Vector,
    held: ndarray,
) -> tuple[Vector, Vector]:  # fmt: skip
    """The pooled score and the softmax's denominator. Half 0 scores the differences, and half 1 the row itself."""
    own, top = load(x, (row, c)), full(-np.inf)
    for j in range(len(held)):
        feature = own if half else load(x, (index[row, j], c)) - own
        score = (gain * feature + beta) * closeness[row, j]
        store(held, (j, FEATURE), feature)
        store(held, (j, SCORE), score)
        top = maximum(top, score)
    weights, weighted = full(0), full(0)
    for j in range(len(held)):
        score = load(held, (j, SCORE))
        weight = exp(score - top)
        store(held, (j, WEIGHT), weight)
        weights, weighted = weights + weight, weighted + weight * score
    return weighted / weights, weights


@compiled
def _forward(
    tasks: ndarray, x: ndarray, scale: ndarray, alpha: ndarray, beta: ndarray, closeness: ndarray, index: ndarray,
    y: ndarray,
) -> None:  # fmt: skip
    held = scratch(index.shape[1], 3)
    for _, start, end in tasks:
        for row in range(start, end):
            for half in range(2):
                for c in range(0, x.shape[1], LANES):
                    gain = load(alpha, (half, c)) * (1 if half else scale[row])
                    pooled, _ = _pool(x, index, closeness, row, c, half, gain, load(beta, (half, c)), held)
                    store(y, (row, half, c), pooled)


@compiled
def _backward(
    tasks: ndarray, x: ndarray, scale: ndarray, alpha: ndarray, beta: ndarray, closeness: ndarray, index: ndarray,
    dy: ndarray, dx: ndarray, dscale: ndarray, dalpha: ndarray, dbeta: ndarray,
) -> None:  # fmt: skip
    held = scratch(index.shape[1], 3)
    for shard, first, last in tasks:
        for row in range(len(x)):
            dscale_lanes = full(0)
            for half in range(2):
                factor = 1 if half else scale[row]
                for c in range(first, last, LANES):
                    gain = load(alpha, (half, c)) * factor
                    pooled, weights = _pool(x, index, closeness, row, c, half, gain, load(beta, (half, c)), held)
                    dweighted, dgain, dshift = load(dy, (row, half, c)) / weights, full(0), full(0)
                    for j in range(len(held)):
                        slope = load(held, (j, WEIGHT)) * (1 + load(held, (j, SCORE)) - pooled)
                        daffine = dweighted * slope * closeness[row, j]
                        dgain, dshift = dgain + daffine * load(held, (j, FEATURE)), dshift + daffine
                        if not half:
                            add_to(dx, (index[row, j], c), daffine * gain)
                    add_to(dx, (row, c), dshift * gain * (2 * half - 1))
                    add_to(dalpha, (half, c), dgain * factor)
                    add_to(dbeta, (half, c), dshift)
                    if not half:
                        dscale_lanes += dgain * load(alpha, (half, c))
            dscale[shard, row] = total(dscale_lanes)


class SoftmaxPool(torch.autograd.Function):
    """[T, 2, C] from x [T, C], scale [T], alpha and beta [2, C], and closeness and index [T, k]."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        x, scale, alpha, beta, closeness, index = inputs
        check_index(index, len(x), len(x))
        check_shapes((scale, (len(x),)), (alpha, (2, x.shape[1])), (beta, alpha.shape), (closeness, index.shape))
        y, ctx.work = x.new_empty(len(x), 2, x.shape[1]), 2 * x.numel() * index.shape[1]
        run_tasks(_forward, shards(len(x), ctx.work), ctx.work, *inputs, y)
        ctx.save_for_backward(*inputs)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, _, alpha, *_ = inputs = ctx.saved_tensors
        tasks = shards(x.shape[1], ctx.work, LANES)
        dx, dscale, dalpha, dbeta = map(x.new_zeros, [x.shape, (len(tasks), len(x)), alpha.shape, alpha.shape])
        run_tasks(_backward, tasks, ctx.work, *inputs, dy, dx, dscale, dalpha, dbeta)
        return dx, dscale.sum(0), dalpha, dbeta, None, None
