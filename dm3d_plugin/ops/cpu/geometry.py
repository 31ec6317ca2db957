"""Farthest points and neighbour search on a CPU. No sum is reordered, so distances tie as on the other back ends."""

import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray
from torch import Tensor

from ..packing import Packing
from .compiling import compiled, inlined
from .threads import cloud_tasks, run_tasks

QUERIES_OF_A_TASK = 1024
GROUPS = 32


@compiled
def _squared_distances(axes: ndarray, start: int, x: f32, y: f32, z: f32, out: ndarray) -> None:
    xs, ys, zs = axes[0, start:], axes[1, start:], axes[2, start:]
    for i in range(len(out)):
        dx, dy, dz = xs[i] - x, ys[i] - y, zs[i] - z
        out[i] = dx * dx + dy * dy + dz * dz


@compiled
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


@compiled
def _first_within(tasks: ndarray, query: ndarray, axes: ndarray, limit: float, found: ndarray) -> None:
    for first, last, start, end in tasks:
        distance = np.empty(end - start, f32)
        for q in range(first, last):
            _squared_distances(axes, start, query[q, 0], query[q, 1], query[q, 2], distance)
            found[q, 0], filled = start, 0
            for i in range(len(distance)):
                if distance[i] < f32(limit) and filled < found.shape[1]:
                    found[q, filled] = start + i
                    filled += 1
            found[q, filled:] = found[q, 0]


@compiled
def _nearest(tasks: ndarray, query: ndarray, axes: ndarray, limit: float, found: ndarray) -> None:
    """The points are dealt into GROUPS. The k-th smallest of the groups' minima bounds the k-th distance.

    So only a few points are sorted, which is the part that a processor cannot predict.
    """
    count, highest = found.shape[1], np.uint32(f32(limit).view(np.uint32) - 1)
    minima, groups = np.empty(GROUPS, np.uint32), np.empty(GROUPS + 1, np.uint32)
    for first, last, start, end in tasks:
        rounds = -(-(end - start) // GROUPS)
        padded = np.full(rounds * GROUPS, np.inf, f32)
        # Distances order like their bits, with NaN above infinity.
        distance, bits = padded[: end - start], padded.view(np.uint32).reshape(rounds, GROUPS)
        candidates, best = np.empty(len(padded) + 1, np.int64), np.empty(count + 1, np.int64)
        for q in range(first, last):
            _squared_distances(axes, start, query[q, 0], query[q, 1], query[q, 2], distance)
            bound, near, size = _bound(bits, minima, count, highest), 0, 0
            for group in range(GROUPS):
                groups[near] = group
                near += minima[group] <= bound
            for place in range(near):
                group = groups[place]
                for turn in range(rounds):
                    candidates[size] = np.int64(bits[turn, group]) << 32 | turn * GROUPS + group
                    size += bits[turn, group] <= bound
            _smallest(candidates[:size], best)
            for j in range(count):
                found[q, j] = start + (best[j if j < size else 0] & 0xFFFFFFFF if size else 0)


@inlined
def _bound(bits: ndarray, minima: ndarray, count: int, highest: np.uint32) -> np.uint32:
    for group in range(GROUPS):
        minima[group] = bits[0, group]
    for turn in range(1, len(bits)):
        for group in range(GROUPS):
            minima[group] = min(minima[group], bits[turn, group])
    bound = highest
    for group in range(GROUPS):
        rank = np.int32(0)
        for other in range(GROUPS):
            rank = np.int32(rank + (minima[other] <= minima[group]))
        bound = min(bound, minima[group] if rank >= count else highest)
    return bound


@inlined
def _smallest(keys: ndarray, best: ndarray) -> None:
    """Put the smallest of the distinct `keys` in order. The last slot of `best` takes those that are left over."""
    last = len(best) - 1
    if len(keys) > 2 * GROUPS:
        keys.sort()
        keys = keys[:last]
    for i in range(len(keys)):
        rank = 0
        for j in range(len(keys)):
            rank += keys[j] < keys[i]
        best[min(rank, last)] = keys[i]


def farthest_points(coord: Tensor, packing: Packing, count: int) -> Tensor:
    chosen = torch.empty(packing.count, count, dtype=torch.int64)
    run_tasks(_farthest, cloud_tasks(packing.sizes), packing.rows * count, coord.T, chosen)
    return chosen


def search(
    query: Tensor, queries: Packing, coord: Tensor, packing: Packing, count: int, limit: float, by_distance: bool
) -> Tensor:
    tasks = [
        (origin, min(origin + QUERIES_OF_A_TASK, last), start, end)
        for (_, first, last), (_, start, end) in zip(
            cloud_tasks(queries.sizes), cloud_tasks(packing.sizes), strict=True
        )
        for origin in range(first, last, QUERIES_OF_A_TASK)
    ]
    found = torch.empty(queries.rows, count, dtype=torch.int64)
    loop = _nearest if by_distance else _first_within
    run_tasks(loop, np.array(tasks), queries.rows * max(packing.sizes), query, coord.T, limit, found)
    return found
