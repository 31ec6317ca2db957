"""What the neighbour layers read of a grid: each cell's nearest cells, their shape, and heights above the ground."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import use_cpu_loops
from .grid import CLOUD_SHIFT, FINE_BITS, Grid, adjacent_keys, find_keys
from .substitution import substitutable

REACH = 4 << FINE_BITS  # A neighbour lies less than four cells away.
CANDIDATES = 27 * 8
ROWS_AT_ONCE = 1 << 15
SHAPE_CHANNELS = 11


@substitutable
def nearest_cells(grid: Grid, count: int) -> Tensor:
    """[T, count] rows of the cells with the nearest places, nearest first and padded with the cell itself.

    The search covers the 6×6×6 cells around each: the 27 parents around its own, in a grid of twice the size.
    """
    places, parents = grid.places >> grid.level, grid.keys & -(8 << 3 * grid.level)
    if use_cpu_loops(grid.member_vectors):
        from .cpu.grid import nearest_cells

        parents, sizes = parents.unique_consecutive(return_counts=True)
        adjacent = find_keys(parents, adjacent_keys(parents, grid.level + 1))
        return nearest_cells(F.pad(sizes.cumsum(0), (1, 0)), adjacent, places, count, REACH)
    rows = torch.arange(len(places), device=places.device).split(ROWS_AT_ONCE)
    return torch.cat([nearest_cells_reference(some, parents, places.int(), grid.level, count) for some in rows])


def nearest_cells_reference(rows: Tensor, parents: Tensor, places: Tensor, level: int, count: int) -> Tensor:
    """For some `rows` [n] of a grid, given every cell's parent's key [T] and its place [T, 3] in 256ths of a cell."""
    wanted = adjacent_keys(parents[rows], level + 1)
    first, end = (torch.searchsorted(parents, wanted, right=right)[..., None] for right in (False, True))
    candidates = first + torch.arange(8, device=rows.device)  # [n, 27, 8]
    candidates, is_empty = candidates.clamp(max=len(places) - 1).flatten(1), (candidates >= end).flatten(1)
    squared = (places[candidates] - places[rows, None]).clamp_(-REACH, REACH).square_().sum(2)
    ranks = squared.masked_fill_(is_empty, REACH**2) << 8 | torch.arange(CANDIDATES, device=rows.device)
    ranks, columns = ranks.topk(count, largest=False)
    return torch.where(ranks >> 8 < REACH**2, candidates.gather(1, columns), rows[:, None])


@substitutable
def member_table(grid: Grid, width: int) -> Tensor:
    """[T, width] rows of each cell's members, padded with the last. They must be a finer grid's cells."""
    bounds = torch.searchsorted(grid.owner, torch.arange(len(grid.keys) + 1, device=grid.owner.device))
    return torch.minimum(bounds[:-1, None] + torch.arange(width, device=bounds.device), bounds[1:, None] - 1)


def neighbourhood_shapes(grid: Grid, neighbours: Tensor) -> Tensor:
    """[T, SHAPE_CHANNELS] the mean and the covariance of the vectors to the `neighbours` [T, k], in cells.

    The last two channels are about the deviations along the thinnest axis and the middle one: small on a plane, and
    on a line. No linear layer could make them from the covariance.
    """
    columns = neighbours.T.flatten()
    x, y, z = (axis.index_select(0, columns).view(neighbours.shape[1], -1) - axis for axis in grid.coord.T.contiguous())
    means = [axis.mean(0) for axis in (x, y, z)]
    x, y, z = x - means[0], y - means[1], z - means[2]
    xx, yy, zz, xy, xz, yz = ((a * b).mean(0) for a, b in ((x, x), (y, y), (z, z), (x, y), (x, z), (y, z)))
    minors = xx * yy + xx * zz + yy * zz - xy * xy - xz * xz - yz * yz
    determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
    thinnest, middle = determinant / (minors + 1e-2), minors / (xx + yy + zz + 1e-2)
    deviations = [(variance.clamp(min=0) + 1e-3).sqrt() for variance in (thinnest, middle)]
    return torch.stack([*means, xx, yy, zz, xy, xz, yz, 4 * deviations[0], 2 * deviations[1]], 1)


def local_heights(grids: Sequence[Grid], widths: Sequence[int]) -> Tensor:
    """[N, len(widths)] each point's height above the lowest point of the 3×3 upright columns around it.

    The heights and the columns' `widths`, which are ascending powers of two, are in finest cells.
    """
    z = grids[0].coord[:, 2].index_select(0, grids[0].owner) + grids[0].member_vectors[:, 2]
    lowest, owner, heights, finer = z, torch.arange(z.shape[0], device=z.device), [], 0
    for width in widths:
        while finer < len(grids) and 1 << grids[finer].level <= width:  # the coarsest grid whose cells fit in a column
            grid, finer = grids[finer], finer + 1
            lowest, owner = _minima(lowest, grid.owner, grid.keys.shape[0]), grid.owner.index_select(0, owner)
        heights.append(z - _lowest_around(grid, lowest, width >> grid.level).index_select(0, owner))
    return torch.stack(heights, 1)


def _minima(values: Tensor, owner: Tensor, count: int) -> Tensor:
    return values.new_full((count,), torch.inf).scatter_reduce(0, owner, values, "amin")


def _lowest_around(grid: Grid, lowest: Tensor, width: int) -> Tensor:
    """[T] the least of `lowest` [T] over the 3×3 columns, each `width` cells wide, around each cell."""
    x, y = (grid.cells[:, :2].long() // width + 1).unbind(1)
    keys = grid.keys & -(1 << CLOUD_SHIFT) | x << 24 | y
    steps = torch.arange(-1, 2, device=keys.device)
    columns = find_keys(keys, keys[:, None] + (steps[:, None] * (1 << 24) + steps).flatten(), is_sorted=False)
    minima = _minima(lowest, columns[:, 4].long(), keys.shape[0] + 1)
    return minima.index_select(0, columns.flatten()).view(-1, 9).amin(1)
