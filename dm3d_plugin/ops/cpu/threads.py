"""Sharing a loop's tasks among threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

WORK_WORTH_A_THREAD = 1 << 20


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads. They start when first needed."""
    return ThreadPoolExecutor(os.cpu_count())


def thread_count(tasks: int, work: int) -> int:
    """How many threads `run_tasks` uses. The first task that thread i gets is task i."""
    return max(1, min(torch.get_num_threads(), tasks, 1 + work // WORK_WORTH_A_THREAD))


def shards(size: int, work: int, unit: int = 1) -> ndarray:
    """One task (number, start, end) for each thread that is worth using. They cut `size` at multiples of `unit`."""
    units = -(-size // unit)
    count = thread_count(units, work)
    return np.array([(i, units * i // count * unit, min(units * (i + 1) // count * unit, size)) for i in range(count)])


@lru_cache(maxsize=8)
def cloud_tasks(sizes: tuple[int, ...]) -> ndarray:
    """One task (number, start, end) for each cloud."""
    return np.array([(i, *bounds) for i, bounds in enumerate(pairwise([0, *accumulate(sizes)]))])


def strided(x: Tensor) -> ndarray:
    """`x` [T, C] as an argument with adjacent channels. Its rows may lie apart, as in a slice of a wider tensor."""
    return (x if x.stride(1) == 1 else x.contiguous()).numpy(force=True)


def run_tasks(loop: Callable[..., None], tasks: ndarray, work: int, *arguments: Tensor | ndarray | float) -> None:
    """Call `loop(some tasks, *arguments)` in up to as many threads as torch uses. `work` counts the innermost steps."""
    arrays = [each.contiguous().numpy(force=True) if isinstance(each, Tensor) else each for each in arguments]
    threads = thread_count(len(tasks), work)
    if threads == 1:
        return loop(np.ascontiguousarray(tasks), *arrays)
    others = [_pool(os.getpid()).submit(loop, tasks[thread::threads].copy(), *arrays) for thread in range(1, threads)]
    loop(tasks[::threads].copy(), *arrays)
    for other in others:
        other.result()


def add_up(parts: Tensor) -> Tensor:
    """The sum of the tasks' partial sums [tasks, ...]."""
    return parts.sum(0) if parts.shape[0] > 1 else parts[0]
