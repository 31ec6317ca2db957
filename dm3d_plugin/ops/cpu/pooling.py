"""Local's softmax pooling on a CPU, which never writes its [T, k, 2C] scores."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..contract import FLAT_VARIANCE, SPREAD_EPSILON
from .checks import check_index, check_shapes
from .compiling import compiled, inlined
from .simd import LANES, Vector, add_to, exp, full, load, maximum, scratch, store, total
from .threads import cloud_tasks, run_tasks, shards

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


@compiled
def _inverse_spread(clouds: ndarray, x: ndarray, index: ndarray, first: int, moments: ndarray, scale: ndarray) -> None:
    """Writes each row's `scale`. `moments` [B, 2] get the differences' mean, and what their gradient needs."""
    for cloud, start, end in clouds:
        count, summed, squared = (end - start - first) * index.shape[1] * x.shape[1], 0.0, 0.0
        for row in range(start, end):
            sums, squares = full(0), full(0)
            for c in range(0, x.shape[1], LANES):
                for j in range(index.shape[1]):
                    difference = load(x, (index[row, j], c)) - load(x, (row, c))
                    sums, squares = sums + difference, squares + difference * difference
            summed, squared = summed + total(sums), squared + total(squares)
        variance, freedom = squared - summed * summed / count, max(count - 1, 1)
        is_flat, spread = variance <= FLAT_VARIANCE * freedom, np.sqrt(variance / freedom)
        scale[start:end] = 0 if is_flat else 1 / (spread + SPREAD_EPSILON)
        moments[cloud, 0], moments[cloud, 1] = summed / count, 0 if is_flat else -(scale[start] ** 2) / spread / freedom


@compiled
def _spread_gradient(
    clouds: ndarray, x: ndarray, index: ndarray, moments: ndarray, dscale: ndarray, dx: ndarray
) -> None:
    for cloud, start, end in clouds:
        mean, slope = full(moments[cloud, 0]), full(moments[cloud, 1] * dscale[:, start:end].sum())
        for row in range(start, end):
            for c in range(0, x.shape[1], LANES):
                own, down = load(x, (row, c)), full(0)
                for j in range(index.shape[1]):
                    ddifference = (load(x, (index[row, j], c)) - own - mean) * slope
                    add_to(dx, (index[row, j], c), ddifference)
                    down -= ddifference
                add_to(dx, (row, c), down)


class NormalisedPool(torch.autograd.Function):
    """The inputs are those of `normalised_pool`."""

    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], first: int, *inputs: Tensor) -> Tensor:
        x, index, closeness, alpha, beta = inputs
        (rows, channels), work = x.shape, x.numel() * index.shape[1]
        check_index(index, rows, rows)
        check_shapes((alpha, (2 * channels,)), (beta, alpha.shape), (closeness, index.shape))
        ctx.clouds, ctx.work, y = cloud_tasks(sizes), 2 * work, x.new_empty(rows, 2 * channels)
        ctx.moments, ctx.scale = np.empty((len(sizes), 2)), np.empty(rows, np.float32)
        run_tasks(_inverse_spread, ctx.clouds, work, x, index, first, ctx.moments, ctx.scale)
        arguments = x, ctx.scale, _halves(alpha), _halves(beta), closeness, index, _halves(y)
        run_tasks(_forward, shards(rows, ctx.work), ctx.work, *arguments)
        ctx.save_for_backward(*inputs)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, index, closeness, alpha, beta = ctx.saved_tensors
        tasks = shards(x.shape[1], ctx.work, LANES)
        dx, dalpha, dbeta = map(x.new_zeros, [x.shape, alpha.shape, alpha.shape])
        dscale = np.empty((len(tasks), x.shape[0]))
        inputs = x, ctx.scale, _halves(alpha), _halves(beta), closeness, index
        run_tasks(_backward, tasks, ctx.work, *inputs, _halves(dy), dx, dscale, _halves(dalpha), _halves(dbeta))
        run_tasks(_spread_gradient, ctx.clouds, ctx.work // 2, x, index, ctx.moments, dscale, dx)
        return None, None, dx, None, None, dalpha, dbeta


def _halves(x: Tensor) -> ndarray:
    """[..., 2, C] from [..., 2C]."""
    return x.contiguous().numpy(force=True).reshape(*x.shape[:-1], 2, -1)
