"""Runs a trained model on clouds, in batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
import torch
from torch import nn

from ..data import batch, files
from ..data.samples import OBJECT_POINTS, object_points
from ..errors import InputError
from . import inputs
from .categories import category_names, find_category, infer_categories
from .features import check_size, head_inputs
from .inputs import Source, finite
from .nearest import gather, nearest_rows
from .poses import Pose, PoseFinder
from .results import Classification, Prediction, Segmentation, keeps_probabilities, label_names
from .scenes import SceneLabeller

# A batch is full at so many clouds, or so many points that the model sees, or so many that wait for their labels.
BATCH_CLOUDS = {"cpu": 8, "cuda": 32}
BATCH_POINTS = {"cpu": 1 << 14, "cuda": 1 << 17}
WAITING_POINTS = 1 << 21
FEW_POINTS = 128
UNFAMILIAR = "unfamiliar: the shape is unlike the training data, so the result may be wrong"
GUESSED = "the category is only a guess: the model.safetensors of a finished run infers it far better"


@dataclass
class Opened:
    cloud: files.Cloud
    seen: files.Cloud  # the points for the model, in the cloud's own coordinates
    sample: batch.Sample
    pose: Pose = field(default_factory=Pose)


class Predictor:
    """Its options are those of `predict`, and are checked before any file is read."""

    def __init__(
        self,
        model: nn.Module,
        up: str | None = None,
        category: str | None = None,
        scale: float | None = None,
        tile_points: int | None = None,
        probabilities: bool | None = None,
        features: bool = False,
        turn: bool = True,
    ) -> None:
        self.model, self.card, self.up = model, inputs.card_of(model), up
        self.device = inputs.device_of(model)

        if self.card.kind.logits_key is None and not features:
            raise InputError(
                "These weights come from pre-training, so they have no classes to predict. "
                "Fine-tune them with `dm3d train --weights`, or ask for their --features."
            )
        inputs.check_up(self.card, up)
        inputs.preprocessing_of(model)
        self.is_classifier = self.card.kind.labels_clouds
        self.categories = category_names(model)
        self.category = None if category is None else find_category(model, str(category))
        self.probabilities, self.features, self.scenes = probabilities, features, None
        if not self.card.is_for_objects:
            self.scenes = SceneLabeller(model, up, scale, tile_points, probabilities, features)
        elif scale is not None or tile_points is not None:
            raise InputError("A scale and tiles are for scenes. This model takes objects, whatever their size.")
        else:
            self.find_poses = PoseFinder(model, up, turn)

    def each(self, sources: Iterable[Source]) -> Iterator[Prediction | InputError]:
        """A result for each source in turn, or the error that says why it has none."""
        if self.scenes is not None:
            yield from map(self._scene, sources)
            return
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

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        try:
            self.model.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _scene(self, source: Source) -> Segmentation | InputError:
        assert self.scenes is not None
        try:
            with self._evaluating():
                return self.scenes.label(source)
        except InputError as error:
            return InputError(str(error))  # Its traceback would keep the whole scan in memory.

    def _open(self, source: Source) -> Opened:
        cloud = inputs.open_cloud(source)
        seen = object_points(cloud)
        return Opened(cloud, seen, inputs.upright_sample(self.model, seen, self.up))

    def _is_full(self, opened: list[Opened]) -> bool:
        kind = "cuda" if self.device.type == "cuda" else "cpu"
        return (
            len(opened) >= BATCH_CLOUDS[kind]
            or sum(len(item.cloud) for item in opened) >= WAITING_POINTS
            or (not self.is_classifier and sum(len(item.seen) for item in opened) >= BATCH_POINTS[kind])
        )

    def _finish(self, waiting: list[Opened | InputError]) -> list[Prediction | InputError]:
        opened = [item for item in waiting if isinstance(item, Opened)]
        with self._evaluating():
            results = iter(self._objects(opened) if opened else ())
        return [next(results) if isinstance(item, Opened) else item for item in waiting]

    def _objects(self, opened: list[Opened]) -> Sequence[Prediction]:
        joined, rows = inputs.object_batch(self.model, [item.sample for item in opened])
        joined, poses = self.find_poses(joined)
        for item, pose in zip(opened, poses, strict=True):
            item.pose = pose
        if self.card.kind.logits_key is None:
            vectors = finite(self.model.get_submodule("backbone")(joined)).cpu().numpy()
            pairs = zip(opened, vectors, strict=True)
            return [Prediction(**_facts(item), features=vector) for item, vector in pairs]
        categories = self._categories(joined)
        if self.categories:
            joined["cls_token"] = torch.tensor([index for index, _ in categories], device=self.device)
        with head_inputs(self.model, self.features) as seen:
            logits = finite(self.model(joined)[self.card.kind.logits_key]).cpu()
        ends = np.cumsum([1] * len(opened) if self.is_classifier else joined["sizes"])
        features: list[Any] = np.split(seen[0], ends[:-1]) if seen else [None] * len(opened)
        if self.is_classifier:
            names = list(label_names(self.card, logits.shape[1]).values())
            return [
                Classification(
                    **_facts(item),
                    names=names,
                    probabilities=each,
                    features=None if own is None else own[0],
                )
                for item, each, own in zip(opened, logits.softmax(1).numpy(), features, strict=True)
            ]
        clouds = logits.split(list(joined["sizes"]))
        return [
            self._segmentation(item, item.seen.coord[kept], own, vectors, *category)
            for item, kept, own, vectors, category in zip(opened, rows, clouds, features, categories, strict=True)
        ]

    def _categories(self, joined: batch.Batch) -> list[tuple[int | None, float | None]]:
        """Each cloud's category, and its probability if it was inferred."""
        if not self.categories or self.category is not None:
            return [(self.category, None)] * len(joined["sizes"])
        probability, index = infer_categories(self.model, joined).max(1)
        return list(zip(index.tolist(), probability.tolist(), strict=True))

    def _segmentation(
        self,
        item: Opened,
        coord: np.ndarray,  # [n, 3] the points that the model labelled
        logits: torch.Tensor,  # [n, classes]
        features: np.ndarray | None,  # [n, C]
        category: int | None = None,
        probability: float | None = None,
    ) -> Segmentation:
        names = list(label_names(self.card, logits.shape[1]).items())
        parts = getattr(self.model, "category_parts", None)
        possible = sorted(parts[category] if parts and category is not None else range(len(names)))
        probabilities, rows = logits[:, possible].softmax(1).numpy(), nearest_rows(coord, item.cloud.coord)
        labels = np.array([names[index][0] for index in possible], np.int32)[logits[:, possible].argmax(1).numpy()]
        keeps = keeps_probabilities(self.probabilities, len(rows), len(possible))
        if features is not None:
            check_size(len(rows), features.shape[1])
        is_guess = probability is not None and not self.card.category_probe
        return Segmentation(
            **_facts(item, *[GUESSED] * is_guess),
            labels=gather(labels, rows, files.UNLABELLED),
            confidence=gather(probabilities.max(axis=1), rows),
            probabilities=gather(probabilities, rows) if keeps else None,
            features=None if features is None else gather(features, rows),
            names=dict(names[index] for index in possible),
            category=None if category is None else self.categories[category],
            category_probability=probability,
        )


def _facts(item: Opened, *more_notes: str) -> dict[str, Any]:
    """The fields that all results for objects have."""
    notes = [f"only {len(item.seen)} points, too few for a reliable result"] if len(item.seen) < FEW_POINTS else []
    strays = int(item.cloud.finite.sum()) - len(item.seen)
    if strays > 0 and item.cloud.faces is None and len(item.seen) < OBJECT_POINTS:
        notes.append(f"the model did not see {strays:,} of the points, which lie far from the rest")
    notes += [UNFAMILIAR] * bool(item.pose.unfamiliar)
    return {"cloud": item.cloud, "notes": [*notes, *more_notes], **vars(item.pose)}


@overload
def predict(model: nn.Module, source: list[Source], **options: Any) -> list[Any]: ...
@overload
def predict(model: nn.Module, source: Source, **options: Any) -> Any: ...
def predict(model: nn.Module, source: Source | list[Source], **options: Any) -> Any:
    """Classify or segment a cloud, with the preprocessing that `model`, from `load`, was trained with.

    `source` is a file, or an array [N, 3 or more]; a list of those gives a list of results. The result is a
    `Classification` or a `Segmentation`. The options:

    - `up`: the source's up axis, "x", "y" or "z", if you know it. Weights without a pose probe assume `model.card.up`.
    - `turn`: for objects, whether to search for the pose in which the training shapes stood. It is on by default.
    - `category`: for parts, the shape's category. Without it, the category is inferred.
    - `scale`: for scenes, the factor from the source's unit to the model's, such as 0.001 for millimetres. It
      replaces the unit that a LAS file states.
    - `tile_points`: for scenes, the most points that the model takes at once, after its grid has thinned them.
    - `probabilities`: whether a `Segmentation` keeps them for every point. By default it does, up to 1 GB of them.
    - `features`: whether the result also has the `features` that `embed` gives.
    """
    is_list = isinstance(source, list)
    results = []
    for result in Predictor(model, **options).each(source if isinstance(source, list) else [source]):
        if isinstance(result, InputError):
            raise result
        results.append(result)
    return results if is_list else results[0]


def embed(model: nn.Module, source: Source | list[Source], **options: Any) -> Any:
    """The features that the model's head reads, in float32. The arguments are those of `predict`.

    A classifier or pre-training weights give one vector [C] for the cloud. A segmenter gives [points, C], in the
    cloud's order, with zeros for the points that a scan's model does not see. A list of sources gives a list.
    """
    results = predict(
        model, source if isinstance(source, list) else [source], **options, features=True, probabilities=False
    )
    return [result.features for result in results] if isinstance(source, list) else results[0].features
