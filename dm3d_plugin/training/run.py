"""Everything that happens around the training step. Each engine's loop calls these methods in turn."""

import json
import logging
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .. import __version__
from ..config.format_1 import migrated_card
from ..config.load import Config
from ..config.overrides import OWN_READERS
from ..data.batch import Batch
from ..data.dataset import rank_and_world
from ..data.fingerprints import for_card
from ..data.readers import open_reader
from ..errors import InputError
from ..evaluation.coverage import coverage_of, describe_coverage
from ..evaluation.evaluator import Evaluator
from ..evaluation.metrics import Results
from ..evaluation.report import write_metrics
from ..models.weights import ModelCard, Rename, load_weights, read_card, read_checkpoint, save_weights
from ..ops import describe_backend
from .category_probe import fit_category_probe
from .checkpoint import check_resumable, recipe_of, write_checkpoint
from .folder import RunFolder
from .monitor import Monitor
from .pose_probe import fit_probes
from .progress import Progress
from .step import TrainingStep

logger = logging.getLogger(__name__)


def seed_everything(*keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def freeze_statistics(model: nn.Module) -> None:
    """BatchNorm then trains as it predicts. A model that sees only a few crops' statistics comes to rely on them."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.eval()


def describe_device(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    return f"{name} with {describe_backend(device)}"


def provenance_of(config: Config) -> dict[str, Any]:
    """The release and the data, and what the config's own `provenance` adds, such as a command or the data's terms."""
    return {"version": __version__, "data": config.data.get("description", ""), **(config.get("provenance") or {})}


class Run:
    """Epochs count from 1. Every rank calls every method, and only the first writes files."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        step: TrainingStep,
        loader: DataLoader,
        val_loader: DataLoader | None,
        engine: str,
    ) -> None:
        self.config, self.step, self.loader, self.engine = config, step, loader, engine
        self.model, self.val_loader = step.module, val_loader
        self.evaluator = None if val_loader is None else Evaluator(self.model, val_loader, config.task, config.data)
        self.card = card = ModelCard.from_config(config.to_dict())
        watched = loader if val_loader is None else val_loader
        self.monitor = Monitor(self.model, watched.dataset, card.class_names, card.up, held_out=val_loader is not None)
        self.folder, self.recipe = folder, recipe_of(config)
        self.progress = Progress(config.epoch, len(loader), config.log_interval, self.write_scalars, step.skips)
        self.rank = rank_and_world()[0]
        self.writers: list[Any] = []  # each has TensorBoard's add_scalar(tag, value, step)
        self.epoch = 0
        self.results: Results = {}  # of the latest evaluation
        self.best: Results = {}  # the best evaluation's epoch and scores
        self.best_value = -math.inf
        if card.kind.labels_clouds and (loader.batch_size or 0) < 2:
            raise InputError("The classifier's BatchNorm needs at least 2 clouds in each GPU's training batch.")

    def restore(self, rename: Rename = str) -> None:
        """Continue from the last checkpoint, or load the weights to start from, with `rename` on their names."""
        config = self.config
        self.card.provenance = provenance_of(config)
        if config.data.train["type"] in OWN_READERS:
            self.card.training_files = for_card(open_reader(config.data.train).fingerprints())
        if config.resume and self.folder.last_checkpoint.is_file():
            self._resume(self.folder.last_checkpoint)
        else:
            if config.resume:
                logger.info("The run stopped before its first checkpoint, so it starts again.")
            if config.weight is not None:
                report = load_weights(self.model, config.weight, True, config.get("new_head", False), rename)
                logger.info(f"Starting from {config.weight}. {report}")
                self._inherit(Path(config.weight))
        if self.rank == 0:
            self.folder.remove_partial_files()
            if config.overwrite:  # Only now, when all is known to be in order, do the earlier run's results go.
                self.folder.clear()
            if not self.epoch:
                self.folder.write_config(config.to_dict())
        lines = describe_coverage(config.data.train, "Training on") + describe_coverage(
            config.data.get("val", {}), "Scoring"
        )
        for line in dict.fromkeys(lines):
            logger.info(line)
        size = sum(parameter.numel() for parameter in self.step.parameters)
        logger.info(
            f"Training {size:,} parameters on {config.data.get('description', 'the data')}: {config.epoch} epochs of "
            f"{len(self.loader)} batches, in {str(self.step.dtype).removeprefix('torch.')}, "
            f"on {describe_device(self.step.device)}"
        )

    def _inherit(self, weights: Path) -> None:
        """What the weights to start from were trained on is training data of these too, and their terms still hold."""
        root = Path(self.config.data.train.get("data_root") or ".").expanduser()
        if (start := migrated_card(read_card(weights), weights, root)) is None:
            return
        if start.training_files:
            self.card.training_files = list(dict.fromkeys(start.training_files + (self.card.training_files or [])))
        if start.provenance:
            self.card.provenance["started_from"] = start.provenance

    def _resume(self, path: Path) -> None:
        checkpoint = read_checkpoint(path)
        check_resumable(checkpoint, self.recipe, path)
        if stored := ModelCard.from_metadata(checkpoint, path):
            self.card.training_files, self.card.provenance = stored.training_files, stored.provenance
        self.model.load_state_dict(checkpoint["state_dict"])
        self.step.load_state_dict(checkpoint)
        self.epoch, self.best_value = checkpoint["epoch"], checkpoint["best_metric_value"]
        self.results, self.best, self.progress.seconds, self.progress.latest = json.loads(checkpoint["history"])
        logger.info(f"Resuming after epoch {self.epoch}, from {path}")

    def start_epoch(self) -> None:
        """An epoch's random numbers depend only on the seed and its number, so a resumed run draws the same ones."""
        self.epoch += 1
        seed_everything(self.config.seed, self.epoch, self.rank)
        self.loader.sampler.set_epoch(self.epoch)  # type: ignore[attr-defined]
        self.step.model.train()
        if self.config.epoch - self.epoch < int(self.config.get("frozen_statistics", 0) * self.config.epoch):
            freeze_statistics(self.model)
        self.progress.start_epoch(self.epoch)

    def note_step(self, loss: Tensor, batch: Batch) -> None:
        self.progress.add_step(loss, batch, self.step.scheduler.get_last_lr()[0])  # type: ignore[arg-type]

    @property
    def is_milestone(self) -> bool:
        """Whether this epoch ends with an evaluation and a checkpoint."""
        return self.epoch % self.config.eval_interval == 0 or self.epoch == self.config.epoch

    def evaluate(self) -> None:
        if self.evaluator is not None:
            results = self.evaluator.evaluate()
            logger.info(f"Epoch {self.epoch}/{self.config.epoch}: {self.evaluator.describe(results)}")
            self.write_scalars({f"val/{score}": results[score] for score in self.evaluator.scores}, self.epoch)
            self.record(results, self.evaluator.scores)

    def record(self, results: Results, scores: tuple[str, ...]) -> None:
        """Keep this epoch's results. The highest value of the first of `scores` marks the best epoch."""
        self.results = {**results, "epoch": self.epoch}
        if results[scores[0]] > self.best_value:
            self.best_value = results[scores[0]]
            self.best = {"epoch": self.epoch, **{score: results[score] for score in scores}}

    def save(self) -> None:
        """The last checkpoint is written last: if the run is killed before then, resuming writes all again."""
        state = self.model.state_dict()
        if not torch.stack([tensor.isfinite().all() for tensor in state.values()]).all():
            raise InputError(f"The weights are not finite after epoch {self.epoch}. The last saved ones are untouched.")
        if self.rank:
            return
        scores = {name: self.results[name] for name in self.best if name != "epoch"}
        self.card.provenance.update(epoch=self.epoch, scores=scores)
        checkpoint = {"epoch": self.epoch, "state_dict": state, "best_metric_value": self.best_value}
        if self.best.get("epoch") == self.epoch:
            write_checkpoint(self.folder.best_checkpoint, checkpoint | self.card.metadata())
        if self.epoch == self.config.epoch:
            self._fit_probes()
        save_weights(self.folder.weights, self.model, self.card)
        write_metrics(self.metrics(), self.folder.path)
        checkpoint |= {
            **self.step.state_dict(),
            **self.card.metadata(),
            "recipe": self.recipe,
            "history": json.dumps([self.results, self.best, self.progress.seconds, self.progress.latest]),
        }
        write_checkpoint(self.folder.last_checkpoint, checkpoint)
        self.monitor.write(self.writers, self.epoch)

    def _fit_probes(self) -> None:
        """A benchmark's validation split is its test split, so only a user's own helps to calibrate."""
        config, is_own = self.config, self.config.data.train["type"] in OWN_READERS
        self.card.category_probe = fit_category_probe(self.model, self.loader.dataset)
        held_out = self.val_loader.dataset if self.val_loader is not None and is_own else ()
        seen = config.epoch * len(self.loader) * config.batch_size
        fit_probes(self.model, self.card, self.loader.dataset, held_out, config.augment, seen)

    def finish(self) -> None:
        """Report the last epoch's results, and beside them the best epoch's."""
        if self.rank:
            return
        logger.info(f"Trained for {self.progress.seconds:.0f} s. The last epoch's weights are in {self.folder.weights}")
        if self.evaluator is not None and self.results:
            best = f"{self.evaluator.scores[0]} {self.best_value:.4f}"
            logger.info(f"The best evaluation was after epoch {self.best['epoch']} ({best}). The last one counts.")
            self.evaluator.report(self.metrics(), self.folder.path)

    def metrics(self) -> Results:
        """The contents of metrics.json."""
        run = {"epoch": self.epoch, "best": self.best, "engine": self.engine, "training_seconds": self.progress.seconds}
        run["parameters"] = sum(parameter.numel() for parameter in self.model.parameters())
        coverage = coverage_of(self.config.data.val) if self.results else {}
        return {**self.results, **coverage, **run, **self.progress.latest, **self.step.report()}

    def write_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        for writer in self.writers:
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, step)
