"""Follows the loss and the speed of training, reading the device only now and then."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from ..data.batch import Batch
from ..data.dataset import rank_and_world
from ..errors import InputError

SECONDS_BETWEEN_LINES = 10

logger = logging.getLogger(__name__)


class Progress:
    """`write(scalars, step)` receives the figures for TensorBoard. `skips` steps in a row may overflow."""

    def __init__(
        self,
        epochs: int,
        batches: int,
        interval: int,
        write: Callable[[Mapping[str, float], int], None],
        skips: int = 0,
    ) -> None:
        self.epochs, self.batches, self.interval, self.write = epochs, batches, interval, write
        self.skips, self.overflows = skips, 0
        self.seconds = 0.0  # spent on training steps in the whole run
        self.latest: dict[str, float] = {}  # the last finished epoch's figures

    def start_epoch(self, epoch: int) -> None:
        """`epoch` counts from 1."""
        self.epoch, self.steps, self.clouds, self.loss_sum = epoch, 0, 0, 0.0
        self.finite_steps = 0
        self.unread: list[tuple[Tensor, list[str]]] = []
        self.started = self.last_line = time.perf_counter()

    def add_step(self, loss: Tensor, batch: Batch, lr: float) -> None:
        """`loss` is kept until it is read, so its memory must not be reused."""
        self.unread.append((loss, batch.get("name", [])))
        self.steps += 1
        self.clouds += len(batch["offset"])
        line_due = time.perf_counter() - self.last_line > SECONDS_BETWEEN_LINES
        reads_early = line_due and rank_and_world()[1] == 1  # ranks read together, and their clocks differ
        if len(self.unread) < self.interval and self.steps < self.batches and not reads_early:
            return
        recent = self._read_losses()
        self.write({"train_batch/loss": recent, "params/lr": lr}, (self.epoch - 1) * self.batches + self.steps)
        if line_due and self.steps < self.batches:
            self.last_line = time.perf_counter()
            place = f"Epoch {self.epoch}/{self.epochs}, step {self.steps}/{self.batches}"
            logger.info(f"{place}: loss {recent:.4f}, lr {lr:.2e}, {self._time_left()} left")

    def end_epoch(self) -> None:
        elapsed = time.perf_counter() - self.started  # The last step's loss has been read, so the device is done.
        loss, step_ms = self.loss_sum / max(1, self.finite_steps), 1000 * elapsed / self.steps
        rate = self.clouds * rank_and_world()[1] / elapsed
        self.seconds += elapsed
        self.latest = {"training_loss": loss, "step_milliseconds": step_ms, "clouds_per_second": rate}
        self.write({"train/loss": loss, "train/clouds_per_second": rate}, self.epoch)
        speed = f"{step_ms:.1f} ms a step, {rate:.0f} clouds/s"
        logger.info(f"Epoch {self.epoch}/{self.epochs}: loss {loss:.4f}, {speed}, {self._time_left()} left")

    def _read_losses(self) -> float:
        """The mean of the unread losses, over all ranks. Too many in a row that are not finite stop the run."""
        total, world = torch.stack([loss for loss, _ in self.unread]), rank_and_world()[1]
        if world > 1:
            dist.all_reduce(total)
        losses = (total / world).tolist()
        for step, (loss, (_, names)) in enumerate(zip(losses, self.unread, strict=True), self.steps - len(losses) + 1):
            self.overflows = 0 if math.isfinite(loss) else self.overflows + 1
            if self.overflows > self.skips:
                shares = [names] * world
                if world > 1:
                    dist.all_gather_object(shares, names)
                samples = ", ".join(chain(*shares)) or "a batch"
                raise InputError(
                    f"The loss became {loss} in epoch {self.epoch}, step {step}, on {samples}. "
                    "The last saved weights are untouched. Try a lower optimizer.lr, or set clip_grad."
                )
        self.unread.clear()
        finite = list(filter(math.isfinite, losses))
        if len(finite) < len(losses):
            logger.warning(f"{len(losses) - len(finite)} of the last {len(losses)} steps overflowed, and were skipped.")
        self.loss_sum += sum(finite)
        self.finite_steps += len(finite)
        return sum(finite) / len(finite) if finite else math.nan

    def _time_left(self) -> timedelta:
        remaining = (self.epochs - self.epoch + 1) * self.batches - self.steps
        return timedelta(seconds=round(remaining * (time.perf_counter() - self.started) / self.steps))
