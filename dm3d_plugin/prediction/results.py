"""What `predict` returns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..data.files import UNLABELLED, Cloud
from ..data.files.measured import Status, chunks
from ..models.weights import ModelCard

MOST_PROBABILITIES = 250_000_000  # 1 GB


def label_names(card: ModelCard, count: int) -> dict[int, str]:
    """The number and the name of each of a model's `count` classes, in the order of its logits."""
    labels = card.class_labels or range(count)
    return dict(zip(labels, card.class_names or map(str, labels), strict=True))


def keeps_probabilities(wanted: bool | None, points: int, classes: int) -> bool:
    return points * classes <= MOST_PROBABILITIES if wanted is None else wanted


@dataclass(eq=False, kw_only=True)
class Prediction:
    """What every result has."""

    cloud: Cloud = field(repr=False)  # as it was read
    notes: list[str] = field(default_factory=list)  # reasons to doubt the result
    features: np.ndarray | None = field(default=None, repr=False)  # if asked for: [C], or [points, C] for a segmenter
    up: str | None = None  # the cloud's axis that was taken to point up, such as "z" or "-y"; None if that is unknown
    turn: str | None = None  # for an object, its axes that the model saw as x, y and z, such as "x,z,-y"
    unfamiliar: bool | None = None  # whether the input is unlike the training data; None if the weights cannot tell

    @property
    def points(self) -> int:
        """The cloud's points or the mesh's vertices, with those that are `skipped`."""
        return len(self.cloud)

    @property
    def skipped(self) -> int:
        """The points without a position, which the model did not see."""
        return self.points - int(self.cloud.finite.sum())

    def summary(self) -> dict[str, Any]:
        """The result in plain values, for JSON."""
        pose = {"up": self.up, "turn": self.turn, "unfamiliar": self.unfamiliar}
        return {"points": self.points, "skipped": self.skipped, "notes": self.notes, **pose}


@dataclass(eq=False, kw_only=True)
class Classification(Prediction):
    """One class for the whole cloud."""

    names: list[str] = field(repr=False)
    probabilities: np.ndarray = field(repr=False)  # [classes]
    label: str = field(init=False)  # the likeliest class
    probability: float = field(init=False)

    def __post_init__(self) -> None:
        [(self.label, self.probability)] = self.top(1)

    def top(self, count: int = 3) -> list[tuple[str, float]]:
        """The likeliest classes and their probabilities."""
        order = np.argsort(-self.probabilities, kind="stable")[:count]
        return [(self.names[index], float(self.probabilities[index])) for index in order]

    def summary(self, top: int = 3) -> dict[str, Any]:
        ranked = [{"label": name, "probability": probability} for name, probability in self.top(top)]
        return {**ranked[0], **super().summary(), "top": ranked}


@dataclass(eq=False, kw_only=True)
class Segmentation(Prediction):
    """A label for each point, in the cloud's order. Points that get none have a confidence and probabilities of 0."""

    labels: np.ndarray  # [points] int32; UNLABELLED where a point has no position, or is withheld or noise
    confidence: np.ndarray = field(repr=False)  # [points] float32: the label's probability
    probabilities: np.ndarray | None = field(default=None, repr=False)  # [points, len(names)], in the order of `names`
    names: dict[int, str]  # of each label that the model could give to this cloud
    category: str | None = None  # of a shape whose parts these are
    category_probability: float | None = None  # if the category was inferred
    status: np.ndarray | None = field(default=None, repr=False)  # for a scan, [points] each one's `Status`
    converted_from: str | None = None  # the file's unit, if the model saw it in metres

    @property
    def skipped(self) -> int:
        return super().skipped if self.status is None else self.count_of(Status.NO_POSITION)

    def count_of(self, status: Status) -> int:
        return 0 if self.status is None else int(np.count_nonzero(self.status == int(status)))

    def counts(self) -> dict[int, int]:
        """The number of points with each label that occurs."""
        total: Counter[int] = Counter()
        for rows in chunks(self.points):
            labels, counts = np.unique(self.labels[rows], return_counts=True)
            total.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
        return {label: total[label] for label in sorted(total) if label != UNLABELLED}

    def summary(self) -> dict[str, Any]:
        classes = [{"label": label, "name": self.names[label], "points": n} for label, n in self.counts().items()]
        category = {"category": self.category, "category_probability": self.category_probability}
        scan = {"flagged": self.count_of(Status.FLAGGED), "strays": self.count_of(Status.STRAY)}
        return {
            **(category if self.category else {}),
            **super().summary(),
            **({} if self.status is None else {**scan, "converted_from": self.converted_from}),
            "classes": classes,
        }
