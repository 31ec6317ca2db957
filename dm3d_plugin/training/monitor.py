"""What training shows in TensorBoard beside its scores: the deformation's statistics, and sample predictions."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.batch import Batch, collate, to_device
from ..data.samples import rotate_up
from ..models.recording import blocks_of, recording
from ..text import printable

SAMPLES, MOST_POINTS = 6, 50_000  # No sample is added once there are that many points, so a scene comes alone.


class Monitor:
    """Runs the model once, in evaluation mode, on the same few samples of `dataset` at every call."""

    def __init__(self, model: nn.Module, dataset: Any, names: Sequence[str], up: str | None, held_out: bool) -> None:
        self.model, self.dataset, self.names, self.up, self.held_out = model, dataset, names, up, held_out
        self.device = next(model.parameters()).device
        self.samples: Batch | None = None

    def write(self, writers: Sequence[Any], epoch: int) -> None:
        """Each writer has TensorBoard's `add_scalar`. Those that also have `add_text` get the predictions."""
        if not writers or not (self.held_out or blocks_of(self.model)):
            return
        with self._undisturbed(), recording(self.model) as records:
            self.samples = self.samples or self._choose_samples()
            batch = to_device(self.samples, self.device)
            outputs = self.model(batch)
        for number, record in enumerate(records, 1):
            for name, value in record.statistics().items():
                for writer in writers:
                    writer.add_scalar(f"deformation/{name}/block_{number}", value, epoch)
        for writer in writers:
            if self.held_out and hasattr(writer, "add_text"):
                self._write_predictions(writer, batch, outputs, epoch)

    def _choose_samples(self) -> Batch:
        """Drawn with a fixed seed, since a split may be sorted by class, or take its classes in turn."""
        samples: list[Any] = []
        for index in sorted(np.random.default_rng(0).permutation(len(self.dataset))[:SAMPLES].tolist()):
            if sum(len(sample["coord"]) for sample in samples) < MOST_POINTS:
                samples.append(self.dataset[index])
        return collate(samples)

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Evaluation mode for the time being. The random numbers that transforms or the model draw are put back."""
        modes = {module: module.training for module in self.model.modules()}
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []), torch.no_grad():
                self.model.eval()
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for module, training in modes.items():
                module.training = training

    def _write_predictions(self, writer: Any, batch: Batch, outputs: dict[str, Tensor], epoch: int) -> None:
        if "cls_logits" in outputs and "category" in batch:
            writer.add_text("predictions", self._table(batch, outputs["cls_logits"]), epoch)
        elif "seg_logits" in outputs and len(batch.get("segment", ())) == len(outputs["seg_logits"]):
            from ..viz.scores import LabelledCloud, thumbnails

            coord = rotate_up(batch["coord"].cpu().numpy(), self.up, "y")
            columns = coord, batch["segment"].cpu().numpy(), outputs["seg_logits"].argmax(1).cpu().numpy()
            clouds = zip(*(np.split(column, np.cumsum(batch["sizes"])[:-1]) for column in columns), strict=True)
            image = np.concatenate([thumbnails(LabelledCloud("", *cloud)) for cloud in clouds], 1)
            writer.add_image("predictions/truth_above_prediction", image, epoch, dataformats="HWC")

    def _table(self, batch: Batch, logits: Tensor) -> str:
        """Indented, so that TensorBoard's Markdown leaves the names as they are."""
        probabilities, predicted = (each.tolist() for each in logits.softmax(1).max(1))
        samples, names = batch.get("name", range(len(logits))), dict(enumerate(self.names))
        lines = [
            f"{sample}: {names.get(truth, truth)}, predicted {names.get(guess, guess)} ({probability:.0%})"
            for sample, truth, guess, probability in zip(
                samples, batch["category"].tolist(), predicted, probabilities, strict=True
            )
        ]
        return "\n".join(f"    {' '.join(printable(line).split())}" for line in lines)
