"""Many runs under Pointcept's launcher."""

import gc
from typing import Any

import pointcept.utils.comm as comm

from .launch import train_worker


def sweep_worker(first: dict[str, Any], others: list[dict[str, Any]], first_line: str) -> None:
    """One rank of every run in turn, so that processes start and kernels compile only once."""
    for config in (first, *others):
        train_worker(config, first_line)
        gc.collect()  # A run's CUDA graphs hold their memory in reference cycles.
        comm.synchronize()
