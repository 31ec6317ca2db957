"""The depthwise convolution along packed sequences, with its SiLU. One launch serves up to three inputs."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..contract import MOST_PATHS
from .launch import Tiling, load_rows, sigmoid, silu_slope, store_rows, this_tile, with_dense_rows
from .sums import add_up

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


@triton.jit
def _convolve_tile(
    X: tensor, WEIGHT: tensor, BIAS: tensor, STRIDE: tl.constexpr, TAPS: tl.constexpr, LOOKAHEAD: tl.constexpr,
    POSITION: tensor, Y: tensor, DY: tensor, DWEIGHTS: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr, SILU: tl.constexpr, SIGN: tl.constexpr, FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the result to Y. Or, given DY, it writes the gradient before the SiLU there, and this tile's part of the
    gradients of the taps and the bias to DWEIGHTS, from row FIRST on.
    """
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    stacked = tl.program_id(2) * rows + row
    if DY is None:
        y = _correlate(X, STRIDE, WEIGHT, BIAS, POSITION, row, channel, live, rows, C, TAPS, LOOKAHEAD, SIGN)
        if SILU:
            y *= sigmoid(y)
        store_rows(Y, stacked, C, channel, y, live)
    else:
        dlinear = load_rows(DY, stacked, C, channel, live)
        if SILU:
            dlinear *= silu_slope(
                _correlate(X, STRIDE, WEIGHT, BIAS, POSITION, row, channel, live, rows, C, TAPS, LOOKAHEAD, 1)
            )
            store_rows(Y, stacked, C, channel, dlinear, live)
        for tap in tl.static_range(TAPS):
            x = _shifted(X, STRIDE, POSITION, row, channel, live, rows, tap + LOOKAHEAD + 1 - TAPS)
            tl.store(DWEIGHTS + (FIRST + tap) * C + channel, tl.sum(dlinear * x, 0, keep_dims=True), channel < C)
        tl.store(DWEIGHTS + (FIRST + TAPS) * C + channel, tl.sum(dlinear, 0, keep_dims=True), channel < C)


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    X0: tensor, WEIGHT0: tensor, BIAS0: tensor, STRIDE0: tl.constexpr, TAPS0: tl.constexpr, AHEAD0: tl.constexpr,
    X1: tensor, WEIGHT1: tensor, BIAS1: tensor, STRIDE1: tl.constexpr, TAPS1: tl.constexpr, AHEAD1: tl.constexpr,
    X2: tensor, WEIGHT2: tensor, BIAS2: tensor, STRIDE2: tl.constexpr, TAPS2: tl.constexpr, AHEAD2: tl.constexpr,
    POSITION: tensor, Y: tensor, DY: tensor, DWEIGHTS: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr, SILU: tl.constexpr, SIGN: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's third axis picks the input."""
    if DY is not None:
        DWEIGHTS += tl.program_id(0).to(tl.int64) * (TAPS0 + TAPS1 + TAPS2 + tl.num_programs(2)) * C
    if tl.program_id(2) == 0:
        _convolve_tile(X0, WEIGHT0, BIAS0, STRIDE0, TAPS0, AHEAD0, POSITION, Y, DY, DWEIGHTS, rows, C, ROWS, CHANNELS,
                       SILU, SIGN, 0)  # fmt: skip
    if X1 is not None:  # noqa: SIM102, since this is decided at compile time
        if tl.program_id(2) == 1:
            _convolve_tile(X1, WEIGHT1, BIAS1, STRIDE1, TAPS1, AHEAD1, POSITION, Y, DY, DWEIGHTS, rows, C, ROWS,
                           CHANNELS, SILU, SIGN, TAPS0 + 1)  # fmt: skip
    if X2 is not None:  # noqa: SIM102
        if tl.program_id(2) == 2:
            _convolve_tile(X2, WEIGHT2, BIAS2, STRIDE2, TAPS2, AHEAD2, POSITION, Y, DY, DWEIGHTS, rows, C, ROWS,
                           CHANNELS, SILU, SIGN, TAPS0 + TAPS1 + 2)  # fmt: skip


def _launch(
    tile: Tiling, inputs: Sequence[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor | None],
    lookaheads: Sequence[int], *shared: Tensor | None, **constants: Any,
) -> None:  # fmt: skip
    arguments: list[Any] = []
    for x, weight, bias, lookahead in zip(map(with_dense_rows, inputs), weights, biases, lookaheads, strict=True):
        bias = bias if bias is None else bias.contiguous()
        arguments += [x, weight.contiguous(), bias, x.stride(0), len(weight), lookahead]
    arguments += [None, None, None, 0, 0, 0] * (MOST_PATHS - len(inputs))
    tile.launch(_convolve, inputs[0].shape, *arguments, *shared, depth=len(inputs), **constants)


def _empty_outputs(inputs: list[Tensor], *_: Any) -> Tensor:
    return inputs[0].new_empty(len(inputs), *inputs[0].shape)


# Written out, since torch 2.5 cannot infer a schema from `list[Tensor]`.
ARGUMENTS = "Tensor[] inputs, Tensor[] weights, Tensor[] biases, Tensor position_ids, int[] lookaheads, bool silu"


@torch.library.custom_op("dm3d::sequence_conv", mutates_args=(), schema=f"({ARGUMENTS}) -> Tensor")
def sequence_conv(
    inputs: list[Tensor], weights: list[Tensor], biases: list[Tensor], position_ids: Tensor, lookaheads: list[int],
    silu: bool,
) -> Tensor:  # fmt: skip
    outputs = _empty_outputs(inputs)
    _launch(TILE, inputs, weights, biases, lookaheads, position_ids, outputs, None, None, SILU=silu, SIGN=1)
    return outputs


def _filter_shape(weights: list[Tensor]) -> tuple[int, int]:
    return sum(weight.shape[0] + 1 for weight in weights), weights[0].shape[1]


@torch.library.custom_op(
    "dm3d::sequence_conv_backward", mutates_args=(), schema=f"(Tensor dy, {ARGUMENTS}) -> (Tensor, Tensor)"
)
def sequence_conv_backward(
    dy: Tensor, inputs: list[Tensor], weights: list[Tensor], biases: list[Tensor], position_ids: Tensor,
    lookaheads: list[int], silu: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The inputs' gradients [P, T, C]; and in the rows of one tensor, those of each filter's taps and bias."""
    dy, dx = dy.contiguous(), _empty_outputs(inputs)
    dlinear = torch.empty_like(dy) if silu else dy
    parts = weights[0].new_empty(WEIGHTS_TILE.grid(*inputs[0].shape)[0], *_filter_shape(weights))
    _launch(WEIGHTS_TILE, inputs, weights, biases, lookaheads, position_ids, dlinear, dy, parts, SILU=silu, SIGN=1)
    no_biases = [None] * len(inputs)
    _launch(TILE, dlinear.unbind(), weights, no_biases, lookaheads, position_ids, dx, None, None, SILU=False, SIGN=-1)
    return dx, add_up(parts)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    xs, weights, biases, position_ids, ctx.lookaheads, ctx.silu = inputs
    ctx.save_for_backward(position_ids, *xs, *weights, *biases)


def _gradient(ctx: Any, dy: Tensor) -> tuple[list[Tensor] | None, ...]:
    (position_ids, *tensors), count = ctx.saved_tensors, len(ctx.lookaheads)
    inputs, weights, biases = (tensors[first : first + count] for first in range(0, len(tensors), count))
    dx, dfilters = sequence_conv_backward(dy, inputs, weights, biases, position_ids, ctx.lookaheads, ctx.silu)
    filters = dfilters.split([weight.shape[0] + 1 for weight in weights])
    return list(dx.unbind()), [each[:-1] for each in filters], [each[-1] for each in filters], None, None, None


sequence_conv.register_fake(_empty_outputs)
sequence_conv_backward.register_fake(
    lambda dy, inputs, weights, *_: (_empty_outputs(inputs), weights[0].new_empty(_filter_shape(weights)))
)
sequence_conv.register_autograd(_gradient, setup_context=_save)
