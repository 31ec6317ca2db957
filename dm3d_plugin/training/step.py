"""The training step of both engines."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..config.load import Config
from ..data.augment import Augmentation
from ..data.batch import Batch, to_device
from ..data.transforms import feature_keys
from ..errors import InputError
from ..models.fast_path import FastPath, autocast, is_capturable, mixed_precision
from ..models.graphs import GraphCache, Outputs
from ..models.inputs import InputDict
from ..models.self_check import Results
from .averaging import WeightAverage
from .cpu_settings import keep_freed_memory, onednn_keeps_float32, onednn_products
from .gradients import FlatGradients, Replica
from .muon import Muon
from .trials import Trials, flatten, optimizer_tensors, statistics_of

AMP_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
STEPS_THAT_REPAY_COMPILING = 8_000
MOST_SKIPPED_STEPS = 20  # in a row, in float16
LOWEST_LOSS_SCALE = 2.0**-14  # The scaler halves its scale at each overflow, so this takes 30 more than it made up for.
TRIAL_LOSS_SCALE = 256.0
UPDATE_GRAPH = "optimiser's CUDA graph"


def training_dtype(config: Config, device: torch.device) -> torch.dtype:
    return mixed_precision(AMP_DTYPES[config.amp_dtype], device) if config.enable_amp else torch.float32


def uses_graphs(model: nn.Module, config: Config) -> bool:
    """Not where the ranks must talk to each other during the forward or the backward pass."""
    needs_ddp = config.get("sync_bn") or config.get("find_unused_parameters")
    return bool(config.cuda_graphs) and is_capturable(model) and not needs_ddp


class TrainingStep:
    """Augments a batch, learns from it, and steps the schedule. After the self-checks, nothing waits for the device.

    One graph holds the forward and backward passes, and another the update. Between them the ranks average gradients.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler, config: Config, batches_per_epoch: int
    ) -> None:
        self.is_replica = isinstance(model, Replica)
        self.module: nn.Module = model.module if isinstance(model, Replica | DistributedDataParallel) else model
        self.model = self.module if self.is_replica else model
        self.optimizer, self.scheduler = optimizer, scheduler
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.device = self.parameters[0].device
        if self.device.type == "cpu":
            keep_freed_memory()
        has_fixed_shapes = getattr(self.module, "capturable", False)
        self.uses_onednn = self.device.type == "cpu" and has_fixed_shapes and onednn_keeps_float32()
        self.augment = Augmentation(config.augment, feature_keys(config.data.train.get("transform")))
        self.dtype = training_dtype(config, self.device)
        self.scaler = GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.skips = MOST_SKIPPED_STEPS if self.scaler.is_enabled() else 0  # losses in a row that may overflow
        self.clip_norm = config.clip_grad
        self.accumulation, self.batches_per_epoch = config.gradient_accumulation_steps, batches_per_epoch
        self.average = WeightAverage(self.module, config.weight_averaging) if config.get("weight_averaging") else None

        graphs = uses_graphs(self.model, config)
        self.gradients = FlatGradients(list(self.module.parameters())) if graphs or self.is_replica else None
        self.trials = Trials(self.module, optimizer, self.gradients)
        self.fast_path = FastPath(self.module, [self.dtype, torch.float32], self._should_compile(config), graphs)
        self.update_graphs = None
        is_fused_adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW) and optimizer.defaults["fused"]
        if graphs and (is_fused_adam or isinstance(optimizer, Muon)) and not self.scaler.is_enabled():
            self.update_graphs = GraphCache(self.device, UPDATE_GRAPH, self.fast_path.verdicts)
        self.device_rates: list[Tensor] = []

    def _should_compile(self, config: Config) -> bool:
        wanted = config.compile
        if wanted not in (True, False, "auto"):
            raise InputError(f'compile is True, False or "auto", not {wanted!r}.')
        is_long = config.epoch * self.batches_per_epoch >= STEPS_THAT_REPAY_COMPILING
        return is_long if wanted == "auto" else wanted

    def __call__(self, host_batch: Batch, index: int) -> Tensor:
        """Learn from the epoch's batch number `index`, and return its loss, on the device."""
        if self.average and self.average.is_in_model:
            self.average.swap()
        batch = self.augment(to_device(host_batch, self.device))
        first = index - index % self.accumulation
        group = min(self.accumulation, self.batches_per_epoch - first)  # an epoch's last group may be short
        updates = index == first + group - 1
        backpropagate = partial(self._backpropagate, fraction=1 / group, updates=updates)
        settings = group, self.fast_path.graphs and self._model_settings()
        with onednn_products() if self.uses_onednn else nullcontext():
            loss = self.fast_path(backpropagate, batch, settings, self._try_step, self.trials.backward)["loss"]
            if updates:
                self._update()
                self.scheduler.step()
        if self.average and updates:
            self.average.update()
            if index == self.batches_per_epoch - 1:  # Between epochs, all that evaluates or saves sees the average.
                self.average.swap()
        if self.scaler.is_enabled():  # Gradients that go on overflowing count as a loss that does.
            loss = loss.where(self.scaler.scale(torch.ones_like(loss)) > LOWEST_LOSS_SCALE, torch.nan)
        return loss

    def _backpropagate(self, batch: InputDict, fraction: float, updates: bool) -> Outputs:
        """Add `fraction` of the batch's gradient to the parameters'."""
        defers = not updates and isinstance(self.model, DistributedDataParallel)
        with self.model.no_sync() if defers else nullcontext():  # type: ignore[operator]
            statistics = statistics_of(self.module) if self.scaler.is_enabled() else []
            before = flatten(statistics) if statistics else None
            with autocast(self.device, self.dtype):
                loss = self.model(batch)["loss"]
            scaled = self.scaler.scale(loss if fraction == 1 else loss * fraction)
            self.gradients.add(scaled) if self.gradients else scaled.backward()
        if before is not None:  # The scaler skips an update that overflowed, but BatchNorm would keep what it saw.
            after = flatten(statistics)
            kept = after.where(after.isfinite().all(), before)
            torch._foreach_copy_(statistics, kept.split([len(each) for each in statistics]))
        return {"loss": loss.detach()}

    def _try_step(self, batch: InputDict, dtype: torch.dtype) -> Results:
        """A whole step on this rank alone, which is undone."""
        scaler = GradScaler(self.device.type, TRIAL_LOSS_SCALE, enabled=dtype == torch.float16)

        def backpropagate() -> Outputs:
            with autocast(self.device, dtype):
                loss = self.module(batch)["loss"]
            if self.gradients:
                self.gradients.add(scaler.scale(loss))
            else:  # Not `backward`, which would call DDP's hooks.
                trained = [each for each in self.module.parameters() if each.requires_grad]
                found = torch.autograd.grad(scaler.scale(loss), trained, allow_unused=True)
                for each, gradient in zip(trained, found, strict=True):
                    each.grad = gradient if gradient is None else torch.empty_like(each).copy_(gradient)
            return {"loss": loss.detach()}

        return self.trials.backward(backpropagate, partial(self._step_optimizer, scaler))

    def _update(self) -> None:
        if self.gradients is None:
            self._step_optimizer(self.scaler)
            self.optimizer.zero_grad()
            return
        if self.is_replica:
            self.gradients.average_over_ranks()
        self.gradients.attach()
        has_hooks = self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks
        if self.update_graphs is None or has_hooks:
            self._step_optimizer(self.scaler)
        else:
            self._upload_rates()
            self.update_graphs(self._step_in_graph, {}, self._optimizer_settings(), self._try_update)
        self.gradients.flat.zero_()

    def _step_optimizer(self, scaler: GradScaler) -> None:
        if self.clip_norm is not None:
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.module.parameters(), self.clip_norm)
        scaler.step(self.optimizer)
        scaler.update()

    def _step_in_graph(self, _: InputDict) -> Outputs:
        with self._rates_on_device() if torch.cuda.is_current_stream_capturing() else nullcontext():
            self._step_optimizer(self.scaler)
        return {}

    def _try_update(self, call: Any) -> Results:
        def update() -> None:
            self._upload_rates()
            call()

        results = self.trials.update(update)
        self._upload_rates()
        return results

    def _upload_rates(self) -> None:
        groups = self.optimizer.param_groups
        self.device_rates += [self.parameters[0].new_zeros(()) for _ in groups[len(self.device_rates) :]]
        for rate, group in zip(self.device_rates, groups, strict=False):
            rate.fill_(group["lr"])

    @contextmanager
    def _rates_on_device(self) -> Iterator[None]:
        """A graph would keep the rate that it was captured with, so it reads a tensor. Checkpoints never see that."""
        groups = self.optimizer.param_groups
        saved = [dict(group) for group in groups]
        for group, rate in zip(groups, self.device_rates, strict=False):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(groups, saved, strict=True):
                group.clear()
                group.update(settings)

    def _model_settings(self) -> Hashable:
        """What a hook may change between steps, and a graph would keep as it was."""
        modules = list(self.module.modules())
        tensors = [each for module in modules for each in (*module._parameters.values(), *module._buffers.values())]
        modes = tuple(module.training for module in modules)
        return modes, tuple((each.data_ptr(), each.requires_grad) for each in tensors if each is not None)

    def _optimizer_settings(self) -> Hashable:
        """Likewise. While a hook changes one at every step, such as the weight decay, no graph is made."""
        groups = self.optimizer.param_groups
        values = repr([[item for item in group.items() if item[0] not in ("params", "lr")] for group in groups])
        trained = [each for group in groups for each in group["params"] if each.grad is not None]
        return values, self.clip_norm, tuple(each.data_ptr() for each in (*trained, *optimizer_tensors(self.optimizer)))

    def report(self) -> dict[str, Any]:
        """For metrics.json: the outcome of each self-check, on a GPU."""
        return {"self_check": dict(self.fast_path.verdicts)} if self.fast_path.verdicts else {}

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
