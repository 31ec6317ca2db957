"""Ever coarser grids over packed scenes: the occupied cells, their neighbours, and their orders along curves.

All of it is integer arithmetic, so a cloud gets the same cells, neighbours and ties alone, in any batch and on any
device. Building the grids reads from the device once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import torch
from torch import Tensor

from ..errors import InputError
from .backend import use_cpu_loops
from .ordering import BITS, CURVES, curve_index, is_built_in
from .packing import Packing
from .substitution import substitutable

FINE_BITS = 8  # places are kept to 1/256 of a finest cell
CLOUD_SHIFT = 3 * BITS  # a key is the cloud's number above the cell's index on a curve
MOST_CLOUDS = 1 << (63 - CLOUD_SHIFT)
GRID_ORDERS = tuple(curve + axes + way for curve in CURVES for axes in ("", "-trans") for way in ("", "-reversed"))


@dataclass(frozen=True, eq=False)
class Grid:
    """The T occupied cells of one size, each cloud's in Z-order. Its M members are the next finer cells, or points."""

    level: int  # its cells are 2 ** level finest cells wide
    sizes: tuple[int, ...]  # the cells of each cloud
    cells: Tensor  # [T, 3]
    keys: Tensor  # [T] ascending: the cloud, and the Z index of the cell's lowest corner
    places: Tensor  # [T, 3] the mean of the cell's members, in fixed point
    owner: Tensor  # [M] each member's cell
    member_vectors: Tensor  # [M, 3] from that cell's place to the member's, in cells

    @cached_property
    def packing(self) -> Packing:
        return Packing.from_sizes(self.sizes, self.keys.device)

    @cached_property
    def coord(self) -> Tensor:
        """[T, 3] the places, in cells."""
        return self.places * 0.5 ** (FINE_BITS + self.level)

    @cached_property
    def adjacent(self) -> Tensor:
        """[T, 27] int32 rows of the 3×3×3 cells around each, or T where one is empty. Slot 26 - k is opposite k."""
        return find_keys(self.keys, adjacent_keys(self.keys, self.level))

    @cached_property
    def _cloud_bits(self) -> Tensor:
        return self.keys & -(1 << CLOUD_SHIFT)

    @substitutable
    def nearest(self, count: int) -> Tensor:
        """[T, count] rows of the adjacent cells with the nearest places, nearest first and padded with the cell."""
        is_empty, own = self.adjacent == self.keys.shape[0], self.adjacent[:, 13:14]
        rows = torch.where(is_empty, own, self.adjacent).long()
        squared = self.places[rows].sub_(self.places[:, None]).square_().sum(2)
        ranks = squared.masked_fill_(is_empty, torch.iinfo(torch.int64).max).argsort(dim=1, stable=True)
        return rows.gather(1, ranks[:, :count])

    def order(self, name: str) -> Tensor:
        """[T] rows that put each cloud in one of GRID_ORDERS, or in a registered order."""
        index = curve_index(self.cells, name)
        if is_built_in(name):
            return (self._cloud_bits + index).argsort()
        rows = index.argsort(stable=True)
        return rows[self._cloud_bits[rows].argsort(stable=True)]


def cell_max(x: Tensor, owner: Tensor, count: int) -> Tensor:
    """[count, C] the maximum of `x` [M, C] over the members of each cell, given their `owner` [M]."""
    return x.new_full((count, x.shape[1]), -torch.inf).scatter_reduce(0, owner[:, None].expand_as(x), x, "amax")


def cell_mean(x: Tensor, owner: Tensor, count: int) -> Tensor:
    """[count, C] the same for the mean."""
    counted = torch.nn.functional.pad(x, (0, 1), value=1)
    sums = counted.new_zeros(count, counted.shape[1]).scatter_add(0, owner[:, None].expand_as(counted), counted)
    return sums[:, :-1] / sums[:, -1:]


def adjacent_keys(keys: Tensor, level: int) -> Tensor:
    """[T, 27] the keys of the 3×3×3 cells around those of `keys` [T], which are of this `level`."""
    masks, carries = _steps(level, keys.device)
    x, y, z = ((keys[:, None, None] & masks) + carries).bitwise_and_(masks).unbind(1)  # each [T, 3]
    x = x | (keys & -(1 << CLOUD_SHIFT))[:, None]
    return (x[:, :, None, None] | (y[:, :, None] | z[:, None])[:, None]).flatten(1)


@substitutable
def find_keys(keys: Tensor, wanted: Tensor, is_sorted: bool = True) -> Tensor:
    """[n, k] int32: for each of `wanted` [n, k], the first row of `keys` [T] that holds it, or T if none does."""
    if use_cpu_loops(keys.new_empty(0, dtype=torch.float32)):
        from .cpu.grid import find_keys

        return find_keys(keys, wanted)
    keys, rows = (keys, None) if is_sorted else keys.sort(stable=True)
    found = torch.searchsorted(keys, wanted, out_int32=True).clamp_(max=len(keys) - 1)
    is_missing = keys.index_select(0, found.flatten()).view_as(found) != wanted
    return (found if rows is None else rows.int()[found]).masked_fill_(is_missing, len(keys))


@cache
def _steps(level: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each axis's bits in a Z index [3, 1], and what to add to them to move by -1, 0 and 1 cells [3, 3]."""
    masks = [sum(1 << (3 * bit + 2 - axis) for bit in range(level, BITS)) for axis in range(3)]
    # A borrow passes through the gaps between an axis's bits. Adding the mask's negative fills them, so a carry does.
    carries = [[-1, 0, -mask] for mask in masks]
    return torch.tensor(masks, device=device)[:, None], torch.tensor(carries, device=device)


@substitutable
def build_grids(
    coord: Tensor,  # [N, 3], finite
    packing: Packing,
    grid_size: float,
    levels: Sequence[int],  # ascending
    grid_coord: Tensor | None = None,  # [N, 3] each point's finest cell, if that is known
) -> list[Grid]:
    """A grid for each of `levels`. Each cloud's grids start at its own lowest occupied cell."""
    if packing.count > MOST_CLOUDS:
        raise InputError(f"A batch holds at most {MOST_CLOUDS:,} scenes, not {packing.count:,}.")
    cells, places = _quantise(coord, packing, grid_size, grid_coord)
    row = torch.arange(len(coord), device=coord.device)
    cloud = torch.searchsorted(packing.offset, row, right=True)
    keys, rows = curve_index(cells.int(), "z").add_(cloud, alpha=1 << CLOUD_SHIFT).sort()
    # Cells of every size are runs of the sorted points. `runs` [levels, N] numbers them all, from level to level.
    changed = keys ^ torch.cat([~keys[:1], keys[:-1]])
    runs = torch.stack([changed >> 3 * level for level in levels]).bool().flatten().cumsum(0).view(len(levels), -1)
    widest, *ends = torch.cat([cells.max()[None], runs[:, packing.offset - 1].flatten()]).tolist()
    if widest >= (most := 2**BITS - 2 ** levels[-1]):  # The last cell stays empty, so that no search wraps round.
        raise InputError(
            f"A scene spans {widest * grid_size:,.0f} units, but {most:,} cells of grid_size={grid_size} reach only "
            f"{most * grid_size:,.0f}. Check its unit and its stray points, cut it into tiles, or use larger cells."
        )
    sizes = [end - start for start, end in pairwise([0, *ends])]
    grids: list[Grid] = []
    members = torch.empty_like(rows).scatter_(0, rows, row)  # a sorted point in each
    for number, (level, run) in enumerate(zip(levels, runs - runs[:, :1], strict=True)):
        counts = tuple(sizes[number * packing.count : (number + 1) * packing.count])
        owner, members = run[members], torch.searchsorted(run, row[: sum(counts)])
        means = _means(places, owner, len(members))
        vectors = (places - means[owner]) * 0.5 ** (FINE_BITS + level)
        corners = keys[members] & -(1 << 3 * level)
        grids.append(Grid(level, counts, (cells[rows[members]] >> level).int(), corners, means, owner, vectors))
        places = means
    return grids


def _quantise(coord: Tensor, packing: Packing, grid_size: float, grid_coord: Tensor | None) -> Sequence[Tensor]:
    """The points' cells and fixed-point places, each [N, 3], from each cloud's lowest."""
    # A tensor as divisor: CUDA would multiply by a scalar's reciprocal, and put some points in other cells.
    unit = coord.new_full((1,), grid_size / 2**FINE_BITS, dtype=torch.float64)
    places = (coord.detach() / unit).floor_().clamp_(-(2.0**61), 2.0**61).long()
    both = torch.cat([places >> FINE_BITS if grid_coord is None else grid_coord.long(), places], 1)
    return packing.map(lambda cloud: cloud - cloud.amin(1, keepdim=True), both).chunk(2, 1)


def _means(places: Tensor, owner: Tensor, count: int) -> Tensor:
    sums = places.new_zeros(count, 4).index_add_(0, owner, torch.nn.functional.pad(places, (0, 1), value=1))
    return sums[:, :3] // sums[:, 3:]
