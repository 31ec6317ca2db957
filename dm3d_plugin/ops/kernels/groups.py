"""The maximum and BatchNorm on groups [G, K, C]. A thread walks through a group's rows, so no sum crosses threads."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, load_rows, store_rows, this_tile, with_dense_rows

TILE = Tiling(elements=256, warps=1)


@triton.jit(do_not_specialize=["groups"])
def _group_max(
    X: tensor, Y: tensor, WINNER: tensor, groups: tensor, C: tl.constexpr, GROUPS: tl.constexpr, CHANNELS: tl.constexpr,
    K: tl.constexpr,
) -> None:  # fmt: skip
    group, channel, live = this_tile(groups, C, GROUPS, CHANNELS)
    top, winner = load_rows(X, group * K, C, channel, live), tl.zeros(live.shape, tl.int32)
    for k in tl.static_range(1, K):
        x = load_rows(X, group * K + k, C, channel, live)
        top, winner = tl.maximum(top, x, propagate_nan=tl.PropagateNan.ALL), tl.where(x > top, k, winner)
    store_rows(Y, group, C, channel, top, live)
    store_rows(WINNER, group, C, channel, winner, live)


@triton.jit(do_not_specialize=["groups"])
def _to_winners(
    DY: tensor, WINNER: tensor, DX: tensor, groups: tensor, C: tl.constexpr, GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    group, channel, live = this_tile(groups, C, GROUPS, CHANNELS)
    dy, winner = load_rows(DY, group, C, channel, live), load_rows(WINNER, group, C, channel, live)
    for k in tl.static_range(K):
        store_rows(DX, group * K + k, C, channel, tl.where(winner == k, dy, 0.0), live)


def _empty_group_max(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[::2]), x.new_empty(x.shape[::2], dtype=torch.int16)


@torch.library.custom_op("dm3d::group_max", mutates_args=())
def group_max(x: Tensor) -> tuple[Tensor, Tensor]:
    y, winner = _empty_group_max(x)
    TILE.launch(_group_max, y.shape, x.contiguous(), y, winner, K=x.shape[1])
    return y, winner


@torch.library.custom_op("dm3d::group_max_backward", mutates_args=())
def group_max_backward(dy: Tensor, winner: Tensor, size: int) -> Tensor:
    dx = dy.new_empty(len(dy), size, dy.shape[1])
    TILE.launch(_to_winners, dy.shape, dy.contiguous(), winner, dx, K=size)
    return dx


def _save_winners(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.size = inputs[0].shape[1]
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)


group_max.register_fake(_empty_group_max)
group_max_backward.register_fake(lambda dy, winner, size: dy.new_empty(dy.shape[0], size, dy.shape[1]))
group_max.register_autograd(
    lambda ctx, dy, _: group_max_backward(dy, *ctx.saved_tensors, ctx.size), setup_context=_save_winners
)


@triton.jit
def _load_affine(AFFINE: tensor, channel: tensor, C: tl.constexpr) -> tuple[tensor, ...]:
    """The mean, scale and bias."""
    live = channel < C
    return (
        tl.load(AFFINE + channel, live, 0.0),
        tl.load(AFFINE + C + channel, live, 0.0),
        tl.load(AFFINE + 2 * C + channel, live, 0.0),
    )


@triton.jit(do_not_specialize=["groups"])
def _sums(
    X: tensor, SHIFT: tensor, AFFINE: tensor, DY: tensor, SUMS: tensor, groups: tensor, C: tl.constexpr,
    GROUPS: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Σ w and Σ w z. Forwards, z = w is the distance from the first row. Backwards, z is that from the mean, and w is
    the gradient before the ReLU.
    """
    group, channel, live = this_tile(groups, C, GROUPS, CHANNELS)
    if DY is None:
        origin = tl.load(X + channel, channel < C).to(tl.float32) + tl.load(SHIFT + channel, channel < C).to(tl.float32)
    else:
        origin, scale, bias = _load_affine(AFFINE, channel, C)
    shift = tl.where(live, load_rows(SHIFT, group, STRIDE, channel, live) - origin, 0.0)
    first, second = tl.zeros(live.shape, tl.float32), tl.zeros(live.shape, tl.float32)
    for k in tl.static_range(K):
        z = load_rows(X, group * K + k, C, channel, live) + shift
        w = z
        if DY is not None:
            w = tl.where(z * scale + bias > 0, load_rows(DY, group * K + k, C, channel, live), 0.0)
        first += w
        second += w * z
    SUMS += tl.program_id(0).to(tl.int64) * 2 * C
    tl.store(SUMS + channel, tl.sum(first, 0, keep_dims=True), channel < C)
    tl.store(SUMS + C + channel, tl.sum(second, 0, keep_dims=True), channel < C)


@triton.jit(do_not_specialize=["groups"])
def _normalise(
    X: tensor, SHIFT: tensor, AFFINE: tensor, DY: tensor, THROUGH: tensor, OUT: tensor, DSHIFT: tensor, groups: tensor,
    C: tl.constexpr, GROUPS: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes y to OUT; or, given DY, dx."""
    group, channel, live = this_tile(groups, C, GROUPS, CHANNELS)
    mean, scale, bias = _load_affine(AFFINE, channel, C)
    shift, dshift = load_rows(SHIFT, group, STRIDE, channel, live) - mean, tl.zeros(live.shape, tl.float32)
    if DY is not None:
        constant, slope = tl.load(THROUGH + channel, channel < C, 0.0), tl.load(THROUGH + C + channel, channel < C, 0.0)
    for k in tl.static_range(K):
        z = load_rows(X, group * K + k, C, channel, live) + shift
        if DY is None:
            out = tl.maximum(z * scale + bias, 0.0, propagate_nan=tl.PropagateNan.ALL)
        else:
            dy = load_rows(DY, group * K + k, C, channel, live)
            out = (tl.where(z * scale + bias > 0, dy, 0.0) - constant - slope * z) * scale
            dshift += out
        store_rows(OUT, group * K + k, C, channel, out, live)
    if DY is not None:
        store_rows(DSHIFT, group, C, channel, dshift, live)


def _launch(kernel: Any, x: Tensor, shift: Tensor, *others: Tensor | None) -> None:
    shift, dense = with_dense_rows(shift), [each if each is None else each.contiguous() for each in others]
    TILE.launch(kernel, shift.shape, x.contiguous(), shift, *dense, K=x.shape[1], STRIDE=shift.stride(0))


def _empty_sums(x: Tensor, shift: Tensor, affine: Tensor | None, dy: Tensor | None) -> Tensor:
    return x.new_empty(TILE.grid(*shift.shape)[0], 2, x.shape[2], dtype=torch.float32)


@torch.library.custom_op("dm3d::norm_sums", mutates_args=())
def norm_sums(x: Tensor, shift: Tensor, affine: Tensor | None, dy: Tensor | None) -> Tensor:
    """[tiles, 2, C]"""
    sums = _empty_sums(x, shift, affine, dy)
    _launch(_sums, x, shift, affine, dy, sums)
    return sums


@torch.library.custom_op("dm3d::norm_relu", mutates_args=())
def norm_relu(x: Tensor, shift: Tensor, affine: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    _launch(_normalise, x, shift, affine, None, None, y, None)
    return y


@torch.library.custom_op("dm3d::norm_relu_backward", mutates_args=())
def norm_relu_backward(x: Tensor, shift: Tensor, affine: Tensor, dy: Tensor, through: Tensor) -> tuple[Tensor, Tensor]:
    dx, dshift = x.new_empty(x.shape), shift.new_empty(shift.shape)
    _launch(_normalise, x, shift, affine, dy, through, dx, dshift)
    return dx, dshift


norm_sums.register_fake(_empty_sums)
norm_relu.register_fake(lambda x, *_: x.new_empty(x.shape))
norm_relu_backward.register_fake(lambda x, shift, *_: (x.new_empty(x.shape), shift.new_empty(shift.shape)))
