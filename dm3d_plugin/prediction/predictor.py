"""Runs a trained model on clouds, in batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from torch import nn

from ..data import batch, files
from ..data.samples import object_points, scene_points
from ..data.tiles import TILE_POINTS
from ..errors import InputError
from . import inputs
from .categories import category_names, find_category, infer_categories
from .inputs import Source, finite
from .nearest import spread_labels
from .results import Classification, Prediction, Segmentation
from .scenes import SceneLabeller

# A batch is full at so many clouds, or so many points that the model sees, or so many that wait for their labels.
BATCH_CLOUDS = {"cpu": 8, "cuda": 32}
BATCH_POINTS = {"cpu": 1 << 14, "cuda": 1 << 17}
WAITING_POINTS = 1 << 21
FEW_POINTS = 128
GUESSED = "the category is only a guess: the model.safetensors of a finished run infers it far better"


@dataclass
class Opened:
    cloud: files.Cloud
    seen: files.Cloud  # the points for the model, in the cloud's own coordinates
    sample: batch.Sample


class Predictor:
    """Its options are those of `predict`, and are checked before any file is read."""

    def __init__(
        self,
        model: nn.Module,
        up: str | None = None,
        category: str | None = None,
        scale: float | None = None,
        tile_points: int | None = None,
    ) -> None:
        self.model, self.card, self.up = model, inputs.card_of(model), up
        self.device = inputs.device_of(model)
        inputs.check_up(self.card, up)
        inputs.preprocessing_of(model)
        self.is_classifier = self.card.kind.labels_clouds
        self.categories = category_names(model)
        self.category = None if category is None else find_category(model, str(category))
        self.scale, self.scenes = scale, None
        if not self.card.is_for_objects:
            self.scenes = SceneLabeller(model, TILE_POINTS if tile_points is None else tile_points)
        elif scale is not None or tile_points is not None:
            raise InputError("A scale and tiles are for scenes. This model takes objects, whatever their size.")
        if scale is not None and not 0 < scale < np.inf:
            raise InputError(f"The scale must be a positive number, not {scale}.")

    def each(self, sources: Iterable[Source]) -> Iterator[Prediction | InputError]:
        """A result for each source in turn, or the error that says why it has none."""
        waiting: list[Opened | InputError] = []
        for source in sources:
            try:
                waiting.append(self._open(source))
            except InputError as error:
                waiting.append(error)
            if self._is_full([item for item in waiting if isinstance(item, Opened)]):
                yield from self._finish(waiting)
                waiting = []
        yield from self._finish(waiting)

    def _open(self, source: Source) -> Opened:
        cloud = inputs.open_cloud(source)
        seen = scene_points(cloud, self.scenes.grid_size / (self.scale or 1)) if self.scenes else object_points(cloud)
        sample = inputs.upright_sample(self.model, seen, self.up)
        return Opened(cloud, seen, {**sample, "coord": sample["coord"] * self.scale} if self.scale else sample)

    def _is_full(self, opened: list[Opened]) -> bool:
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return (
            len(opened) >= (1 if self.scenes else BATCH_CLOUDS[kind])
            or sum(len(item.cloud) for item in opened) >= WAITING_POINTS
            or (not self.is_classifier and sum(len(item.seen) for item in opened) >= BATCH_POINTS[kind])
        )

    def _finish(self, waiting: list[Opened | InputError]) -> list[Prediction | InputError]:
        opened = [item for item in waiting if isinstance(item, Opened)]
        modes = {module: module.training for module in self.model.modules()}
        try:
            self.model.eval()
            with torch.no_grad():
                results = iter(self._run(opened) if opened else ())
        finally:
            for module, training in modes.items():
                module.training = training
        return [next(results) if isinstance(item, Opened) else item for item in waiting]

    def _run(self, opened: list[Opened]) -> Sequence[Prediction | InputError]:
        if self.scenes is None:
            return self._objects(opened)
        [item] = opened
        try:
            classes, notes = self.scenes.label(item.sample)
        except InputError as error:
            return [InputError(f"{item.cloud.source or 'The scene'}: {error}")]
        result = self._segmentation(item, item.seen.coord, classes, self.scenes.classes)
        result.notes += notes
        return [result]

    def _objects(self, opened: list[Opened]) -> Sequence[Prediction]:
        joined, rows = inputs.object_batch(self.model, [item.sample for item in opened])
        if self.is_classifier:
            logits = finite(self.model(joined)["cls_logits"])
            names = self._names(logits.shape[1])
            return [
                Classification(cloud=item.cloud, notes=_notes(item), names=names, probabilities=probabilities)
                for item, probabilities in zip(opened, logits.softmax(1).cpu().numpy(), strict=True)
            ]
        categories = self._categories(joined)
        if self.categories:
            joined["cls_token"] = torch.tensor([index for index, _ in categories], device=self.device)
        logits = finite(self.model(joined)["seg_logits"])
        classes = logits.argmax(1).cpu().split(list(joined["sizes"]))
        return [
            self._segmentation(item, item.seen.coord[kept], found.numpy(), logits.shape[1], *category)
            for item, kept, found, category in zip(opened, rows, classes, categories, strict=True)
        ]

    def _categories(self, joined: batch.Batch) -> list[tuple[int | None, float | None]]:
        """Each cloud's category, and its probability if it was inferred."""
        if not self.categories or self.category is not None:
            return [(self.category, None)] * len(joined["sizes"])
        probability, index = infer_categories(self.model, joined).max(1)
        return list(zip(index.tolist(), probability.tolist(), strict=True))

    def _names(self, count: int) -> list[str]:
        return self.card.class_names or [str(index) for index in range(count)]

    def _segmentation(
        self,
        item: Opened,
        coord: np.ndarray,  # [n, 3] the points that the model labelled
        classes: np.ndarray,  # [n]
        count: int,  # of the model's classes
        category: int | None = None,
        probability: float | None = None,
    ) -> Segmentation:
        labels, names = np.array(self.card.class_labels or range(count)), self._names(count)
        parts = getattr(self.model, "category_parts", None)
        possible = parts[category] if parts and category is not None else range(count)
        is_guess = probability is not None and not self.card.category_probe
        return Segmentation(
            cloud=item.cloud,
            notes=_notes(item) + ([GUESSED] if is_guess else []),
            labels=spread_labels(labels[classes], coord, item.cloud.coord),
            names={int(labels[index]): names[index] for index in possible},
            up=self.up or self.card.up or "z",
            category=None if category is None else self.categories[category],
            category_probability=probability,
        )


def _notes(item: Opened) -> list[str]:
    return [f"only {len(item.seen)} points, too few for a reliable result"] if len(item.seen) < FEW_POINTS else []


@overload
def predict(model: nn.Module, source: list[Source], **options: Any) -> list[Any]: ...
@overload
def predict(model: nn.Module, source: Source, **options: Any) -> Any: ...
def predict(model: nn.Module, source: Source | list[Source], **options: Any) -> Any:
    """Classify or segment a cloud, with the preprocessing that `model`, from `load`, was trained with.

    `source` is a file, or an array [N, 3 or more]; a list of those gives a list of results. The result is a
    `Classification` or a `Segmentation`. The options:

    - `up`: the source's up axis, "x", "y" or "z", if it is not the model's (`model.card.up`).
    - `category`: for parts, the shape's category. Without it, the category is inferred.
    - `scale`: for scenes, the factor from the source's unit to the model's, such as 0.001 for millimetres.
    - `tile_points`: for scenes, the most points that the model takes at once, after its grid has thinned them.
    """
    is_list = isinstance(source, list)
    results = []
    for result in Predictor(model, **options).each(source if isinstance(source, list) else [source]):
        if isinstance(result, InputError):
            raise result
        results.append(result)
    return results if is_list else results[0]
