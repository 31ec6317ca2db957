"""Adds up the partial sums that a kernel's programs wrote. One launch, where the compiler takes two."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, launch, load_rows

TILE = Tiling(elements=4096, widest=32)
MOST_PARTS = 2048  # A program walks through all parts, so more are better split among programs.


@triton.jit(do_not_specialize=["parts"])
def _add_up(
    PARTS: tensor, TOTAL: tensor, parts: tensor, C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr
) -> None:
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    total, done = tl.zeros((ROWS, CHANNELS), tl.float32), 0
    while done < parts:
        part = done + tl.arange(0, ROWS)[:, None]
        total += load_rows(PARTS, part, C, channel, (part < parts) & (channel < C))
        done += ROWS
    tl.store(TOTAL + channel, tl.sum(total, 0, keep_dims=True), channel < C)


def add_up(parts: Tensor) -> Tensor:
    """`parts.sum(0)`, for a contiguous tensor."""
    if len(parts) > MOST_PARTS:
        return parts.sum(0)
    total = parts.new_empty(parts.shape[1:])
    columns = total.numel()
    launch(_add_up, TILE.grid(1, columns)[1:], parts, total, len(parts), columns, *TILE.shape(columns))
    return total
