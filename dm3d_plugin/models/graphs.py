"""Replays calls as CUDA graphs, each of which has first given what the plain call gives."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .inputs import InputDict
from .self_check import Results, Verdicts, compare, distances, reference

Outputs = dict[str, Tensor]
Function = Callable[[InputDict], Outputs]
Trial = Callable[[Callable[[], Outputs]], Results]  # makes a call, notes all that it did, and undoes that

CALLS_BEFORE_CAPTURE = 3
MOST_GRAPHS = 8
MOST_COUNTED_KEYS = 256


class _Recording(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    inputs: dict[str, Tensor]
    outputs: Outputs

    def replay(self, batch: InputDict) -> Outputs:
        for name, value in self.inputs.items():
            value.copy_(batch[name], non_blocking=True)
        self.graph.replay()
        return {name: value.clone() for name, value in self.outputs.items()}


class GraphCache:
    """Calls a function, from a CUDA graph once the same shapes and settings have come up a few times.

    Each call has the function's effect exactly once, so it may change state, such as weights. The cache does not keep
    the function: in a reference cycle, its graphs could be freed during another's capture, and spoil that.
    """

    def __init__(self, device: torch.device, layer: str, verdicts: Verdicts) -> None:
        self.device, self.layer, self.verdicts = device, layer, verdicts
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()  # shared: no graph's memory is read after another has run
        self.calls: Counter[Hashable] = Counter()
        self.earlier_inputs: dict[Hashable, dict[str, Tensor]] = {}
        self.recordings: dict[Hashable, _Recording] = {}

    def __call__(self, function: Function, batch: InputDict, settings: Hashable, trial: Trial) -> Outputs:
        """`settings` must hold all that the function depends on, beside the batch and tensors that change in place."""
        key = settings, shapes_of(batch)
        if (
            key not in self.recordings
            and len(self.recordings) < MOST_GRAPHS
            and not self.verdicts.rules_out(self.layer)
        ):
            self._count(key, function, batch, trial)
        return self.recordings[key].replay(batch) if key in self.recordings else function(batch)

    def _count(self, key: Hashable, function: Function, batch: InputDict, trial: Trial) -> None:
        """A graph is captured on one batch and checked on the next, so that a frozen input shows."""
        if key in self.earlier_inputs:
            capture = partial(self._capture_and_check, key, function, batch, trial)
            self.verdicts.check(self.layer, "without it", capture)
            if self.verdicts.rules_out(self.layer):
                self.recordings.clear()
            return
        if len(self.calls) == MOST_COUNTED_KEYS or len(self.earlier_inputs) == MOST_GRAPHS:
            self.calls.clear()
            self.earlier_inputs.clear()
        self.calls[key] += 1
        if self.calls[key] >= CALLS_BEFORE_CAPTURE:
            tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
            self.earlier_inputs[key] = {name: value.to(self.device, copy=True) for name, value in tensors.items()}

    def _capture_and_check(self, key: Hashable, function: Function, batch: InputDict, trial: Trial) -> float:
        inputs = self.earlier_inputs.pop(key)
        plain, earlier = partial(trial, partial(function, batch)), partial(function, {**batch, **inputs})
        expected = reference(plain)
        noise = distances(expected, reference(plain))  # of PyTorch's atomic sums
        for may_wait in True, False:
            trial(partial(self._warm_up, earlier, may_wait))
        graph = torch.cuda.CUDAGraph()
        with self._capturing(graph):
            recording = _Recording(graph, inputs, earlier())
        error = compare(expected, noise, trial(partial(recording.replay, batch)))
        self.recordings[key] = recording
        return error

    def _warm_up(self, call: Callable[[], Outputs], may_wait: bool) -> Outputs:
        """On the stream that will be captured, so that libraries set up their workspaces for it."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream), waiting_for_device(allowed=may_wait):
                return call()
        finally:
            current.wait_stream(self.stream)

    @contextmanager
    def _capturing(self, graph: "torch.cuda.CUDAGraph") -> Iterator[None]:
        gc.collect()  # now, since a graph that is freed during the capture would end it
        collects = gc.isenabled()
        gc.disable()
        try:
            # A failed capture does not leave its stream. thread_local: a loader may go on pinning memory meanwhile.
            with (
                torch.cuda.device(self.device),
                torch.cuda.stream(torch.cuda.current_stream(self.device)),
                torch.cuda.graph(graph, self.pool, self.stream, "thread_local"),
            ):
                yield
        except Exception:
            self._recover()
            raise
        finally:
            if collects:
                gc.enable()

    def _recover(self) -> None:
        """After a failed capture, torch's allocator and random generator still take it to be under way."""
        for name in "_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool":  # the second before torch 2.8
            with suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(self.device.index, self.pool)
        with (
            torch.cuda.device(self.device),
            torch.cuda.graph(torch.cuda.CUDAGraph(), None, self.stream, "thread_local"),
        ):
            torch.zeros(1, device=self.device)


def shapes_of(batch: InputDict) -> Hashable:
    return tuple((name, value.shape, value.dtype) for name, value in batch.items() if isinstance(value, Tensor))


@contextmanager
def waiting_for_device(allowed: bool) -> Iterator[None]:
    """Unless it is `allowed`, an operator that waits for the GPU raises. Such a call cannot be captured."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(previous if allowed else "error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)
