"""Farthest points and neighbour search on a CPU. No sum is reordered, so distances tie as on the other back ends."""

from itertools import accumulate, pairwise
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray
from torch import Tensor

from ..packing import Packing
from .threads import run_tasks

QUERIES_OF_A_TASK = 1024

_compiled: Any = numba.njit(nogil=True, cache=True)


@_compiled
def _squared_distances(axes: ndarray, start: int, x: f32, y: f32, z: f32, out: ndarray) -> None:
    xs, ys, zs = axes[0, start:], axes[1, start:], axes[2, start:]
    for i in range(len(out)):
        dx, dy, dz = xs[i] - x, ys[i] - y, zs[i] - z
        out[i] = dx * dx + dy * dy + dz * dz


@_compiled
def _farthest(tasks: ndarray, axes: ndarray, chosen: ndarray) -> None:
    for cloud, start, end in tasks:
        distance, row = np.empty(end - start, f32), start
        # Floats that are not negative order like their bits, whose maximum vectorises.
        bits, nearest = distance.view(np.int32), np.full(end - start, np.inf, f32).view(np.int32)
        for step in range(chosen.shape[1]):
            chosen[cloud, step] = row
            _squared_distances(axes, start, axes[0, row], axes[1, row], axes[2, row], distance)
            largest = np.int32(-(1 << 31))
            for i in range(len(nearest)):
                nearest[i] = min(nearest[i], bits[i])
                largest = max(largest, nearest[i])
            row = start
            while nearest[row - start] != largest:
                row += 1


@_compiled
def _search(tasks: ndarray, query: ndarray, axes: ndarray, limit: float, by_distance: bool, found: ndarray) -> None:
    count = found.shape[1]
    for first, last, start, end in tasks:
        distance, ranks = np.empty(end - start, f32), np.empty(count, f32)
        for q in range(first, last):
            _squared_distances(axes, start, query[q, 0], query[q, 1], query[q, 2], distance)
            rows, filled, bound = found[q], 0, f32(limit)
            rows[0] = start
            for i in range(len(distance)):
                if distance[i] < bound:
                    rank, place = distance[i] if by_distance else f32(0), min(filled, count - 1)
                    while place and ranks[place - 1] > rank:
                        ranks[place], rows[place] = ranks[place - 1], rows[place - 1]
                        place -= 1
                    ranks[place], rows[place], filled = rank, start + i, min(filled + 1, count)
                    if filled == count:
                        bound = ranks[count - 1]
            rows[filled:] = rows[0]


def _bounds(packing: Packing) -> list[tuple[int, int]]:
    return list(pairwise([0, *accumulate(packing.sizes)]))


def farthest_points(coord: Tensor, packing: Packing, count: int) -> Tensor:
    tasks = np.array([(cloud, *bounds) for cloud, bounds in enumerate(_bounds(packing))])
    chosen = torch.empty(packing.count, count, dtype=torch.int64)
    run_tasks(_farthest, tasks, packing.rows * count, coord.T, chosen)
    return chosen


def search(
    query: Tensor, queries: Packing, coord: Tensor, packing: Packing, count: int, limit: float, by_distance: bool
) -> Tensor:
    tasks = [
        (origin, min(origin + QUERIES_OF_A_TASK, last), start, end)
        for (first, last), (start, end) in zip(_bounds(queries), _bounds(packing), strict=True)
        for origin in range(first, last, QUERIES_OF_A_TASK)
    ]
    found = torch.empty(queries.rows, count, dtype=torch.int64)
    run_tasks(_search, np.array(tasks), queries.rows * max(packing.sizes), query, coord.T, limit, by_distance, found)
    return found
