"""The settings of the scene recipe that follow from a user's scans."""

from collections.abc import Sequence

import numpy as np

from .tiles import cell_leaders

POINTS_PER_CELL = 3.0
MOST_POINTS = 200_000
FINEST_GRID, CELLS_ACROSS = 0.05, 100  # in metres; and of a scene that is too small for such cells
CROPS_PER_EPOCH, MOST_PASSES = 160, 4


def suitable_grid_size(coord: np.ndarray) -> float:
    """The cell size at which the occupied cells of `coord` [N, 3] hold about three points each.

    A very dense scan gets cells of 5 cm, or a 100th of its length if that is less: with finer ones, a crop would show
    too little of the scene.
    """
    low, high = np.quantile(coord[:: max(1, len(coord) // MOST_POINTS)], [0.01, 0.99], axis=0)
    length = float((high - low).max())
    if not length:
        return FINEST_GRID
    coord, size = _middle(coord), length / CELLS_ACROSS
    least = min(FINEST_GRID, size)
    for _ in range(6):  # On a surface, a cell's points grow with the square of its size.
        size = max(least, size * (POINTS_PER_CELL / _points_per_cell(coord, size)) ** 0.5)
    return min(size, length / 8)


def _middle(coord: np.ndarray) -> np.ndarray:
    """An upright column of at most `MOST_POINTS` points, which has the scan's own density."""
    coord = coord - np.median(coord[:: max(1, len(coord) // MOST_POINTS)], axis=0)
    if len(coord) <= MOST_POINTS:
        return coord
    return coord[np.argpartition(np.abs(coord[:, :2]).max(1), MOST_POINTS)[:MOST_POINTS]]


def _points_per_cell(coord: np.ndarray, size: float) -> float:
    return len(coord) / int(cell_leaders(coord, size).sum())


def loop_for(tile_points: Sequence[int], crop_points: int) -> int:
    """How often an epoch draws a crop from each tile, given the tiles' points after grid sampling.

    An epoch sees as many points as there are. Small data sets are seen up to four times, to fill `CROPS_PER_EPOCH`.
    """
    one_pass = sum(tile_points) / crop_points
    crops = max(one_pass, min(MOST_PASSES * one_pass, CROPS_PER_EPOCH))
    return max(1, round(crops / len(tile_points)))
