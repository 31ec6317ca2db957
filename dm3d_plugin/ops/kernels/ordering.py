"""Hilbert and Z indices in one launch, where PyTorch needs hundreds."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import launch

BLOCK = 128


@triton.jit
def _turn(x: tensor, axis: tensor, bit: tl.constexpr) -> tuple[tensor, ...]:
    """Below `bit`: invert x if `axis` has that bit, or else exchange the two."""
    invert = (axis >> bit & 1) * ((1 << bit) - 1)
    exchange = (x ^ axis) & ((1 << bit) - 1 - invert)
    return x ^ exchange ^ invert, axis ^ exchange


@triton.jit(do_not_specialize=["rows"])
def _index(
    CELLS: tensor, INDEX: tensor, rows: tensor, HILBERT: tl.constexpr, BITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(CELLS + 3 * row, row < rows)
    y = tl.load(CELLS + 3 * row + 1, row < rows)
    z = tl.load(CELLS + 3 * row + 2, row < rows)
    index, parity = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int32)
    for bit in tl.static_range(BITS - 1, -1, -1):
        high, middle, low = x >> bit & 1, y >> bit & 1, z >> bit & 1
        if HILBERT:
            high, middle, low = high ^ parity, high ^ middle ^ parity, high ^ middle ^ low ^ parity
            parity = low
            x, _ = _turn(x, x, bit)
            x, y = _turn(x, y, bit)
            x, z = _turn(x, z, bit)
        index = index << 3 | (high << 2 | middle << 1 | low).to(tl.int64)
    tl.store(INDEX + row, index, row < rows)


@torch.library.custom_op("dm3d::curve_index", mutates_args=())
def curve_index(cells: Tensor, hilbert: bool, bits: int) -> Tensor:
    index = cells.new_empty(len(cells), dtype=torch.int64)
    launch(_index, (triton.cdiv(len(cells), BLOCK),), cells.int().contiguous(), index, len(cells), hilbert, bits, BLOCK)
    return index


curve_index.register_fake(lambda cells, hilbert, bits: cells.new_empty(cells.shape[0], dtype=torch.int64))
