"""The gather of the grid convolution. torch's own spends a block of threads on each row, however narrow."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, load_rows, store_rows, this_tile

TILE = Tiling(elements=2048)


@triton.jit(do_not_specialize=["sources", "rows"])
def _take(
    X: tensor, INDEX: tensor, Y: tensor, sources: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    index = tl.load(INDEX + row, row < rows, 0)
    store_rows(Y, row, C, channel, load_rows(X, index, C, channel, live & (index < sources)), live)


@torch.library.custom_op("dm3d::take_rows", mutates_args=())
def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """[n, C] the rows `index` [n] of `x` [T, C]; zeros for the index T."""
    y = x.new_empty(len(index), x.shape[1])
    TILE.launch(_take, y.shape, x.contiguous(), index.contiguous(), y, len(x))
    return y


take_rows.register_fake(lambda x, index: x.new_empty(index.shape[0], x.shape[1]))
