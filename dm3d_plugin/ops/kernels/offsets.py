"""The offset network from its hidden features on: squeeze and excitation, ReLU, a linear layer and tanh.

A program takes one cloud. X [T, H] still lacks its BIAS. W1 [S, H] and W2 [H, S] excite, and W3 [N, H] predicts.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import cloud_rows, launch, load_rows, sigmoid, store_rows
from .sums import add_up

ELEMENTS, WARPS = 4096, 8


@triton.jit
def _relu(x: tensor) -> tensor:
    return tl.where(x < 0, 0.0, x)  # which keeps a NaN


@triton.jit
def _hidden(X: tensor, BIAS: tensor, row: tensor, size: tensor, h: tensor, H: tl.constexpr) -> tensor:
    live = (row < size) & (h < H)
    return tl.where(live, load_rows(X, row, H, h, live) + tl.load(BIAS + h, h < H, 0.0), 0.0)


@triton.jit
def _excite(
    X: tensor, BIAS: tensor, W1: tensor, B1: tensor, W2: tensor, B2: tensor, size: tensor, h: tensor, s: tensor,
    H: tl.constexpr, S: tl.constexpr, FIRST: tl.constexpr, ROWS: tl.constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """The points' mean [1, H], its squeezed form [S, 1], the gate [1, H], and both weights as [S, H]."""
    total, done = tl.zeros((ROWS, h.shape[1]), tl.float32), 0
    while done < size - FIRST:
        total += _hidden(X, BIAS, FIRST + done + tl.arange(0, ROWS)[:, None], size, h, H)
        done += ROWS
    mean, live = tl.sum(total, 0, keep_dims=True) / (size - FIRST), (s < S) & (h < H)
    w1, w2 = tl.load(W1 + s * H + h, live, 0.0), tl.load(W2 + h * S + s, live, 0.0)
    squeezed = _relu(tl.sum(w1 * mean, 1, keep_dims=True) + tl.load(B1 + s, s < S, 0.0))
    return mean, squeezed, sigmoid(tl.sum(w2 * squeezed, 0, keep_dims=True) + tl.load(B2 + h, h < H, 0.0)), w1, w2


@triton.jit
def _forward(
    X: tensor, BIAS: tensor, W1: tensor, B1: tensor, W2: tensor, B2: tensor, W3: tensor, B3: tensor, OFFSET: tensor,
    Y: tensor, H: tl.constexpr, S: tl.constexpr, N: tl.constexpr, FIRST: tl.constexpr, ROWS: tl.constexpr,
    HIDDEN: tl.constexpr, SQUEEZED: tl.constexpr,
) -> None:  # fmt: skip
    start, size = cloud_rows(OFFSET, tl.program_id(0))
    X, Y, h, s = X + start * H, Y + start * N, tl.arange(0, HIDDEN)[None, :], tl.arange(0, SQUEEZED)[:, None]
    _, _, gate, _, _ = _excite(X, BIAS, W1, B1, W2, B2, size, h, s, H, S, FIRST, ROWS)
    done = 0
    while done < size:
        row = done + tl.arange(0, ROWS)[:, None]
        active = _relu(_hidden(X, BIAS, row, size, h, H)) * gate
        for n in tl.static_range(N):
            logit = tl.sum(active * tl.load(W3 + n * H + h, h < H, 0.0), 1, keep_dims=True) + tl.load(B3 + n)
            tl.store(Y + row * N + n, 2 * sigmoid(2 * logit) - 1, row < size)
        done += ROWS


@triton.jit
def _dlogit(Y: tensor, DY: tensor, row: tensor, size: tensor, n: tl.constexpr, N: tl.constexpr) -> tensor:
    y = tl.load(Y + row * N + n, row < size, 0.0)
    return tl.load(DY + row * N + n, row < size, 0.0) * (1 - y * y)


@triton.jit
def _backward(
    X: tensor, BIAS: tensor, W1: tensor, B1: tensor, W2: tensor, B2: tensor, W3: tensor, B3: tensor, OFFSET: tensor,
    Y: tensor, DY: tensor, DX: tensor, PARTS: tensor, H: tl.constexpr, S: tl.constexpr, N: tl.constexpr,
    FIRST: tl.constexpr, ROWS: tl.constexpr, HIDDEN: tl.constexpr, SQUEEZED: tl.constexpr, OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """The cloud's row of PARTS gets its part of the gradients of BIAS to B3, end to end."""
    start, size = cloud_rows(OFFSET, tl.program_id(0))
    X, DX, Y, DY = X + start * H, DX + start * H, Y + start * N, DY + start * N
    h, s, output = tl.arange(0, HIDDEN)[None, :], tl.arange(0, SQUEEZED)[:, None], tl.arange(0, OUTPUTS)[:, None]
    DBIAS = PARTS + tl.program_id(0).to(tl.int64) * (H + (S * H + S) + (H * S + H) + (N * H + N))
    DW1, DW2, DW3 = DBIAS + H, DBIAS + H + (S * H + S), DBIAS + H + (S * H + S) + (H * S + H)
    mean, squeezed, gate, w1, w2 = _excite(X, BIAS, W1, B1, W2, B2, size, h, s, H, S, FIRST, ROWS)

    ungated, db3, done = tl.zeros((OUTPUTS, HIDDEN), tl.float32), tl.zeros((OUTPUTS, 1), tl.float32), 0
    while done < size:
        row = done + tl.arange(0, ROWS)[:, None]
        active = _relu(_hidden(X, BIAS, row, size, h, H))
        for n in tl.static_range(N):
            dlogit = _dlogit(Y, DY, row, size, n, N)
            ungated += tl.where(output == n, tl.sum(dlogit * active, 0, keep_dims=True), 0.0)
            db3 += tl.where(output == n, tl.sum(dlogit, 0, keep_dims=True), 0.0)
        done += ROWS
    in_w3, in_w1 = (output < N) & (h < H), (s < S) & (h < H)
    tl.store(DW3 + output * H + h, ungated * gate, in_w3)
    tl.store(DW3 + N * H + output, db3, output < N)
    db2 = tl.sum(ungated * tl.load(W3 + output * H + h, in_w3, 0.0), 0, keep_dims=True) * gate * (1 - gate)
    tl.store(DW2 + h * S + s, db2 * squeezed, in_w1)
    tl.store(DW2 + H * S + h, db2, h < H)
    db1 = tl.where(squeezed > 0, tl.sum(w2 * db2, 1, keep_dims=True), 0.0)
    tl.store(DW1 + s * H + h, db1 * mean, in_w1)
    tl.store(DW1 + S * H + s, db1, s < S)
    through_mean = tl.sum(w1 * db1, 0, keep_dims=True) / (size - FIRST)

    dbias, done = tl.zeros((1, HIDDEN), tl.float32), 0
    while done < size:
        row, dactive = done + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, HIDDEN), tl.float32)
        for n in tl.static_range(N):
            dactive += _dlogit(Y, DY, row, size, n, N) * tl.load(W3 + n * H + h, h < H, 0.0)
        dx = tl.where(_hidden(X, BIAS, row, size, h, H) > 0, dactive * gate, 0.0)
        dx += tl.where((row >= FIRST) & (row < size), through_mean, 0.0)
        store_rows(DX, row, H, h, dx, (row < size) & (h < H))
        dbias += tl.sum(dx, 0, keep_dims=True)
        done += ROWS
    tl.store(DBIAS + h, dbias, h < H)


def _launch(
    kernel: Any, x: Tensor, weights: list[Tensor], offset: Tensor, first: int, *others: Tensor, **constants: int
) -> None:
    sizes = x.shape[1], len(weights[1]), len(weights[-1])
    hidden, squeezed = map(triton.next_power_of_2, sizes[:2])
    tensors = [each.contiguous() for each in (x, *weights, offset, *others)]
    tile = min(128, max(1, ELEMENTS // hidden)), hidden, squeezed
    launch(kernel, (len(offset),), *tensors, *sizes, first, *tile, num_warps=WARPS, **constants)


def _empty_offsets(x: Tensor, weights: list[Tensor], *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weights[-1].shape[0], dtype=torch.float32)


ARGUMENTS = "Tensor x, Tensor[] weights, Tensor offset, int first"


@torch.library.custom_op("dm3d::predict_offsets", mutates_args=(), schema=f"({ARGUMENTS}) -> Tensor")
def predict_offsets(x: Tensor, weights: list[Tensor], offset: Tensor, first: int) -> Tensor:
    """`weights` are BIAS to B3, in float32."""
    y = _empty_offsets(x, weights)
    _launch(_forward, x, weights, offset, first, y)
    return y


@torch.library.custom_op(
    "dm3d::predict_offsets_backward", mutates_args=(), schema=f"(Tensor dy, Tensor y, {ARGUMENTS}) -> (Tensor, Tensor)"
)
def predict_offsets_backward(
    dy: Tensor, y: Tensor, x: Tensor, weights: list[Tensor], offset: Tensor, first: int
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and those of the weights end to end."""
    dx, parts = x.new_empty(x.shape), y.new_empty(len(offset), sum(each.numel() for each in weights))
    _launch(_backward, x, weights, offset, first, y, dy, dx, parts, OUTPUTS=triton.next_power_of_2(y.shape[1]))
    return dx, add_up(parts)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, offset, ctx.first = inputs
    ctx.save_for_backward(output, x, offset, *weights)


def _gradient(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    y, x, offset, *weights = ctx.saved_tensors
    dx, dweights = predict_offsets_backward(dy, y, x, weights, offset, ctx.first)
    parts = dweights.split([each.numel() for each in weights])
    return dx, [part.view(each.shape) for part, each in zip(parts, weights, strict=True)], None, None


predict_offsets.register_fake(_empty_offsets)
predict_offsets_backward.register_fake(
    lambda dy, y, x, weights, *_: (x.new_empty(x.shape), y.new_empty(sum(each.numel() for each in weights)))
)
predict_offsets.register_autograd(_gradient, setup_context=_save)
