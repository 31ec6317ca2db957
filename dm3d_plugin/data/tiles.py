"""Cuts a scene into upright boxes that each fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

TILE_POINTS = 200_000  # occupied cells of the grid, which is what a model's memory grows with
WIDEST_CELLS = 50_000  # The scene backbone's curves reach 65,536 cells, and float32 resolves a 200th of one there.
MARGIN_CELLS, MARGIN_SHARE = 64, 0.1  # A tile reaches past a cut by this far, or else by this share of the points.
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


@dataclass(frozen=True)
class Cut:
    axis: int
    place: float
    margin: float
    side: int = 1  # 1 for the part above `place`, and -1 for the part below

    def holds(self, coord: np.ndarray) -> np.ndarray:
        along = coord[:, self.axis]
        return along >= self.place - self.margin if self.side > 0 else along < self.place + self.margin

    def halves(self) -> tuple["Cut", "Cut"]:
        return Cut(self.axis, self.place, self.margin, -1), Cut(self.axis, self.place, self.margin, 1)


@dataclass(frozen=True)
class Tile:
    rows: np.ndarray  # of the scene's points, ascending
    cells: int
    cuts: tuple[Cut, ...] = ()

    def trust(self, coord: np.ndarray) -> np.ndarray:
        """[n] for the tile's own points: 0 at an edge where it was cut, rising to 1 across the overlap."""
        trust = np.ones(len(coord), np.float32)
        for cut in self.cuts:
            if cut.margin:
                trust *= np.clip(0.5 + cut.side * (coord[:, cut.axis] - cut.place) / (2 * cut.margin), 0, 1)
        return trust


def cell_leaders(coord: np.ndarray, grid_size: float) -> np.ndarray:
    """[N] bool, true for one point of each occupied cell. Cells are hashed, so that a scene may have any extent."""
    keys = np.zeros(len(coord), np.uint64)
    for along, mixer in zip(coord.T, _MIXERS, strict=True):
        keys += np.clip((along - along.min()) / grid_size, 0, 2.0**62).astype(np.uint64) * mixer
    leaders = np.zeros(len(coord), bool)
    leaders[np.unique(keys, return_index=True)[1]] = True
    return leaders


def cut_into_tiles(
    coord: np.ndarray, grid_size: float, most: int = TILE_POINTS, overlap: bool = True
) -> Iterator[Tile]:
    """Halve `coord` [N, 3], finite and with z up, until no part occupies more than `most` cells."""
    leaders = cell_leaders(coord, grid_size)
    pending: list[tuple[np.ndarray, tuple[Cut, ...]]] = [(np.arange(len(coord)), ())]
    while pending:
        rows, cuts = pending.pop()
        points, cells = coord[rows], leaders[rows]
        extent = np.array([np.ptp(along) for along in points.T])
        if cells.sum() <= most and extent.max() <= WIDEST_CELLS * grid_size:
            yield Tile(rows, int(cells.sum()), cuts)
            continue
        margin = MARGIN_CELLS * grid_size * overlap
        cut = _even_cut(points[cells], margin) if extent.max() <= WIDEST_CELLS * grid_size else None
        if cut is None:
            axis = int(extent.argmax())
            cut = Cut(axis, points[:, axis].min() + extent[axis] / 2, min(margin, MARGIN_SHARE * extent[axis]))
        pending += [(rows[half.holds(points)], (*cuts, half)) for half in cut.halves()]


def _even_cut(cells: np.ndarray, margin: float) -> Cut | None:
    """At the median of the longer horizontal axis, unless most cells lie on that plane. Floors stay with ceilings."""
    shares = [0.1, 0.5 - MARGIN_SHARE, 0.5, 0.5 + MARGIN_SHARE, 0.9]
    low, before, middle, after, high = np.quantile(cells[:, :2], shares, axis=0)
    axis = int((high - low).argmax())
    cut = Cut(axis, middle[axis], min(margin, (after - before)[axis] / 2))
    return cut if max(half.holds(cells).mean() for half in cut.halves()) < 0.8 else None
