"""Space-filling curves, which turn a cloud into a sequence."""

import struct
from functools import reduce

import torch
from torch import Tensor

from ..errors import InputError
from .backend import use_kernels
from .packing import Packing
from .substitution import substitutable

BITS = 16  # fixed, since the depth turns the curve
LEVEL_BITS = tuple(1 << bit for bit in range(BITS - 1, 0, -1))
CURVES = ("hilbert", "z")


def curve_order(coord: Tensor, packing: Packing, grid_size: float, curve: str = "hilbert") -> Tensor:
    """[N] rows that put each cloud of `coord` [N, 3] in the order of a curve through its own grid cells."""
    packing.check("coord", len(coord))
    # CUDA and the compiler multiply by a reciprocal, which in float32 puts some points in other cells. In float64 the
    # error is too small to change the quotient's rounding to float32.
    cells = (
        (coord.detach().float().double() / coord.new_full((1,), _as_float32(grid_size), dtype=torch.float64))
        .float()
        .floor()
    )
    cells = packing.map(lambda cloud: cloud - cloud.amin(1, keepdim=True), cells)
    return packing.argsort(curve_index(cells.clamp(max=2**BITS - 1).int(), curve))


def _as_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


_as_float32._dynamo_marked_constant = True  # type: ignore[attr-defined]


def curve_index(cells: Tensor, curve: str) -> Tensor:
    """[N] int64 places along the curve of `cells` [N, 3], each in 0..65535; x is the most significant."""
    if curve not in CURVES:
        raise InputError(f"Unknown curve {curve!r}; choose one of {', '.join(CURVES)}.")
    if use_kernels(cells):
        return torch.ops.dm3d.curve_index(cells.contiguous(), curve == "hilbert", BITS)
    return z_index_reference(hilbert_transpose_reference(cells) if curve == "hilbert" else cells)


def z_index_reference(cells: Tensor) -> Tensor:
    """Interleave the bits of the three axes."""
    spaced = cells.long()
    for shift, mask in (16, 0x0000FF0000FF), (8, 0x00F00F00F00F), (4, 0x0C30C30C30C3), (2, 0x249249249249):
        spaced = (spaced | spaced << shift) & mask
    x, y, z = spaced.unbind(1)
    return x << 2 | y << 1 | z


def hilbert_level(axes: list[Tensor], bit: int | Tensor) -> list[Tensor]:
    """Reflect and exchange the three axes' bits below `bit`, a power of two."""
    axes, below = list(axes), bit - 1
    for axis in range(3):
        invert = (axes[axis] & bit).sign() * below
        exchange = (axes[0] ^ axes[axis]) & (below - invert)
        axes[axis] = axes[axis] ^ exchange
        axes[0] = axes[0] ^ exchange ^ invert
    return axes


@substitutable
def hilbert_levels(axes: list[Tensor]) -> list[Tensor]:
    return reduce(hilbert_level, LEVEL_BITS, axes)


def hilbert_transpose_reference(cells: Tensor) -> Tensor:
    """Skilling's transform (2004): cells whose interleaved bits are the Hilbert index."""
    axes = hilbert_levels(list(cells.unbind(1)))
    x, y, z = axes[0], axes[0] ^ axes[1], axes[0] ^ axes[1] ^ axes[2]
    parity = z >> 1  # of the bits above each bit
    for shift in 1, 2, 4, 8:
        parity = parity ^ parity >> shift
    return torch.stack([x, y, z], 1) ^ parity[:, None]
