"""Searches among a grid's cells on a CPU, through a hash table of their keys."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .compiling import compiled
from .threads import run_tasks

ROWS_OF_A_TASK = 4096
MIXER = -0x61C8864680B583EB  # 2 ** 64 over the golden ratio


@compiled
def _slot(table: ndarray, keys: ndarray, key: int) -> int:
    """Where `table` holds the first row with this key, or else an empty slot. Its length is a power of two."""
    slot = ((key ^ key >> 29) * MIXER >> 32) & (len(table) - 1)
    while table[slot] != len(keys) and keys[table[slot]] != key:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@compiled
def _fill(table: ndarray, keys: ndarray) -> None:
    for row in range(len(keys) - 1, -1, -1):
        table[_slot(table, keys, keys[row])] = row


@compiled
def _find(tasks: ndarray, table: ndarray, keys: ndarray, wanted: ndarray, found: ndarray) -> None:
    for first, last in tasks:
        for row in range(first, last):
            for column in range(wanted.shape[1]):
                found[row, column] = table[_slot(table, keys, wanted[row, column])]


@compiled
def _nearest(tasks: ndarray, starts: ndarray, adjacent: ndarray, places: ndarray, reach: int, found: ndarray) -> None:
    rows, ranks = np.empty(256, np.int64), np.empty(256, np.uint32)
    xs, ys, zs = np.empty(256, np.int32), np.empty(256, np.int32), np.empty(256, np.int32)
    for first, last in tasks:
        for parent in range(first, last):
            size = 0
            for other in adjacent[parent]:
                if other < len(adjacent):
                    for row in range(starts[other], starts[other + 1]):
                        rows[size], xs[size], ys[size], zs[size] = row, places[row, 0], places[row, 1], places[row, 2]
                        size += 1
            padded = (size + 15) & -16  # whole vectors
            for row in range(starts[parent], starts[parent + 1]):
                x, y, z = places[row, 0], places[row, 1], places[row, 2]
                for i in range(padded):
                    dx = np.int32(min(abs(np.int32(xs[i] - x)), np.int32(reach)))
                    dy = np.int32(min(abs(np.int32(ys[i] - y)), np.int32(reach)))
                    dz = np.int32(min(abs(np.int32(zs[i] - z)), np.int32(reach)))
                    ranks[i] = (dx * dx + dy * dy + dz * dz) << 8 | i
                ranks[size:padded] = 1 << 31
                floor = np.uint32(0)
                for column in range(found.shape[1]):
                    gap = np.uint32(0xFFFFFFFF)  # Ranks below the floor wrap round, so this finds the next one.
                    for i in range(padded):
                        gap = min(gap, np.uint32(ranks[i] - floor))
                    rank = np.int64(floor) + np.int64(gap)
                    if rank >> 8 >= reach * reach:
                        found[row, column:] = row
                        break
                    found[row, column], floor = rows[rank & 255], np.uint32(rank + 1)


def _tasks(rows: int) -> ndarray:
    return np.array([(first, min(first + ROWS_OF_A_TASK, rows)) for first in range(0, rows, ROWS_OF_A_TASK)])


def find_keys(keys: Tensor, wanted: Tensor) -> Tensor:
    table = torch.full((4 << len(keys).bit_length(),), len(keys), dtype=torch.int32)
    _fill(table.numpy(), keys.contiguous().numpy())
    found = torch.empty(wanted.shape, dtype=torch.int32)
    run_tasks(_find, _tasks(len(wanted)), 8 * wanted.numel(), table, keys, wanted, found)
    return found


def nearest_cells(starts: Tensor, adjacent: Tensor, places: Tensor, count: int, reach: int) -> Tensor:
    """`starts` [P + 1] bounds the cells of each parent, and `adjacent` [P, 27] is the parents' table."""
    found = torch.empty(len(places), count, dtype=torch.int64)
    run_tasks(_nearest, _tasks(len(adjacent)), 64 * found.numel(), starts, adjacent, places.int(), reach, found)
    return found
