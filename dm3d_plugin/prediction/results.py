"""What `predict` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..data.files import UNLABELLED, Cloud


@dataclass(eq=False, kw_only=True)
class Prediction:
    cloud: Cloud = field(repr=False)  # as it was read
    notes: list[str] = field(default_factory=list)  # reasons to doubt the result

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
        return {"points": self.points, "skipped": self.skipped, "notes": self.notes}


@dataclass(eq=False, kw_only=True)
class Classification(Prediction):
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
    labels: np.ndarray  # [points] int32, in the cloud's order; UNLABELLED where a point has no position
    names: dict[int, str]  # of each label that the model could give to this cloud
    up: str  # the cloud's up axis, as it was taken to be
    category: str | None = None  # of a shape whose parts these are
    category_probability: float | None = None  # if the category was inferred

    def counts(self) -> dict[int, int]:
        """The number of points with each label that occurs."""
        labels, counts = np.unique(self.labels[self.labels != UNLABELLED], return_counts=True)
        return dict(zip(labels.tolist(), counts.tolist(), strict=True))

    def describe(self, label: int) -> str:
        """The label's number, and its name if it has one."""
        return str(label) if self.names[label] == str(label) else f"{label} {self.names[label]}"

    def summary(self) -> dict[str, Any]:
        classes = [{"label": label, "name": self.names[label], "points": n} for label, n in self.counts().items()]
        category = {"category": self.category, "category_probability": self.category_probability}
        return {**(category if self.category else {}), **super().summary(), "classes": classes}
