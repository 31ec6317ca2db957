"""Few-shot folds of ModelNet40: the published ones (Yu et al. 2022), or seeded draws from the full data set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...building import require_count
from ...errors import InputError
from ..batch import Sample
from .base import FolderReader
from .modelnet import ModelNet
from .pickles import read_arrays

TEST_SHAPES = 20  # of each class


class Fold(FolderReader):
    """One split of `way` classes, labelled from 0."""

    LAYOUT = (
        "For few-shot learning it holds the published folds, such as 5way_10shot/0.pkl, "
        f"or else ModelNet40 to draw folds from. {ModelNet.LAYOUT}"
    )
    classes: list[str]  # the name of each label
    origin: str


class PublishedFold(Fold):
    """A pickled dict whose `train` and `test` list (points [n, 6], label, ModelNet40's label)."""

    origin = "published folds"

    def __init__(self, data_root: str, split: str, pool: Sequence[str], way: int, shot: int, fold: int) -> None:
        super().__init__(data_root, split)
        self.file = self.require(f"{way}way_{shot}shot/{fold}.pkl")
        self.settings["file"] = self.file
        contents = read_arrays(self.file)
        entries = contents.get(split) if isinstance(contents, dict) else None
        if not isinstance(entries, list):
            raise InputError(f"{self.file} should be a dict with a list of shapes under {split!r}.")
        self.names = [f"{split}-{index}" for index in range(len(entries))]
        self.shapes = [self._check(index, entry, way, len(pool)) for index, entry in enumerate(entries)]
        pairs = sorted({(label, original) for _, label, original in self.shapes})
        if [label for label, _ in pairs] != list(range(way)):
            raise InputError(f"{self.file}: each of the {way} labels under {split!r} should stand for one class.")
        self.classes = [pool[original] for _, original in pairs]

    def _check(self, index: int, entry: Any, way: int, pool: int) -> tuple[np.ndarray, int, int]:
        fields: list[Any] = entry if isinstance(entry, list) and len(entry) == 3 else [None]
        points, *labels = fields
        if not (isinstance(points, np.ndarray) and points.ndim == 2 and points.shape[1] in (3, 6)):
            raise InputError(f"{self.source(index)} should be (an n × 6 array, its label, its original label).")
        labels = [label.item() if isinstance(label, np.ndarray) and label.size == 1 else label for label in labels]
        for name, label, count in zip(("label", "original label"), labels, (way, pool), strict=True):
            if not isinstance(label, int) or not 0 <= label < count:
                raise InputError(f"{self.source(index)} has the {name} {label!r}, outside 0 to {count - 1}.")
        return points, labels[0], labels[1]

    def files(self) -> list[Path]:
        return [self.file]

    def source(self, index: int) -> str:
        return f"{self.file}: shape {self.names[index]}"

    def read(self, index: int) -> Sample:
        points, label, _ = self.shapes[index]
        return {"coord": points[:, :3], "category": np.array([label])}


class DrawnFold(Fold):
    """Drawn as the published ones were: `shot` training shapes and 20 test shapes of each class, from their splits."""

    def __init__(
        self, data_root: str, split: str, pool: Sequence[str], way: int, shot: int, fold: int, seed: int
    ) -> None:
        super().__init__(data_root, split)
        self.require(f"modelnet40_{split}.txt")
        self.origin = f"folds drawn with seed {seed}, not the published ones"
        self.whole = ModelNet(data_root, pool, split)
        members: dict[str, list[int]] = {}
        for index in sorted(range(len(self.whole.names)), key=self.whole.names.__getitem__):
            members.setdefault(self.whole.path(index).parent.name, []).append(index)
        rng = np.random.RandomState([seed, way, shot, fold])  # NumPy keeps this generator's numbers for good
        self.classes = [pool[index] for index in rng.permutation(len(pool))[:way]]
        count = shot if split == "train" else TEST_SHAPES
        self.shapes: list[tuple[int, int]] = []
        for label, name in enumerate(self.classes):
            if len(found := members.get(name, [])) < count:
                raise InputError(
                    f"{self.root / f'modelnet40_{split}.txt'} lists {len(found)} shapes of {name}, "
                    f"but a {way}-way {shot}-shot fold needs {count}."
                )
            self.shapes += [(int(index), label) for index in rng.permutation(found)[:count]]
        self.names = [self.whole.names[index] for index, _ in self.shapes]
        self.settings["shapes"] = self.names

    def path(self, index: int) -> Path:
        return self.whole.path(self.shapes[index][0])

    def read(self, index: int) -> Sample:
        row, label = self.shapes[index]
        return {**self.whole.read(row), "category": np.array([label])}


def open_fold(
    data_root: str, class_names: Sequence[str], way: int, shot: int, fold: int = 0, seed: int = 0, split: str = "train"
) -> Fold:
    """The published fold if `data_root` holds any, and otherwise one drawn by `seed` from all of `class_names`."""
    for name, value, least in (("way", way, 2), ("shot", shot, 1), ("fold", fold, 0), ("seed", seed, 0)):
        require_count(name, value, least)
    if way > len(class_names):
        raise InputError(f"A fold cannot have {way} ways: there are {len(class_names)} classes.")
    if any(Path(data_root).expanduser().glob("*way_*shot/*.pkl")):
        return PublishedFold(data_root, split, class_names, way, shot, fold)
    return DrawnFold(data_root, split, class_names, way, shot, fold, seed)
