"""The depthwise convolution along packed sequences, with its SiLU."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, load_rows, sigmoid, silu_slope, store_rows, this_tile, with_dense_rows

TILE, WEIGHTS_TILE = Tiling(elements=2048, widest=64), Tiling(elements=1024, warps=1)


@triton.jit
def _shifted(
    X: tensor, STRIDE: tl.constexpr, POSITION: tensor, row: tensor, channel: tensor, live: tensor, rows: tensor,
    SHIFT: tl.constexpr,
) -> tensor:  # fmt: skip
    """The rows SHIFT further on, and zeros where those belong to another sequence."""
    if SHIFT > 0:
        live &= tl.load(POSITION + row + SHIFT, row + SHIFT < rows, -1) >= SHIFT
    if SHIFT < 0:
        live &= tl.load(POSITION + row, row < rows, -1) >= -SHIFT
    return load_rows(X, row + SHIFT, STRIDE, channel, live)


@triton.jit
def _correlate(
    X: tensor, STRIDE: tl.constexpr, WEIGHT: tensor, BIAS: tensor, POSITION: tensor, row: tensor, channel: tensor,
    live: tensor, rows: tensor, C: tl.constexpr, TAPS: tl.constexpr, LOOKAHEAD: tl.constexpr, SIGN: tl.constexpr,
) -> tensor:  # fmt: skip
    """With SIGN = -1, the transpose."""
    y = tl.zeros(live.shape, tl.float32)
    if BIAS is not None:
        y += tl.load(BIAS + channel, channel < C, 0.0)
    for tap in tl.static_range(TAPS):
        x = _shifted(X, STRIDE, POSITION, row, channel, live, rows, SIGN * (tap + LOOKAHEAD + 1 - TAPS))
        y += tl.load(WEIGHT + tap * C + channel, channel < C, 0.0) * x
    return y


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    X: tensor, STRIDE: tl.constexpr, WEIGHT: tensor, BIAS: tensor, POSITION: tensor, Y: tensor, rows: tensor,
    C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, LOOKAHEAD: tl.constexpr,
    SILU: tl.constexpr, SIGN: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    y = _correlate(X, STRIDE, WEIGHT, BIAS, POSITION, row, channel, live, rows, C, TAPS, LOOKAHEAD, SIGN)
    if SILU:
        y *= sigmoid(y)
    store_rows(Y, row, C, channel, y, live)


@triton.jit(do_not_specialize=["rows"])
def _weight_gradient(
    X: tensor, STRIDE: tl.constexpr, WEIGHT: tensor, BIAS: tensor, POSITION: tensor, DY: tensor, DLINEAR: tensor,
    DWEIGHTS: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr,
    LOOKAHEAD: tl.constexpr, SILU: tl.constexpr,
) -> None:  # fmt: skip
    """This tile's part of the gradients of the taps and the bias, and the gradient before the SiLU."""
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    dlinear = load_rows(DY, row, C, channel, live)
    if SILU:
        dlinear *= silu_slope(
            _correlate(X, STRIDE, WEIGHT, BIAS, POSITION, row, channel, live, rows, C, TAPS, LOOKAHEAD, 1)
        )
        store_rows(DLINEAR, row, C, channel, dlinear, live)
    DWEIGHTS += tl.program_id(0).to(tl.int64) * (TAPS + 1) * C
    for tap in tl.static_range(TAPS):
        x = _shifted(X, STRIDE, POSITION, row, channel, live, rows, tap + LOOKAHEAD + 1 - TAPS)
        tl.store(DWEIGHTS + tap * C + channel, tl.sum(dlinear * x, 0, keep_dims=True), channel < C)
    tl.store(DWEIGHTS + TAPS * C + channel, tl.sum(dlinear, 0, keep_dims=True), channel < C)


def _apply(x: Tensor, weight: Tensor, bias: Tensor | None, position_ids: Tensor, y: Tensor, **constants: Any) -> None:
    x = with_dense_rows(x)
    TILE.launch(
        _convolve, x.shape, x, x.stride(0), weight.contiguous(), bias, position_ids, y, TAPS=len(weight), **constants
    )


def _empty_outputs(inputs: list[Tensor], *_: Any) -> Tensor:
    return inputs[0].new_empty(len(inputs), *inputs[0].shape)


@torch.library.custom_op(
    "dm3d::sequence_conv",
    mutates_args=(),
    schema="(Tensor[] inputs, Tensor[] weights, Tensor[] biases, Tensor position_ids, "
    "int[] lookaheads, bool silu) -> Tensor",
)
def sequence_conv(
    inputs: list[Tensor],
    weights: list[Tensor],
    biases: list[Tensor],
    position_ids: Tensor,
    lookaheads: list[int],
    silu: bool,
) -> Tensor:
    outputs = _empty_outputs(inputs)
    for x, weight, bias, lookahead, y in zip(inputs, weights, biases, lookaheads, outputs, strict=True):
        _apply(x, weight, bias.contiguous(), position_ids, y, LOOKAHEAD=lookahead, SILU=silu, SIGN=1)
    return outputs


def _empty_gradients(dy: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(WEIGHTS_TILE.grid(*x.shape)[0], len(weight) + 1, x.shape[1])


@torch.library.custom_op("dm3d::sequence_conv_backward", mutates_args=())
def sequence_conv_backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor, position_ids: Tensor, lookahead: int, silu: bool
) -> tuple[Tensor, Tensor]:
    """For one input: its gradient, and each tile's part of those of the taps and the bias, [taps + 1, C]."""
    x, dy, (dx, dweights) = with_dense_rows(x), dy.contiguous(), _empty_gradients(dy, x, weight)
    dlinear = torch.empty_like(dy) if silu else dy
    arguments = x, x.stride(0), weight.contiguous(), bias.contiguous(), position_ids, dy, dlinear, dweights
    WEIGHTS_TILE.launch(_weight_gradient, x.shape, *arguments, TAPS=len(weight), LOOKAHEAD=lookahead, SILU=silu)
    _apply(dlinear, weight, None, position_ids, dx, LOOKAHEAD=lookahead, SILU=False, SIGN=-1)
    return dx, dweights


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    xs, weights, biases, position_ids, ctx.lookaheads, ctx.silu = inputs
    ctx.save_for_backward(position_ids, *xs, *weights, *biases)


def _gradient(ctx: Any, dy: Tensor) -> tuple[list[Tensor] | None, ...]:
    position_ids, *tensors = ctx.saved_tensors
    dxs, dweights, dbiases = [], [], []
    for path, lookahead in enumerate(ctx.lookaheads):
        x, weight, bias = tensors[path :: len(dy)]
        dx, partial_sums = sequence_conv_backward(dy[path], x, weight, bias, position_ids, lookahead, ctx.silu)
        dxs.append(dx)
        total = partial_sums.sum(0)
        dweights.append(total[:-1])
        dbiases.append(total[-1])
    return dxs, dweights, dbiases, None, None, None


sequence_conv.register_fake(_empty_outputs)
sequence_conv_backward.register_fake(_empty_gradients)
sequence_conv.register_autograd(_gradient, setup_context=_save)
