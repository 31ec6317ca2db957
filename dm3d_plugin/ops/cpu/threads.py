"""Sharing a loop's tasks among threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from numpy import ndarray
from torch import Tensor

WORK_WORTH_A_THREAD = 1 << 20


def run_tasks(loop: Callable[..., None], tasks: ndarray, work: int, *arguments: Tensor | float) -> None:
    """Call `loop(some tasks, *arguments)` in up to as many threads as torch uses. `work` counts the innermost steps."""
    arrays = [each.detach().contiguous().numpy() if isinstance(each, Tensor) else each for each in arguments]
    threads = min(torch.get_num_threads(), len(tasks), 1 + work // WORK_WORTH_A_THREAD)
    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(loop, tasks[thread::threads].copy(), *arrays) for thread in range(1, threads)]
        loop(tasks[::threads].copy(), *arrays)
        for other in others:
            other.result()
