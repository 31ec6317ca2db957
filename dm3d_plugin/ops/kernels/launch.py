"""What the kernels and their launchers share."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

LOG2E = tl.constexpr(1.4426950408889634)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch on the device of the first argument, which need not be the current one."""
    device = arguments[0].device
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[grid](*arguments, **options)


def with_dense_rows(x: Tensor) -> Tensor:
    """`x` [T, C] with adjacent channels. Its rows may lie apart, as in a slice of a wider tensor."""
    return x if x.stride(1) == 1 else x.contiguous()


class Tiling(NamedTuple):
    """How a [rows, C] tensor is cut up among programs."""

    elements: int
    widest: int = 128
    warps: int = 4

    def shape(self, channels: int) -> tuple[int, int]:
        width = min(1 << (int(channels) - 1).bit_length(), self.widest)
        return self.elements // width, width

    def grid(self, rows: int, channels: int) -> tuple[int, int]:
        height, width = self.shape(channels)
        return (rows + height - 1) // height, (channels + width - 1) // width

    def launch(self, kernel: Any, shape: Sequence[int], *arguments: Any, depth: int = 1, **constants: Any) -> None:
        """The kernel takes `arguments`, then those of `this_tile`, then `constants`. `depth` is a third grid axis."""
        grid = *self.grid(*shape), depth
        launch(kernel, grid, *arguments, *shape, *self.shape(shape[1]), num_warps=self.warps, **constants)


@triton.jit
def load_rows(X: tensor, row: tensor, stride: tensor, channel: tensor, mask: tensor) -> tensor:
    """In float32, with zeros where masked."""
    return tl.load(X + row.to(tl.int64) * stride + channel, mask, 0.0).to(tl.float32)


@triton.jit
def store_rows(X: tensor, row: tensor, stride: tensor, channel: tensor, value: tensor, mask: tensor) -> None:
    tl.store(X + row.to(tl.int64) * stride + channel, value, mask)


@triton.jit
def this_tile(rows: tensor, C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tuple[tensor, ...]:
    """This program's rows [ROWS, 1] and channels [1, CHANNELS], and which of them exist."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return row, channel, (row < rows) & (channel < C)


@triton.jit
def sigmoid(x: tensor) -> tensor:
    return tl.fdiv(1.0, 1.0 + tl.exp2(x * -LOG2E))


@triton.jit
def silu_slope(x: tensor) -> tensor:
    return sigmoid(x) * (1 + x * (1 - sigmoid(x)))


@triton.jit
def cloud_rows(OFFSET: tensor, cloud: tensor) -> tuple[tensor, ...]:
    """A cloud's first row and size."""
    start = tl.load(OFFSET + cloud - 1, cloud > 0, 0)
    return start, (tl.load(OFFSET + cloud) - start).to(tl.int32)


@triton.jit
def load_points(COORD: tensor, i: tensor, mask: tensor) -> tuple[tensor, ...]:
    return (
        tl.load(COORD + 3 * i, mask, 0.0),
        tl.load(COORD + 3 * i + 1, mask, 0.0),
        tl.load(COORD + 3 * i + 2, mask, 0.0),
    )


@triton.jit
def _add_one(X: tensor) -> None:
    tl.store(X, tl.load(X).to(tl.float32) + 1.0)


def try_launch(device: torch.device, dtype: torch.dtype) -> None:
    """Raises whatever keeps Triton from compiling for this device and type, or from launching on it."""
    launch(_add_one, (1,), torch.zeros(1, dtype=dtype, device=device))
