"""The depthwise convolution along packed sequences, with its SiLU."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, load_rows, sigmoid, silu_slope, store_rows, this_tile, with_dense_rows


@triton.jit
def _shifted(X: tensor, stride: tensor, PLACE: tensor, row: tensor, channel: tensor, live: tensor, rows: tensor, SHIFT: tl.constexpr) -> tensor:
    """The rows SHIFT further on, and zeros where those belong to another sequence."""
    if SHIFT > 0:
        live &= tl.load(PLACE + row + SHIFT, row + SHIFT < rows, -1) >= SHIFT
    if SHIFT < 0:
        live &= tl.load(PLACE + row, row < rows, -1) >= -SHIFT
    return load_rows(X, row + SHIFT, stride, channel, live)


@triton.jit
def _correlate(X: tensor, stride: tensor, WEIGHT: tensor, BIAS: tensor, PLACE: tensor, row: tensor, channel: tensor, live: tensor, rows: tensor,
               C: tl.constexpr, TAPS: tl.constexpr, LOOKAHEAD: tl.constexpr, SIGN: tl.constexpr) -> tensor:
    """With SIGN = -1, the transpose."""
    y = tl.zeros(live.shape, tl.float32)
    if BIAS is not None:
        y += tl.load(BIAS + channel, channel < C, 0.0)
    for tap in tl.static_range(TAPS):
        x = _shifted(X, stride, PLACE, row, channel, live, rows, SIGN * (tap + LOOKAHEAD + 1 - TAPS))
        y += tl.load(WEIGHT + channel * TAPS + tap, channel < C, 0.0) * x
    return y


@triton.jit(do_not_specialize=["rows"])
def _convolve(X: tensor, stride: tensor, WEIGHT: tensor, BIAS: tensor, PLACE: tensor, Y: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
              TAPS: tl.constexpr, LOOKAHEAD: tl.constexpr, SILU: tl.constexpr, SIGN: tl.constexpr) -> None:
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    y = _correlate(X, stride, WEIGHT, BIAS, PLACE, row, channel, live, rows, C, TAPS, LOOKAHEAD, SIGN)
    if SILU:
        y *= sigmoid(y)
    store_rows(Y, row, C, channel, y, live)


@triton.jit(do_not_specialize=["rows"])
def _weight_gradient(X: tensor, stride: tensor, WEIGHT: tensor, BIAS: tensor, PLACE: tensor, DY: tensor, DLINEAR: tensor, DWEIGHTS: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
                     TAPS: tl.constexpr, LOOKAHEAD: tl.constexpr, SILU: tl.constexpr) -> None:
    """This tile's share of the gradients of the taps and the bias, and the gradient before the SiLU."""
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    dlinear = load_rows(DY, row, C, channel, live)
    if SILU:
        dlinear *= silu_slope(_correlate(X, stride, WEIGHT, BIAS, PLACE, row, channel, live, rows, C, TAPS, LOOKAHEAD, 1))
        store_rows(DLINEAR, row, C, channel, dlinear, live)
    DWEIGHTS += tl.program_id(0) * (TAPS + 1) * C
    for tap in tl.static_range(TAPS):
        x = _shifted(X, stride, PLACE, row, channel, live, rows, tap + LOOKAHEAD + 1 - TAPS)
        tl.store(DWEIGHTS + tap * C + channel, tl.sum(dlinear * x, 0, keep_dims=True), channel < C)
    tl.store(DWEIGHTS + TAPS * C + channel, tl.sum(dlinear, 0, keep_dims=True), channel < C)


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None, place: Tensor, **constants: Any) -> Tensor:
    x, y = with_dense_rows(x), x.new_empty(x.shape)
    tiling = Tiling.of(len(x), x.shape[1], elements=2048, widest=64)
    tiling.launch(_convolve, x, x.stride(0), weight.contiguous(), bias, place, y, TAPS=weight.shape[1], **constants)
    return y


@torch.library.custom_op("dm3d::sequence_conv", mutates_args=())
def sequence_conv(x: Tensor, weight: Tensor, bias: Tensor, place: Tensor, lookahead: int, silu: bool) -> Tensor:
    return _apply(x, weight, bias.contiguous(), place, LOOKAHEAD=lookahead, SILU=silu, SIGN=1)


sequence_conv.register_fake(lambda x, *_: x.new_empty(x.shape))


@torch.library.custom_op("dm3d::sequence_conv_backward", mutates_args=())
def sequence_conv_backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor, place: Tensor, lookahead: int, silu: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and those of the taps and the bias stacked as [taps + 1, C]."""
    x, dy, (channels, taps) = with_dense_rows(x), dy.contiguous(), weight.shape
    tiling = Tiling.of(len(x), channels, elements=2048, widest=64)
    dlinear, dweights = torch.empty_like(dy) if silu else dy, weight.new_empty(tiling.grid[0], taps + 1, channels)
    inputs = x, x.stride(0), weight.contiguous(), bias.contiguous(), place, dy
    tiling.launch(_weight_gradient, *inputs, dlinear, dweights, TAPS=taps, LOOKAHEAD=lookahead, SILU=silu)
    return _apply(dlinear, weight, None, place, LOOKAHEAD=lookahead, SILU=False, SIGN=-1), dweights.sum(0)


@sequence_conv_backward.register_fake
def _(dy: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return dy.new_empty(dy.shape), weight.new_empty(weight.shape[1] + 1, weight.shape[0])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _gradient(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx, dweights = sequence_conv_backward(dy, *ctx.saved_tensors, *ctx.options)
    return dx, dweights[:-1].T, dweights[-1], None, None, None


sequence_conv.register_autograd(_gradient, setup_context=_save)
