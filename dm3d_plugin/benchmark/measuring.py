"""Clocks and memory gauges, for a CUDA device or the CPU."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from ..errors import InputError

Call = Callable[[], Any]
Record = dict[str, Any]

FEWEST_CALLS, MOST_CALLS = 3, 1000
QUANTILES = {"p10": 0.1, "median": 0.5, "p90": 0.9}


def time_once(call: Call, device: torch.device) -> float:
    """Seconds from an idle device to an idle device."""
    _wait_for(device)
    start = time.perf_counter()
    call()
    _wait_for(device)
    return time.perf_counter() - start


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_calls(call: Call, device: torch.device, budget: float, queued: bool = False) -> list[float]:
    """The seconds of each of the calls that fit in `budget` seconds.

    `queued` calls do not wait for the device in between, as in a training loop.
    """
    first = time_once(call, device)
    count = min(max(int(budget / first), FEWEST_CALLS), MOST_CALLS)
    if not (queued and device.type == "cuda"):
        return [first, *(time_once(call, device) for _ in range(count - 1))]
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for end in ends:
        call()
        end.record()
    _wait_for(device)
    return [earlier.elapsed_time(later) / 1000 for earlier, later in pairwise(ends)]


def time_replays(call: Call, device: torch.device, budget: float, repeats: int) -> list[float]:
    """Like `time_calls` without the cost of launching, by replaying a CUDA graph of `repeats` calls."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    _wait_for(device)
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            call()
    graph.replay()
    return [seconds / repeats for seconds in time_calls(graph.replay, device, budget, queued=True)]


def summarise(seconds: list[float]) -> Record:
    """Quantiles in milliseconds."""
    return {name: 1000 * float(np.quantile(seconds, q)) for name, q in QUANTILES.items()} | {"calls": len(seconds)}


@contextmanager
def peak_memory(device: torch.device, record: Record) -> Iterator[None]:
    """Set `peak_bytes` in `record`: the most that the tensors made inside the block hold at one time."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        allocated, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        yield
        record["peak_bytes"] = torch.cuda.max_memory_allocated(device) - allocated
        record["reserved_bytes"] = torch.cuda.max_memory_reserved(device) - reserved
    else:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start and stop
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            yield
        assert profile.kineto_results is not None
        events: list[Any] = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        record["peak_bytes"] = int(np.cumsum([0, *changes]).max())


def attempt(measure: Callable[..., Record], *arguments: Any) -> Record:
    """What `measure` returns, or else why it could not run: one subject's failure must not cost the others' results."""
    try:
        return measure(*arguments)
    except Exception as error:
        return {"error": describe_error(error)}


def describe_error(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "out of memory"
    text = " ".join(str(error).split())[:500]
    return text if isinstance(error, InputError | ImportError) else f"{type(error).__name__}: {text}"
