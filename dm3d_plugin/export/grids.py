"""The forms of the grid operators that export traces: for one scene, whose numbers of cells depend on the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..ops import Grid, Packing, grid, grid_geometry
from ..ops.grid import FINE_BITS, adjacent_keys
from ..ops.grid_geometry import CANDIDATES, REACH
from ..ops.ordering import curve_index
from .operators import loop

SEARCH_BITS = 24
MOST_POINTS = 2**SEARCH_BITS - 1
ROWS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class OneGrid(Grid):
    @cached_property
    def packing(self) -> Packing:
        return Packing.uniform(1, self.keys.shape[0], "cpu")


def distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The first row [T] that holds each of the distinct `keys` [N], in ascending order, and each key's place [N]."""
    keys, rows = keys.sort(stable=True)
    starts, run = _runs(keys)
    return rows[starts], torch.empty_like(rows).scatter(0, rows, run)


def _runs(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Of sorted `keys` [N]: where each run of equal ones starts [T], and each key's run [N]."""
    row = torch.arange(keys.shape[0])
    is_first = (keys != keys[(row - 1).clamp(min=0)]) | (row == 0)
    starts = is_first.nonzero()[:, 0]
    torch._check(starts.shape[0] > 0)
    return starts, is_first.long().cumsum(0) - 1


def build_grids(
    coord: Tensor, packing: Packing, grid_size: float, levels: Sequence[int], grid_coord: Tensor | None = None
) -> list[Grid]:
    places = (coord.double() / torch.tensor([grid_size / 2**FINE_BITS], dtype=torch.float64)).floor().long()
    cells = places // 2**FINE_BITS if grid_coord is None else grid_coord
    cells, places = cells - cells.amin(0), places - places.amin(0)
    keys, grids = curve_index(cells.int(), "z"), []
    for level in levels:
        keys = keys & -(1 << 3 * level)
        members, owner = distinct(keys)
        counted = F.pad(places, (0, 1), value=1)
        sums = places.new_zeros(members.shape[0], 4).scatter_add(0, owner[:, None].expand_as(counted), counted)
        means, cells, keys = sums[:, :3] // sums[:, 3:], cells[members], keys[members]
        vectors = (places - means[owner]) * 0.5 ** (FINE_BITS + level)
        grids.append(OneGrid(level, (members.shape[0],), (cells >> level).int(), keys, means, owner, vectors))
        places = means
    return list(grids)


def find_keys(keys: Tensor, wanted: Tensor, is_sorted: bool = True) -> Tensor:
    """A binary search, since ONNX has none."""

    def halve(below: Tensor, step: Tensor, keys: Tensor, wanted: Tensor, last: Tensor) -> list[Tensor]:
        tried = torch.minimum(below + step, last)
        return [torch.where(keys.gather(0, tried) < wanted, tried, below)]

    keys, rows = (keys, torch.arange(keys.shape[0])) if is_sorted else keys.sort(stable=True)
    count, flat = torch.full((1,), keys.shape[0]), wanted.flatten()
    steps = torch.tensor([1 << bit for bit in reversed(range(SEARCH_BITS))])
    steps = steps[steps <= count]
    torch._check(steps.shape[0] > 0)
    [below] = loop(halve, [torch.zeros_like(flat)], [steps], F.pad(keys, (1, 0)), flat, count)
    found = torch.minimum(below, count - 1)
    return torch.where(keys[found] == flat, rows[found], count).view_as(wanted).int()


def member_table(grid: Grid, width: int) -> Tensor:
    count = grid.keys.shape[0]
    sizes = grid.owner.new_zeros(count).scatter_add(0, grid.owner, torch.ones_like(grid.owner))
    ends = sizes.cumsum(0)[:, None]
    return torch.minimum(ends - sizes[:, None] + torch.arange(width), ends - 1)


def nearest_cells(grid: Grid, count: int) -> Tensor:
    """It takes `ROWS_AT_ONCE` rows at a time, which bounds the memory."""

    def search(state: Tensor, rows: Tensor, parent: Tensor, firsts: Tensor, ends: Tensor, axes: Tensor) -> list[Tensor]:
        candidates = firsts[parent[rows]][..., None] + torch.arange(8)  # [n, 27, 8]
        is_there = (candidates < ends[parent[rows]][..., None]).flatten(1)
        candidates = torch.where(is_there, candidates.flatten(1), rows[:, None])
        x, y, z = ((axis[candidates] - axis[rows][:, None]).clamp(-REACH, REACH) for axis in axes.unbind())
        ranks = torch.where(is_there, x * x + y * y + z * z, REACH**2).long() * 256 + torch.arange(CANDIDATES)
        ranks, columns = ranks.topk(count, largest=False)
        return [state.clone(), torch.where(ranks < 256 * REACH**2, candidates.gather(1, columns), rows[:, None])]

    size, parents = grid.keys.shape[0], grid.keys & -(8 << 3 * grid.level)
    starts, parent = _runs(parents)
    adjacent = find_keys(parents[starts], adjacent_keys(parents[starts], grid.level + 1)).long()
    bounds = torch.cat([starts, torch.full((2,), size)])
    row = torch.arange(size)
    rows = row[row % ROWS_AT_ONCE == 0][:, None] + torch.arange(ROWS_AT_ONCE)
    torch._check(rows.shape[0] > 0)
    axes = (grid.places >> grid.level).int().T.contiguous()
    constants = parent, bounds[adjacent], bounds[adjacent + 1], axes
    _, found = loop(search, [torch.zeros(1)], [torch.minimum(rows, bounds[-1:] - 1)], *constants)
    return found.flatten(0, 1)[row]


def grid_conv(x: Tensor, weight: Tensor, adjacent: Tensor) -> Tensor:
    def add(total: Tensor, rows: Tensor, weight: Tensor, x: Tensor) -> list[Tensor]:
        return [total + x.index_select(0, rows) @ weight]

    total = x.new_zeros(x.shape[0], weight.shape[2])
    return loop(add, [total], [adjacent.T.long().contiguous(), weight], F.pad(x, (0, 0, 0, 1)))[0]


GRID_SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    ops.build_grids: build_grids,
    ops.grid_conv: grid_conv,
    grid.find_keys: find_keys,
    grid_geometry.member_table: member_table,
    grid_geometry.nearest_cells: nearest_cells,
}
