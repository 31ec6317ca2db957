"""The SiLU gates and cross gates of all three paths, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, load_rows, sigmoid, silu_slope, store_rows, this_tile, with_dense_rows

TILE = Tiling(elements=512)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    SCANNED: tensor, GATE0: tensor, GATE1: tensor, stride0: tensor, stride1: tensor, FUSED: tensor, DSCANNED: tensor,
    DGATES: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes FUSED; or, given DSCANNED and DGATES to write, reads FUSED as the gradient."""
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    y0, y1 = load_rows(SCANNED, row, C, channel, live), load_rows(SCANNED, rows + row, C, channel, live)
    gate0, gate1 = load_rows(GATE0, row, stride0, channel, live), load_rows(GATE1, row, stride1, channel, live)
    silu0, silu1 = gate0 * sigmoid(gate0), gate1 * sigmoid(gate1)
    out0, out1, out2 = y0 * silu0, y1 * silu1, load_rows(SCANNED, 2 * rows + row, C, channel, live)
    vote0, vote1, vote2 = sigmoid(out0), sigmoid(out1), sigmoid(out2)
    if DSCANNED is None:
        store_rows(FUSED, row, 3 * C, channel, 0.5 * out0 * (vote1 + vote2), live)
        store_rows(FUSED + C, row, 3 * C, channel, 0.5 * out1 * (vote0 + vote2), live)
        store_rows(FUSED + 2 * C, row, 3 * C, channel, 0.5 * out2 * (vote0 + vote1), live)
    else:
        d0 = 0.5 * load_rows(FUSED, row, 3 * C, channel, live)
        d1 = 0.5 * load_rows(FUSED + C, row, 3 * C, channel, live)
        d2 = 0.5 * load_rows(FUSED + 2 * C, row, 3 * C, channel, live)
        dout0 = d0 * (vote1 + vote2) + vote0 * (1 - vote0) * (d1 * out1 + d2 * out2)
        dout1 = d1 * (vote0 + vote2) + vote1 * (1 - vote1) * (d0 * out0 + d2 * out2)
        dout2 = d2 * (vote0 + vote1) + vote2 * (1 - vote2) * (d0 * out0 + d1 * out1)
        store_rows(DSCANNED, row, C, channel, dout0 * silu0, live)
        store_rows(DSCANNED, rows + row, C, channel, dout1 * silu1, live)
        store_rows(DSCANNED, 2 * rows + row, C, channel, dout2, live)
        store_rows(DGATES, row, C, channel, dout0 * y0 * silu_slope(gate0), live)
        store_rows(DGATES, rows + row, C, channel, dout1 * y1 * silu_slope(gate1), live)


def _launch(scanned: Tensor, gate0: Tensor, gate1: Tensor, *others: Tensor | None) -> None:
    gate0, gate1 = with_dense_rows(gate0), with_dense_rows(gate1)
    TILE.launch(_gate, gate0.shape, scanned.contiguous(), gate0, gate1, gate0.stride(0), gate1.stride(0), *others)


@torch.library.custom_op("dm3d::cross_gate", mutates_args=())
def cross_gate(scanned: Tensor, gate0: Tensor, gate1: Tensor) -> Tensor:
    fused = scanned.new_empty(len(gate0), 3 * gate0.shape[1])
    _launch(scanned, gate0, gate1, fused, None, None)
    return fused


cross_gate.register_fake(lambda scanned, gate0, gate1: scanned.new_empty(gate0.shape[0], 3 * gate0.shape[1]))


@torch.library.custom_op("dm3d::cross_gate_backward", mutates_args=())
def cross_gate_backward(dfused: Tensor, scanned: Tensor, gate0: Tensor, gate1: Tensor) -> tuple[Tensor, Tensor]:
    dscanned, dgates = scanned.new_empty(scanned.shape), gate0.new_empty(2, *gate0.shape)
    _launch(scanned, gate0, gate1, dfused.contiguous(), dscanned, dgates)
    return dscanned, dgates


@cross_gate_backward.register_fake
def _(dfused: Tensor, scanned: Tensor, gate0: Tensor, gate1: Tensor) -> tuple[Tensor, Tensor]:
    return scanned.new_empty(scanned.shape), gate0.new_empty(2, *gate0.shape)


def _gradient(ctx: Any, dfused: Tensor) -> tuple[Tensor, ...]:
    dscanned, dgates = cross_gate_backward(dfused, *ctx.saved_tensors)
    return dscanned, dgates[0], dgates[1]


cross_gate.register_autograd(_gradient, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
