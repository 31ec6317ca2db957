"""The three things that make a GPU fast: the kernels, compiled layers and CUDA graphs. Each is checked before use.

A module lists the methods to compile in `compilable`. A model has `capturable` true if, given `points_per_cloud`,
it neither waits for the device nor has shapes that depend on the data.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.backend import reject_kernels, use_backend, use_kernels
from .graphs import Function, GraphCache, Outputs, Trial, shapes_of
from .inputs import InputDict, is_validated, read_coord
from .self_check import Results, Verdicts, compare, reference, rounding_noise

KERNELS, COMPILER, GRAPH = "Triton kernels", "compiled layers", "CUDA graph"
CHECKED_OBJECTS = 8
CHECKED_SCENES, CHECKED_POINTS = 4, 256  # PyTorch's form of the scan takes one step at a time.
COMPILED_FORMS = 64  # of one method: each level of a pyramid has its own
# One launch for independent pointwise kernels, such as the casts of weights, where torch has these options.
COMBINED_KERNELS: dict[str, Any] = {"combo_kernels": True, "combo_kernels_pointwise_only": True}

logger = logging.getLogger(__name__)


def runs_on_kernels(model: nn.Module) -> bool:
    parameter = next(model.parameters())
    return parameter.is_cuda and use_kernels(parameter)


def is_capturable(model: nn.Module) -> bool:
    return bool(getattr(model, "capturable", False)) and runs_on_kernels(model)


def mixed_precision(requested: torch.dtype, device: torch.device) -> torch.dtype:
    """The type to compute in: float32 on a CPU, and float16 for bfloat16 on a card before Ampere, which lacks it."""
    if device.type != "cuda":
        return torch.float32
    return (
        torch.float16 if requested == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] < 8 else requested
    )


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Without autocast's cache of weights, whose memory a graph would go on reading after it is freed."""
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed, cache_enabled=False)


class CompiledLayers:
    """Compiled forms of a model's layers, in use only inside `active`, so that other calls never cause a compilation.

    Layers are compiled one by one, since equal blocks then share the work.
    """

    def __init__(self, model: nn.Module) -> None:
        from torch._inductor import list_options

        options = COMBINED_KERNELS if COMBINED_KERNELS.keys() <= set(list_options()) else None
        self.forwards = {
            (module, name): torch.compile(getattr(module, name), dynamic=False, options=options)
            for module in model.modules()
            for name in getattr(module, "compilable", ())
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        for (module, name), compiled in self.forwards.items():
            setattr(module, name, compiled)
        try:
            # DDP overlaps its communication between the layers anyway, so none needs splitting for it.
            with torch._dynamo.config.patch(optimize_ddp=False, cache_size_limit=COMPILED_FORMS):
                yield
        finally:
            for module, name in self.forwards:
                delattr(module, name)


class FastPath:
    """Calls a function of `model` in the fastest way that gives the results of the plainer ways.

    The function computes in the first of `dtypes`. The kernels are checked in all of them.
    """

    def __init__(self, model: nn.Module, dtypes: Sequence[torch.dtype], compile: bool, cuda_graphs: bool) -> None:
        self.model, self.dtypes, self.device = model, list(dict.fromkeys(dtypes)), next(model.parameters()).device
        self.verdicts = Verdicts()
        self.has_kernels = runs_on_kernels(model) and any(hasattr(each, "compilable") for each in model.modules())
        has_static_shapes = any(getattr(module, "capturable", False) for module in model.modules())
        self.layers = CompiledLayers(model) if compile and has_static_shapes and self.has_kernels else None
        self.graphs = GraphCache(self.device, GRAPH, self.verdicts) if cuda_graphs and is_capturable(model) else None
        self.compiled_for: set[Hashable] = set()

    def __call__(
        self,
        function: Function,
        batch: InputDict,
        settings: Hashable,  # all that the function depends on, beside the batch and tensors that change in place
        trial: Callable[[InputDict, torch.dtype], Results],  # does the function's work in that type, and undoes it
        graph_trial: Trial,
    ) -> Outputs:
        if self.has_kernels and KERNELS not in self.verdicts:
            self._check_kernels(batch, trial)
        if not is_validated(batch) or (self.layers is None and self.graphs is None):
            return function(batch)
        # Compiled code and graphs are made for one layout.
        batch = {name: value.contiguous() if isinstance(value, Tensor) else value for name, value in batch.items()}
        key = shapes_of(batch)
        if self.layers is not None and key not in self.compiled_for:
            self._check_compiler(key, partial(trial, batch, self.dtypes[0]))
        is_compiled = self.layers is not None and key in self.compiled_for
        if is_compiled:
            function = partial(self._call_compiled, function)
        return (
            function(batch)
            if self.graphs is None
            else self.graphs(function, batch, (settings, is_compiled), graph_trial)
        )

    def _call_compiled(self, function: Callable[..., Outputs], *arguments: InputDict) -> Outputs:
        with self.layers.active() if self.layers else nullcontext():
            return function(*arguments)

    def _check_kernels(self, batch: InputDict, trial: Callable[[InputDict, torch.dtype], Results]) -> None:
        def check(dtype: torch.dtype) -> float:
            sliced = lambda: trial(small_slice(batch), dtype)  # noqa: E731
            with use_backend("torch"):
                expected = reference(sliced)
                noise = rounding_noise(self.model, dtype, expected, sliced)
            return compare(expected, noise, sliced(), dtype)

        self.verdicts.check(KERNELS, "on PyTorch's operators, which are slower", lambda: max(map(check, self.dtypes)))
        if self.verdicts.has_failed(KERNELS):
            reject_kernels(self.device, f"they {self.verdicts[KERNELS]}")
            self.layers = self.graphs = None

    def _check_compiler(self, key: Hashable, trial: Callable[[], Results]) -> None:
        def check() -> float:
            expected = reference(trial)
            noise = rounding_noise(self.model, self.dtypes[0], expected, trial)
            if not self.compiled_for:
                logger.info("Compiling the model. This takes a minute or two once; torch caches the result.")
            return compare(expected, noise, self._call_compiled(trial), self.dtypes[0])

        if self.verdicts.check(COMPILER, "without compilation", check):
            self.compiled_for.add(key)
        elif self.verdicts.rules_out(COMPILER):
            self.layers = None


def small_slice(batch: InputDict) -> InputDict:
    """The first few objects, or the surroundings of the first point of each of the first few scenes."""
    coord, packing = read_coord(batch)
    count = min(packing.count, CHECKED_OBJECTS if is_validated(batch) else CHECKED_SCENES)
    clouds = torch.arange(len(coord), device=coord.device).split(list(packing.sizes))[:count]
    if not (is_validated(batch) and packing.common_size <= 16 * CHECKED_POINTS):
        clouds = tuple(rows[(coord[rows] - coord[rows[0]]).norm(dim=1).argsort()[:CHECKED_POINTS]] for rows in clouds)
    rows, sizes = torch.cat(clouds), tuple(map(len, clouds))
    sliced = {}
    for name, value in batch.items():
        length = len(value) if isinstance(value, Tensor) and value.ndim else None
        sliced[name] = (
            value[rows.to(value.device)]
            if length == len(coord)
            else value[:count]
            if length == packing.count
            else value
        )
    sliced |= {"offset": batch["offset"].new_tensor(sizes).cumsum(0), "sizes": sizes}
    return sliced | ({"points_per_cloud": sizes[0]} if is_validated(batch) else {})
