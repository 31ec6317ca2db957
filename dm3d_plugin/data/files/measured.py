"""Which of a scan's points are measurements of the scene, for training and prediction alike.

Everything goes a chunk at a time, so that a large scan needs only a few bytes more for each point.
"""

import dataclasses
from collections.abc import Collection, Iterator
from enum import IntEnum
from itertools import product

import numpy as np

from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.las import LAS_SUFFIXES
from dm3d_plugin.data.files.units import REPROJECT
from dm3d_plugin.errors import InputError

CHUNK_POINTS = 1 << 19
NOISE_CODES = (7, 18)  # LAS's low and high noise
SMALLEST_PILE = 4  # of points at 0 0 0
# A group of at most so many points is stray if a gap of so many of the model's cells parts it from all others.
STRAY_GROUPS = ((16, 4), (64, 64), (256, 4096))
MOST_STRAYS = 0.05  # Beyond this fraction of its points, a scan is simply sparse.
MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64).view(np.int64)


class Status(IntEnum):
    MEASURED = 0
    NO_POSITION = 1  # NaN, or the 0 0 0 that sensors write for no return
    FLAGGED = 2  # withheld, or classified as noise
    STRAY = 3


def measured_points(
    cloud: Cloud, grid_size: float | None, classes: Collection[int | str] = (), metres: bool = True
) -> Cloud:
    """The points of a scan that a model should see. The arguments are those of `point_status`."""
    kept = point_status(cloud, grid_size, classes, metres) == Status.MEASURED
    cloud = cloud.without_palette() if kept.all() else cloud.without_palette().take(kept)
    return cloud.in_metres() if metres else cloud


def point_status(
    cloud: Cloud, grid_size: float | None, classes: Collection[int | str] = (), metres: bool = True
) -> np.ndarray:
    """[N] uint8: each point's `Status`. At least one is `MEASURED`.

    Args:
        grid_size: the model's finest cells, in which gaps are measured. None finds no strays.
        classes: codes that are classes of the data. They are not noise, whatever LAS says of them.
        metres: whether `grid_size` is in metres, and not in the file's own unit.
    """
    status = np.zeros(len(cloud), np.uint8)
    if cloud.has_field("withheld"):
        status[cloud.field("withheld") == 1] = Status.FLAGGED
    if cloud.source and cloud.source.suffix.lower() in LAS_SUFFIXES and cloud.has_field("classification"):
        for code in set(NOISE_CODES) - set(classes):
            status[cloud.field("classification") == code] = Status.FLAGGED
    near_zero = np.concatenate([abs(cloud.coord[rows, 0]) < 1e-6 for rows in chunks(len(cloud))])
    near_zero[near_zero] = (abs(cloud.coord[near_zero]) < 1e-6).all(axis=1)
    if near_zero.sum() >= SMALLEST_PILE:
        status[near_zero] = Status.NO_POSITION
    status[~cloud.finite] = Status.NO_POSITION
    try:
        if status.all():
            raise InputError("all of its points are withheld, noise or without a position")
        if metres:
            _check_unit(cloud, status)
    except InputError as error:
        raise InputError(f"{cloud.source or 'The scene'}: {error}.") from error
    if grid_size is not None:
        _mark_strays(cloud if metres else dataclasses.replace(cloud, unit=None), status, grid_size)
    return status


def chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + CHUNK_POINTS) for start in range(0, count, CHUNK_POINTS))


def cell_keys(cells: np.ndarray) -> np.ndarray:
    """[n] int64 hashes of integer cells [n, 3], so that a scene may have any extent. They are linear in the cells."""
    return cells[:, 0] * MIXERS[0] + cells[:, 1] * MIXERS[1] + cells[:, 2] * MIXERS[2]


def _check_unit(cloud: Cloud, status: np.ndarray) -> None:
    step = len(cloud) // 10_000 + 1
    sample = cloud.coord[::step][status[::step] == Status.MEASURED]
    if cloud.unit is not None:
        cloud.unit.to_metres(sample)
    elif len(sample) > 100:
        low, high = np.percentile(sample, [2, 98], axis=0)
        width, depth, height = high - low
        in_range = (abs(high[:2]) <= (360, 90)).all() and abs(high[:2]).max() > 100 * max(width, depth)
        if in_range and min(width, depth) > 0 and height > 100 * max(width, depth):
            raise InputError(f"its x and y seem to be degrees, and it states no coordinate system. {REPROJECT}")


def _mark_strays(cloud: Cloud, status: np.ndarray, grid_size: float) -> None:
    finest = STRAY_GROUPS[0][0]

    def cells_of(rows: slice) -> np.ndarray:
        coord = cloud.coord[rows][status[rows] == Status.MEASURED] if status[rows].any() else cloud.coord[rows]
        coord = coord if cloud.unit is None else cloud.unit.to_metres(coord)
        return np.floor(coord / (finest * grid_size)).clip(-(2.0**62), 2.0**62).astype(np.int64)

    parts = [_merged(cells_of(rows))[:2] for rows in chunks(len(cloud))]
    cells, counts, _ = _merged(*map(np.concatenate, zip(*parts, strict=True)))
    stray = np.zeros(len(cells), bool)
    for gap, most in STRAY_GROUPS:
        coarse, totals, inverse = _merged(cells // (gap // finest), counts)
        sizes = _group_sizes(cell_keys(coarse), totals, most)[inverse]
        found = stray | (sizes <= min(most, MOST_STRAYS * counts.sum()))
        if counts[found].sum() <= MOST_STRAYS * counts.sum():
            stray = found
    if stray.any():
        keys = cell_keys(cells[stray])  # sorted
        for rows in chunks(len(cloud)):
            own = cell_keys(cells_of(rows))
            is_stray = keys[np.searchsorted(keys, own).clip(max=len(keys) - 1)] == own
            status[rows][np.flatnonzero(status[rows] == Status.MEASURED)[is_stray]] = Status.STRAY


def _merged(cells: np.ndarray, counts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct cells in the order of their keys, their summed counts, and the row of each cell among them."""
    keys, inverse = np.unique(cell_keys(cells), return_inverse=True)
    example = np.empty(len(keys), np.int64)
    example[inverse] = np.arange(len(cells))
    return cells[example], np.bincount(inverse, counts, len(keys)), inverse


def _group_sizes(keys: np.ndarray, counts: np.ndarray, most: int) -> np.ndarray:
    """For each of the cells with sorted `keys`, the points in its group of touching cells; exact up to `most`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    small = np.flatnonzero(counts <= most)  # One link to a fuller cell shows that a group is too large.
    links = []
    for step in cell_keys(np.array(list(product((-1, 0, 1), repeat=3)))):
        wanted = keys[small] + step
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        links.append(np.stack([small, found])[:, keys[found] == wanted].astype(np.int32))
    first, second = np.concatenate(links, axis=1)
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(len(keys), len(keys)))
    group = connected_components(graph, directed=False)[1]
    return np.bincount(group, counts)[group]
