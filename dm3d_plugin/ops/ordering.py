"""Space-filling curves, which turn a cloud into a sequence."""

import struct
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..building import OWN_PART
from ..errors import InputError
from .backend import use_kernels
from .packing import Packing
from .substitution import substitutable

BITS = 16  # fixed, since the depth turns the curve
LEVEL_BITS = tuple(1 << bit for bit in range(BITS - 1, 0, -1))
SAMPLING_ORDER = "sampling"  # no curve: the tokens stay as farthest-point sampling found them


def curve_order(coord: Tensor, packing: Packing, grid_size: float, curve: str = "hilbert") -> Tensor:
    """[N] rows that put each cloud of `coord` [N, 3] in the order of a curve through its own grid cells."""
    packing.check("coord", coord.shape[0])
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


def require_orders(order: str | Sequence[str], *others: str) -> list[str]:
    """A backbone's `order` as a list of names: CURVES, perhaps with `-trans` and `-reversed`; or `others`."""
    orders: list[Any] = list(order) if isinstance(order, list | tuple) else [order]
    for name in orders or [order]:
        if name not in others and not (isinstance(name, str) and _curve_of(name) in CURVES):
            raise InputError(
                f"Unknown order {name!r}; choose one or more of {', '.join([*CURVES, *others])}. "
                f"A curve's name may end in -trans, -reversed or both: hilbert-trans-reversed. {OWN_PART}"
            )
    return orders


def _curve_of(order: str) -> str:
    return order.removesuffix("-reversed").removesuffix("-trans")


def curve_index(cells: Tensor, order: str) -> Tensor:
    """[N] int64 sort keys of `cells` [N, 3], each in 0..65535. `-trans` exchanges x and y, as in Pointcept."""
    curve = _curve_of(*require_orders(order))
    cells = cells if is_built_in(order) else cells.long()  # so that products of cells do not overflow
    keys = CURVES[curve](cells.flip(1).roll(-1, 1) if "-trans" in order else cells)
    if not isinstance(keys, Tensor) or keys.dtype != torch.int64 or keys.shape != cells.shape[:1]:
        given = f"{keys.dtype} {tuple(keys.shape)}" if isinstance(keys, Tensor) else f"a {type(keys).__name__}"
        raise InputError(f"The order {curve!r} must give one int64 key for each of {len(cells)} cells, not {given}.")
    return -1 - keys if order.endswith("-reversed") else keys


def is_built_in(order: str) -> bool:
    """Such an order's keys are below 2 ** (3 * BITS) in size."""
    return _curve_of(order) in ("hilbert", "z")


def _built_in_index(cells: Tensor, is_hilbert: bool) -> Tensor:
    """x is the most significant."""
    if use_kernels(cells):
        return torch.ops.dm3d.curve_index(cells.contiguous(), is_hilbert, BITS)
    return z_index_reference(hilbert_transpose_reference(cells) if is_hilbert else cells)


CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "hilbert": lambda cells: _built_in_index(cells, True),
    "z": lambda cells: _built_in_index(cells, False),
}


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
