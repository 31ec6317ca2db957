"""Scores a model on a split, in float32, and writes the results."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ..data.batch import Batch, collate, to_device
from ..data.dataset import rank_and_world
from ..errors import InputError
from ..tasks import TASKS
from .metrics import METRICS, Metric, Output, Results
from .report import format_classes, format_scores, write_metrics, write_tables

logger = logging.getLogger(__name__)


class Evaluator:
    """`model` is the bare module, not its DistributedDataParallel wrapper: ranks may have unequal shards."""

    def __init__(self, model: nn.Module, loader: DataLoader, task: str, data: Mapping[str, Any]) -> None:
        self.model, self.loader, self.data = model, loader, data
        self.metric_type = METRICS[TASKS[task].metric]
        self.scores = self.metric_type.scores
        self.device = next(model.parameters()).device

    def evaluate(self) -> Results:
        """Every rank must call this, and each gets the results for the whole split."""
        distributed = rank_and_world()[1] > 1
        if distributed:
            for buffer in self.model.buffers():  # Each rank has its own BatchNorm statistics; rank 0's are saved.
                dist.broadcast(buffer, src=0)
        self.model.eval()
        metric = self._new_metric()
        broken = torch.zeros((), dtype=torch.int64, device=self.device)
        for host_batch in self.loader:
            batch, output = self._predict(host_batch)
            metric.update(batch, output)
            broken += sum(value.isnan().any() for key, value in output.items() if key.endswith("logits"))
        if distributed:
            dist.all_reduce(metric.totals)
            dist.all_reduce(broken)
        if broken:
            raise InputError("The model's predictions hold NaN, so they cannot be scored. Its weights have diverged.")
        return {**metric.results(), "data": self.data.get("description", "")}

    def describe(self, results: Results) -> str:
        """The headline scores, and what they were measured on."""
        return (
            f"{format_scores(results, self.scores)} on {results['data'] or 'the data'} ({results['samples']} samples)"
        )

    def report(self, results: Results, folder: Path | None) -> None:
        """Log the results in full and, given a folder, write metrics.json, tables and pictures there."""
        if results.get("per_class"):
            logger.info(f"Results by class:\n{format_classes(results['per_class'])}")
        if folder is not None:
            self.model.eval()
            pictures = self._new_metric().illustrate(
                results, lambda x: self._predict(collate([x])), self.loader.dataset, folder, self.describe(results)
            )
            written = [write_metrics(results, folder), *write_tables(results, folder), *pictures]
            logger.info(f"Wrote {', '.join(map(str, written))}")
        logger.info(f"Result: {self.describe(results)}")

    def _new_metric(self) -> Metric:
        return self.metric_type(self.data, self.device)

    @torch.no_grad()
    def _predict(self, host_batch: Batch) -> tuple[Batch, Output]:
        batch = to_device(host_batch, self.device)
        return batch, self.model(batch)
