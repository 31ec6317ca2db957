"""Local's softmax pooling, which never writes its [T, k, 2C] scores."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import LOG2E, Tiling, load_rows, store_rows, this_tile
from .resampling import collect
from .sums import add_up

TILE = Tiling(elements=1024, widest=64)


@triton.jit
def _edge(
    X: tensor, INDEX: tensor, CLOSENESS: tensor, edge: tensor, channel: tensor, live: tensor, has_row: tensor,
    own: tensor, C: tl.constexpr, HALF: tl.constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """An edge's feature (in half 0 the difference to the neighbour, in half 1 the row's own) and its closeness."""
    feature = own
    if HALF == 0:
        feature = load_rows(X, tl.load(INDEX + edge, has_row, 0), C, channel, live) - own
    return feature, tl.load(CLOSENESS + edge, has_row, 0.0)


@triton.jit
def _pool(
    X: tensor, INDEX: tensor, CLOSENESS: tensor, row: tensor, channel: tensor, live: tensor, has_row: tensor,
    own: tensor, gain: tensor, beta: tensor, C: tl.constexpr, K: tl.constexpr, HALF: tl.constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """The pooled score, the largest score, and the reciprocal of the softmax's denominator."""
    top = tl.full(own.shape, -float("inf"), tl.float32)
    for j in tl.static_range(K):
        feature, closeness = _edge(X, INDEX, CLOSENESS, row * K + j, channel, live, has_row, own, C, HALF)
        top = tl.maximum(top, (gain * feature + beta) * closeness)
    total, weighted = tl.zeros(own.shape, tl.float32), tl.zeros(own.shape, tl.float32)
    for j in tl.static_range(K):
        feature, closeness = _edge(X, INDEX, CLOSENESS, row * K + j, channel, live, has_row, own, C, HALF)
        score = (gain * feature + beta) * closeness
        weight = tl.exp2((score - top) * LOG2E)
        total += weight
        weighted += weight * score
    reciprocal = tl.fdiv(1.0, total)
    return weighted * reciprocal, top, reciprocal


@triton.jit
def _affine(
    ALPHA: tensor, BETA: tensor, SCALE: tensor, row: tensor, channel: tensor, has_row: tensor, C: tl.constexpr,
    HALF: tl.constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    scale = tl.full(row.shape, 1.0, tl.float32)
    if HALF == 0:
        scale = tl.load(SCALE + row, has_row, 0.0)
    return (
        tl.load(ALPHA + HALF * C + channel, channel < C, 0.0),
        tl.load(BETA + HALF * C + channel, channel < C, 0.0),
        scale,
    )


@triton.jit(do_not_specialize=["rows"])
def _forward(
    X: tensor, SCALE: tensor, ALPHA: tensor, BETA: tensor, CLOSENESS: tensor, INDEX: tensor, Y: tensor, rows: tensor,
    C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    own, has_row = load_rows(X, row, C, channel, live), row < rows
    for half in tl.static_range(2):
        alpha, beta, scale = _affine(ALPHA, BETA, SCALE, row, channel, has_row, C, half)
        pooled, _, _ = _pool(X, INDEX, CLOSENESS, row, channel, live, has_row, own, alpha * scale, beta, C, K, half)
        store_rows(Y + half * C, row, 2 * C, channel, pooled, live)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    X: tensor, SCALE: tensor, ALPHA: tensor, BETA: tensor, CLOSENESS: tensor, INDEX: tensor, DY: tensor, DEDGES: tensor,
    DOWN: tensor, DSCALE: tensor, DAFFINE: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    own, has_row = load_rows(X, row, C, channel, live), row < rows
    down = tl.zeros(own.shape, tl.float32)
    DAFFINE += tl.program_id(0).to(tl.int64) * 4 * C
    for half in tl.static_range(2):
        alpha, beta, scale = _affine(ALPHA, BETA, SCALE, row, channel, has_row, C, half)
        gain = alpha * scale
        pooled, top, reciprocal = _pool(X, INDEX, CLOSENESS, row, channel, live, has_row, own, gain, beta, C, K, half)
        dy = load_rows(DY + half * C, row, 2 * C, channel, live) * reciprocal
        dgain, dbeta = tl.zeros(own.shape, tl.float32), tl.zeros(own.shape, tl.float32)
        for j in tl.static_range(K):
            feature, closeness = _edge(X, INDEX, CLOSENESS, row * K + j, channel, live, has_row, own, C, half)
            score = (gain * feature + beta) * closeness
            daffine = dy * tl.exp2((score - top) * LOG2E) * (1 + score - pooled) * closeness
            dgain += daffine * feature
            dbeta += daffine
            if half == 0:
                store_rows(DEDGES, row * K + j, C, channel, daffine * gain, live)
        down += (2 * half - 1) * dbeta * gain
        tl.store(DAFFINE + half * C + channel, tl.sum(dgain * scale, 0, keep_dims=True), channel < C)
        tl.store(DAFFINE + (2 + half) * C + channel, tl.sum(dbeta, 0, keep_dims=True), channel < C)
        if half == 0:
            tl.store(DSCALE + tl.program_id(1) * rows + row, tl.sum(dgain * alpha, 1, keep_dims=True), has_row)
    store_rows(DOWN, row, C, channel, down, live)


@torch.library.custom_op("dm3d::softmax_pool", mutates_args=())
def softmax_pool(
    x: Tensor, scale: Tensor, alpha: Tensor, beta: Tensor, closeness: Tensor, index: Tensor,
    edges: Tensor | None, bounds: Tensor | None,
) -> Tensor:  # fmt: skip
    y = x.new_empty(len(x), 2 * x.shape[1])
    inputs = [each.contiguous() for each in (x, scale, alpha, beta, closeness, index)]
    TILE.launch(_forward, x.shape, *inputs, y, K=index.shape[1])
    return y


softmax_pool.register_fake(lambda x, *_: x.new_empty(x.shape[0], 2 * x.shape[1]))


@torch.library.custom_op("dm3d::softmax_pool_backward", mutates_args=())
def softmax_pool_backward(
    dy: Tensor, x: Tensor, scale: Tensor, alpha: Tensor, beta: Tensor, closeness: Tensor, index: Tensor,
    edges: Tensor, bounds: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradient of x, each tile's part of that of scale [T], and those of alpha and beta [2, 2C]."""
    (down, dscale, total), dedges = _empty_gradients(dy, x), x.new_empty(index.numel(), x.shape[1])
    daffine = total.new_empty(TILE.grid(*x.shape)[0], *total.shape)
    inputs = [each.contiguous() for each in (x, scale, alpha, beta, closeness, index, dy)]
    TILE.launch(_backward, x.shape, *inputs, dedges, down, dscale, daffine, K=index.shape[1])
    return collect(dedges, None, down, edges, bounds), dscale, add_up(daffine)


def _empty_gradients(dy: Tensor, x: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    shapes = (TILE.grid(*x.shape)[1], x.shape[0]), (2, 2 * x.shape[1])
    dscale, daffine = (x.new_empty(shape, dtype=torch.float32) for shape in shapes)
    return x.new_empty(x.shape), dscale, daffine


def _gradient(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx, dscale, daffine = softmax_pool_backward(dy, *ctx.saved_tensors)
    return dx, dscale.sum(0), *daffine, None, None, None, None


softmax_pool_backward.register_fake(_empty_gradients)
softmax_pool.register_autograd(_gradient, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
