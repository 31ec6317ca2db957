"""Cuts a scene into upright boxes that each fit in memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .files.measured import cell_keys, chunks

TILE_POINTS = 200_000  # occupied cells of the grid, which is what a model's memory grows with
WIDEST_CELLS = 50_000  # The scene backbone's curves reach 65,536 cells, and float32 resolves a 200th of one there.
MARGIN_CELLS, MARGIN_FRACTION = 64, 0.1  # A tile reaches past a cut by this far, or else by this part of the points.
COUNTED_POINTS, SAMPLED_POINTS = 1 << 21, 1 << 19  # A scene past the first is cut by a sample of its cells.


@dataclass(frozen=True)
class Cut:
    axis: int
    place: float
    margin: float
    side: int = 1  # 1 for the part above `place`, and -1 for the part below

    def holds(self, along: np.ndarray) -> np.ndarray:
        """[n] bool, from the points' coordinates on `axis`."""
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


def cell_leaders(coord: np.ndarray, grid_size: float, one_in: int = 1) -> np.ndarray:
    """[N] bool, true for one point of each occupied cell, or of a random `one_in` so many cells."""
    lowest, keys, rows = np.array([along.min() for along in coord.T]), [], []
    for chunk in chunks(len(coord)):
        own = cell_keys(np.clip((coord[chunk] - lowest) / grid_size, 0, 2.0**62).astype(np.int64))
        chosen = np.flatnonzero(own.view(np.uint64) <= np.uint64((2**64 - 1) // one_in))
        keys.append(own[chosen])
        rows.append(chunk.start + chosen)
    leaders = np.zeros(len(coord), bool)
    leaders[np.concatenate(rows)[np.unique(np.concatenate(keys), return_index=True)[1]]] = True
    return leaders


def cut_into_tiles(
    coord: np.ndarray, grid_size: float, most: int = TILE_POINTS, overlap: bool = True, margin: float | None = None
) -> Iterator[Tile]:
    """Halve a scene until no part occupies more than `most` cells.

    Args:
        coord: [N, 3], finite and with z up.
        grid_size: the width of a cell.
        overlap: whether tiles reach past the cuts.
        margin: how far they do, at most; by default `MARGIN_CELLS` cells.
    """
    one_in = 1 if len(coord) <= COUNTED_POINTS else min(len(coord) // SAMPLED_POINTS, most // 1000 + 1)
    leaders = cell_leaders(coord, grid_size, one_in)
    margin = (MARGIN_CELLS * grid_size if margin is None else margin) * overlap
    pending: list[tuple[np.ndarray, tuple[Cut, ...], bool]] = [(np.arange(len(coord), dtype=np.int32), (), False)]
    while pending:
        rows, cuts, is_narrow = pending.pop()
        cells = rows[leaders[rows]]
        is_narrow = is_narrow or _extent(coord, rows).max() <= WIDEST_CELLS * grid_size
        if len(cells) * one_in <= most and is_narrow:
            yield Tile(rows, len(cells) * one_in, cuts)
            continue
        cut = _even_cut(coord[cells], margin) if is_narrow else None
        if cut is None:
            axis = int((extent := _extent(coord, rows)).argmax())
            cut = Cut(axis, coord[rows, axis].min() + extent[axis] / 2, min(margin, MARGIN_FRACTION * extent[axis]))
        along = coord[:, cut.axis][rows]
        pending += [(rows[half.holds(along)], (*cuts, half), is_narrow) for half in cut.halves()]


def _extent(coord: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.array([np.ptp(along[rows]) for along in coord.T])


def _even_cut(cells: np.ndarray, margin: float) -> Cut | None:
    """At the median of the longer horizontal axis, unless most cells lie on that plane. Floors stay with ceilings."""
    fractions = [0.1, 0.5 - MARGIN_FRACTION, 0.5, 0.5 + MARGIN_FRACTION, 0.9]
    low, before, middle, after, high = np.quantile(cells[:, :2], fractions, axis=0)
    axis = int((high - low).argmax())
    cut = Cut(axis, middle[axis], min(margin, (after - before)[axis] / 2))
    return cut if max(half.holds(cells[:, axis]).mean() for half in cut.halves()) < 0.8 else None
