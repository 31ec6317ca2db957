"""Times each operator on each back end, and the scan beside mamba-ssm's and the plain loop."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import ops
from ..models.graphs import waiting_for_device
from ..ops import Packing
from .cases import OTHER_SCANS, Case, Data
from .measuring import Call, Record, attempt, peak_memory, summarise, time_calls, time_once, time_replays

USUAL_BACKENDS = {"cuda": ("triton", "torch", "mamba-ssm"), "cpu": ("torch", "loop")}
LONGEST_REPLAYED_S, GRAPH_S, MOST_REPEATS = 0.05, 0.005, 20


def measure_operators(
    chosen: Sequence[Case], device: torch.device, budget: float, backends: Sequence[str] = ()
) -> Iterator[Record]:
    for case in chosen:
        for backend in backends or USUAL_BACKENDS[device.type]:
            if case.operator == "selective_scan" or backend not in OTHER_SCANS:
                label = {"operator": case.operator, "shape": case.shape, "rows": sum(case.sizes), "backend": backend}
                yield label | attempt(_measure, case, backend, device, budget)


def _measure(case: Case, backend: str, device: torch.device, budget: float) -> Record:
    torch.manual_seed(0)
    record: Record = {}
    with ops.use_backend("torch" if backend in OTHER_SCANS else backend):
        forward, leaves = OTHER_SCANS.get(backend, case.prepare)(Data(Packing.from_sizes(case.sizes, device)))
        passes = {"forward_ms": torch.no_grad()(lambda: forward())}
        outputs = passes["forward_ms"]()
        if leaves:
            gradients = [torch.randn_like(output) for output in ([outputs] if isinstance(outputs, Tensor) else outputs)]
            passes["forward_backward_ms"] = lambda: torch.autograd.grad(forward(), leaves, gradients)
        with peak_memory(device, record):
            list(passes.values())[-1]()
        for name, call in passes.items():
            record[name] = _time(call, device, budget / len(passes))
    return record


def _time(call: Call, device: torch.device, budget: float) -> Record:
    seconds = time_once(call, device)
    if seconds > budget and seconds > 1:  # One reading will do for so slow a call.
        return summarise([seconds]) | {"replayed": False}
    if device.type == "cuda" and seconds < LONGEST_REPLAYED_S and not _waits_for_device(call):
        repeats = min(max(int(GRAPH_S / seconds), 1), MOST_REPEATS)
        return summarise(time_replays(call, device, budget, repeats)) | {"replayed": True}
    return summarise(time_calls(call, device, budget)) | {"replayed": False}


def _waits_for_device(call: Call) -> bool:
    """Such a call cannot be captured, and a failed capture would spoil the later ones."""
    try:
        with waiting_for_device(allowed=False):
            call()
    except RuntimeError:
        return True
    return False
