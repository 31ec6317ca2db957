"""The training step of both engines."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..config.load import Config
from ..data.augment import Augmentation
from ..data.batch import Batch, to_device
from ..data.transforms import feature_keys
from ..errors import InputError
from ..models.acceleration import CompiledLayers, GraphCache, is_capturable
from .averaging import WeightAverage

AMP_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
STEPS_THAT_REPAY_COMPILING = 8_000


class TrainingStep:
    """Augments a batch, learns from it, and steps the schedule. Nothing here waits for the device."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler, config: Config, batches_per_epoch: int
    ) -> None:
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.device = self.parameters[0].device
        self.augment = Augmentation(config.augment, feature_keys(config.data.train.get("transform")))
        self.dtype = AMP_DTYPES[config.amp_dtype] if config.enable_amp and self.device.type == "cuda" else torch.float32
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.clip_norm = config.clip_grad
        self.accumulation, self.batches_per_epoch = config.gradient_accumulation_steps, batches_per_epoch
        self.layers = CompiledLayers(model, self._should_compile(config))
        self.graphs = GraphCache(self.learn, self.device) if config.cuda_graphs and self._can_capture() else None
        self.average = WeightAverage(model, config.weight_averaging) if config.get("weight_averaging") else None
        self.device_rates = [torch.zeros((), device=self.device) for _ in optimizer.param_groups]

    def _should_compile(self, config: Config) -> bool:
        wanted = config.compile
        if wanted not in (True, False, "auto"):
            raise InputError(f'compile is True, False or "auto", not {wanted!r}.')
        is_long = config.epoch * self.batches_per_epoch >= STEPS_THAT_REPAY_COMPILING
        return is_long if wanted == "auto" else wanted

    def _can_capture(self) -> bool:
        """Not under DDP, whose wrapper is not `capturable`; nor if the schedule changes more than the rate."""
        is_fused_adam = (
            isinstance(self.optimizer, torch.optim.Adam | torch.optim.AdamW) and self.optimizer.defaults["fused"]
        )
        return is_capturable(self.model) and is_fused_adam and not getattr(self.scheduler, "cycle_momentum", False)

    def __call__(self, host_batch: Batch, index: int) -> Tensor:
        """Learn from the epoch's batch number `index`, and return its loss, on the device."""
        if self.average and self.average.is_in_model:
            self.average.swap()
        batch = self.augment(to_device(host_batch, self.device))
        first = index - index % self.accumulation
        group = min(self.accumulation, self.batches_per_epoch - first)  # an epoch's last group may be short
        updates = index == first + group - 1
        if self.graphs is not None and "points_per_cloud" in batch:
            for rate, parameters in zip(self.device_rates, self.optimizer.param_groups, strict=True):
                rate.fill_(parameters["lr"])
            outputs = self.graphs(batch, 1 / group, updates)
        else:
            outputs = self.learn(batch, 1 / group, updates)
        if updates:
            self.scheduler.step()
        if self.average and updates:
            self.average.update()
            if index == self.batches_per_epoch - 1:  # Between epochs, all that evaluates or saves sees the average.
                self.average.swap()
        return outputs["loss"]

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs beside the model's own state."""
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            if checkpoint[name]:  # A scaler that was not in use has no state.
                part.load_state_dict(checkpoint[name])

    def _stateful(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        return parts | ({"average": self.average} if self.average else {})

    def learn(self, batch: Batch, share: float, updates: bool) -> dict[str, Tensor]:
        """All of the step that a CUDA graph can hold."""
        with (
            nullcontext() if updates or not isinstance(self.model, DistributedDataParallel) else self.model.no_sync(),
            self.layers.active() if "points_per_cloud" in batch else nullcontext(),
        ):
            loss = self.backpropagate(batch, share)
        if updates:
            self.update_weights()
        return {"loss": loss}

    def backpropagate(self, batch: Batch, share: float) -> Tensor:
        """Add `share` of the batch's gradient to the parameters'."""
        with torch.autocast(self.device.type, self.dtype) if self.dtype != torch.float32 else nullcontext():
            loss = self.model(batch)["loss"]
        self.scaler.scale(loss if share == 1 else loss * share).backward()
        return loss.detach()

    def update_weights(self) -> None:
        if self.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.clip_norm)
        is_captured = self.graphs is not None and torch.cuda.is_current_stream_capturing()
        with self._rates_on_device() if is_captured else nullcontext():
            self.scaler.step(self.optimizer)
        self.scaler.update()
        # Graphs that accumulate must find the gradients where they left them.
        self.optimizer.zero_grad(set_to_none=self.accumulation == 1)

    @contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """A graph would keep the rate that it was captured with, so it reads a tensor. Checkpoints never see that."""
        groups = self.optimizer.param_groups
        saved = [{key: group[key] for key in ("lr", "capturable")} for group in groups]
        for group, rate in zip(groups, self.device_rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(groups, saved, strict=True):
                group.update(settings)
