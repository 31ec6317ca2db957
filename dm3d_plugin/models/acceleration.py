"""The two things that make a GPU step fast: compiling the layers, and replaying whole calls as CUDA graphs.

A module lists the methods to compile in `compilable`. A model has `capturable` true if, given `points_per_cloud`,
it neither waits for the device nor has shapes that depend on the data.
"""

import copy
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.backend import use_kernels
from .inputs import InputDict, is_validated, read_coord

Outputs = dict[str, Tensor]
CALLS_BEFORE_CAPTURE = 3
MOST_GRAPHS = 8

logger = logging.getLogger(__name__)


def runs_on_kernels(model: nn.Module) -> bool:
    parameter = next(model.parameters())
    return parameter.is_cuda and use_kernels(parameter)


def is_capturable(model: nn.Module) -> bool:
    return bool(getattr(model, "capturable", False)) and runs_on_kernels(model)


class CompiledLayers:
    """Compiled forms of a model's layers, in use only inside `active`, so that other calls never cause a compilation.

    Layers are compiled one by one, since equal blocks then share the work.
    """

    def __init__(self, model: nn.Module, enabled: bool) -> None:
        has_static_shapes = any(getattr(module, "capturable", False) for module in model.modules())
        modules = model.modules() if enabled and has_static_shapes and runs_on_kernels(model) else ()
        self.forwards = {
            (module, name): torch.compile(getattr(module, name), dynamic=False)
            for module in modules
            for name in getattr(module, "compilable", ())
        }
        self.is_announced = False

    @contextmanager
    def active(self) -> Iterator[None]:
        if not self.forwards:
            yield
            return
        if not self.is_announced:
            self.is_announced = True
            logger.info("Compiling the model. This takes a minute or two once; torch caches the result.")
        for (module, name), compiled in self.forwards.items():
            setattr(module, name, compiled)
        try:
            # DDP overlaps its communication between the layers anyway, so none needs splitting for it.
            with torch._dynamo.config.patch(optimize_ddp=False):
                yield
        finally:
            for module, name in self.forwards:
                delattr(module, name)


class _Recording(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    inputs: dict[str, Tensor]
    outputs: Outputs


class GraphCache:
    """Calls `function(batch, *settings)`, from a CUDA graph once the same shapes and settings have come up a few times.

    Each call runs the function exactly once, so it may change state, such as weights.
    """

    def __init__(self, function: Callable[..., Outputs], device: torch.device) -> None:
        self.function, self.device = function, device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()  # shared: no graph's memory is read after another has run
        self.calls: Counter[Hashable] = Counter()
        self.recordings: dict[Hashable, _Recording] = {}

    def __call__(self, batch: InputDict, *settings: Hashable) -> Outputs:
        """`batch` must have `points_per_cloud`."""
        tensors = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        key = *settings, *((name, value.shape, value.dtype) for name, value in tensors.items())
        if key not in self.recordings:
            if len(self.recordings) == MOST_GRAPHS:
                return self.function(batch, *settings)
            self.calls[key] += 1
            if self.calls[key] <= CALLS_BEFORE_CAPTURE:
                return self._warm_up(batch, settings)
            self.recordings[key] = self._record(batch, tensors, settings)
        graph, inputs, outputs = self.recordings[key]
        for name, value in tensors.items():
            inputs[name].copy_(value, non_blocking=True)
        graph.replay()
        return {name: value.clone() for name, value in outputs.items()}

    def _warm_up(self, batch: InputDict, settings: tuple[Hashable, ...]) -> Outputs:
        """On the stream that will be captured, so that libraries set up their workspaces for it."""
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            outputs = self.function(batch, *settings)
        current.wait_stream(self.stream)
        return {name: value.clone() for name, value in outputs.items()}

    def _record(self, batch: InputDict, tensors: dict[str, Tensor], settings: tuple[Hashable, ...]) -> _Recording:
        graph, inputs = (
            torch.cuda.CUDAGraph(),
            {name: each.to(self.device, copy=True) for name, each in tensors.items()},
        )
        # thread_local: a loader's thread may go on pinning memory meanwhile.
        with torch.cuda.device(self.device), torch.cuda.graph(graph, self.pool, self.stream, "thread_local"):
            outputs = self.function({**batch, **inputs}, *settings)
        return _Recording(graph, inputs, outputs)


class Accelerated:
    """What `accelerate` returns."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, compile: bool) -> None:
        if is_capturable(model):
            model = copy.deepcopy(model)
            for layer in model.modules():
                if isinstance(layer, nn.Linear):
                    layer.to(dtype)  # once, where autocast would in every call
        self.model, self.dtype = model.eval(), dtype
        self.device = next(model.parameters()).device
        self.layers = CompiledLayers(model, compile)
        self.graphs = GraphCache(self._infer, self.device) if is_capturable(model) else None

    def __call__(self, batch: InputDict) -> Outputs:
        if self.graphs is None:
            return self._infer(batch)
        if not is_validated(batch) and "feat" not in batch and "cls_token" not in batch:
            size = read_coord(batch)[1].common_size  # this checks all that there is to check
            batch = {**batch, "points_per_cloud": size} if size else batch
        return self.graphs(batch) if is_validated(batch) else self._infer(batch)

    @torch.no_grad()
    def _infer(self, batch: InputDict) -> Any:
        is_mixed = self.dtype != torch.float32 and self.device.type == "cuda"
        with (
            torch.autocast("cuda", self.dtype) if is_mixed else nullcontext(),
            self.layers.active() if is_validated(batch) else nullcontext(),
        ):
            return self.model(batch)


def accelerate(model: nn.Module, dtype: torch.dtype = torch.bfloat16, compile: bool = False) -> Accelerated:
    """A faster way to call a task model on a GPU, for inference on many batches of the same shape.

    It runs a copy of the weights in `dtype`, and replays CUDA graphs. `compile` is faster still, after a wait for each
    new shape. On a CPU it calls the model as it is, without gradients.
    """
    return Accelerated(model, dtype, compile)
