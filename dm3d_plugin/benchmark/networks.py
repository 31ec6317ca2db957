"""Measures whole models: their size, their inference and their training step."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..config.load import Config, read_config
from ..data.batch import to_device
from ..errors import InputError
from ..models.acceleration import accelerate
from ..training.optimization import OPTIMIZERS, build_optimizer, build_scheduler
from ..training.step import TrainingStep, training_dtype
from . import baselines
from .counting import count_macs
from .inputs import ROOM_POINTS, Inputs
from .measuring import Record, attempt, peak_memory, summarise, time_calls, time_once
from .models import RUNTIME, Subject

WARM_UP_CALLS = {"cuda": 8, "cpu": 2}  # Compilation and graph capture come first; the optimiser's state, on a CPU.
BATCHES_PER_EPOCH = 10**6


@dataclass(frozen=True)
class Workload:
    subject: Subject
    inputs: Inputs
    points: int  # in each cloud
    batch_size: int
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return training_dtype(self.subject.config, self.device)

    @property
    def compiles(self) -> bool:
        """The config's "auto" compiles for long jobs on a GPU, and the benchmark stands for one."""
        setting = self.subject.config.compile
        return self.device.type == "cuda" if setting == "auto" else setting


def measure_networks(
    subjects: Sequence[Subject],
    device: torch.device,
    modes: Sequence[str],
    budget: float,
    points: Sequence[int] = (),
    batch_sizes: Sequence[int] = (),
    kind: str | None = None,
) -> Iterator[Record]:
    """A record for each subject, size and mode. Sizes and `kind` of input that are not given follow each config."""
    for subject in subjects:
        label = {"subject": subject.name, "notes": subject.notes}
        if subject.obstacle:
            yield label | {"error": subject.obstacle}
            continue
        inputs = subject.inputs(kind)
        usual_points, usual_batch = usual_size(subject, inputs, device)
        built = attempt(_describe, subject)
        label["notes"] = subject.notes + built.pop("substitutes", [])
        if "error" in built:
            yield label | built
            continue
        for count in points or [usual_points]:
            one = Workload(subject, inputs, count, 1, device)
            sized = label | {"input": inputs.kind, "points": count}
            if "size" in modes:
                yield sized | {"mode": "size"} | built | attempt(_count, one)
            for size in batch_sizes or [usual_batch]:
                for mode in (mode for mode in modes if mode in PREPARATIONS):
                    result = attempt(_measure, replace(one, batch_size=size), PREPARATIONS[mode], budget)
                    yield sized | {"mode": mode, "batch_size": size} | result


def usual_size(subject: Subject, inputs: Inputs, device: torch.device) -> tuple[int, int]:
    if inputs.kind == "rooms":
        return ROOM_POINTS[device.type], 1
    counts = [step["count"] for step in subject.config.augment if step["type"] == "DM3DResample"]
    return counts[-1] if counts else 1024, subject.config.batch_size


def _describe(subject: Subject) -> Record:
    model = subject.build()
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "substitutes": baselines.substitutes(getattr(model, "backbone", model)),
    }


def _count(work: Workload) -> Record:
    batch = to_device(work.inputs.batch(work.points, 1, labelled=False), work.device)
    return {"macs": count_macs(work.subject.build().to(work.device), batch)}


def _measure(work: Workload, prepare: Callable[[Workload], partial], budget: float) -> Record:
    torch.compiler.reset()  # or the code compiled for earlier sizes would give way to slower code for any size
    record: Record = {"dtype": str(work.dtype).removeprefix("torch.")}
    with peak_memory(work.device, record):
        call = prepare(work)
        start = time.perf_counter()
        for _ in range(WARM_UP_CALLS[work.device.type]):
            time_once(call, work.device)
        record["warm_up_s"] = time.perf_counter() - start
    fast_path = call.func.fast_path  # type: ignore[attr-defined]
    record["compiled"] = bool(fast_path.layers and fast_path.compiled_for)
    record["graph"] = bool(fast_path.graphs and fast_path.graphs.recordings)
    record["self_check"] = dict(fast_path.verdicts)
    record["time_ms"] = summarise(time_calls(call, work.device, budget, queued=prepare is training_step))
    record["clouds_per_s"] = 1000 * work.batch_size / record["time_ms"]["median"]
    return record


def _inference(work: Workload) -> partial:
    model = work.subject.build().to(work.device).eval()
    batch = to_device(work.inputs.batch(work.points, work.batch_size, labelled=False), work.device)
    infer = accelerate(model, dtype=work.dtype, compile=work.compiles)
    baselines.prepare_sparse_inference(model, work.dtype)
    if not work.subject.config.cuda_graphs:
        infer.fast_path.graphs = None
    return partial(infer, batch)


def training_step(work: Workload) -> partial:
    """The step that both engines take, from a batch on the host to new weights."""
    if work.subject.classifies and work.batch_size == 1:
        raise InputError("a classifier's BatchNorm cannot train on one cloud")
    config, runtime = Config(work.subject.config.to_dict()), Config(read_config(RUNTIME))
    config.update(compile=work.compiles, gradient_accumulation_steps=1, epoch=runtime.epoch)
    config.scheduler = runtime.scheduler  # Its first rates are tiny, so random labels cannot upset the weights.
    if config.optimizer.type not in OPTIMIZERS:
        config.optimizer = runtime.optimizer
    for step in config.augment:
        if step["type"] == "DM3DResample":
            step["count"] = work.points
    model = work.subject.build().to(work.device).train()
    if work.device.type == "cpu" and not torch.cuda.is_available() and baselines.sparse_convolutions(model):
        raise InputError("spconv's backward pass needs CUDA, even in its CPU build")
    optimizer = build_optimizer(config, model)
    scheduler = build_scheduler(config, optimizer, BATCHES_PER_EPOCH)
    batch = work.inputs.batch(work.points, work.batch_size, labelled=True)
    if work.device.type == "cuda":  # as the data loader gives it
        batch = {key: value.pin_memory() if isinstance(value, Tensor) else value for key, value in batch.items()}
    return partial(TrainingStep(model, optimizer, scheduler, config, BATCHES_PER_EPOCH), batch, 0)


PREPARATIONS = {"inference": _inference, "training": training_step}
