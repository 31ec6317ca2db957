"""ModelNet40 (Wu et al. 2015), as resampled for PointNet++."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..batch import Sample
from .base import FolderReader, read_rows
from .splits import seeded_fraction


class ModelNet(FolderReader):
    """A shape's label is the place of its class in `class_names`.

    It has no validation split, so `train_tenth` is a fixed tenth of each class's training shapes, beside `train_rest`.
    """

    LAYOUT = (
        "ModelNet40's holds modelnet40_train.txt, modelnet40_test.txt and a folder for each class, with files such as "
        "airplane/airplane_0001.txt. It comes from https://shapenet.cs.stanford.edu/media/modelnet40_normal_resampled.zip"
    )

    def __init__(self, data_root: str, class_names: Sequence[str], split: str | Sequence[str] = "train") -> None:
        super().__init__(data_root, split)
        self.class_names = list(class_names)
        self.settings["class_names"] = self.class_names
        self.names = [name for split in self.splits for name in self._list_shapes(split)]

    def _list_shapes(self, split: str) -> list[str]:
        if split in ("train_tenth", "train_rest"):
            names = self._list_shapes("train")
            classes = groupby(sorted(names, key=_class_of), _class_of)
            tenth = {name for _, shapes in classes for name in seeded_fraction(shapes, 0.1, seed=0)}
            return [name for name in names if (name in tenth) == (split == "train_tenth")]
        listing = f"modelnet40_{split}.txt"
        names = self.read_listing(listing).split()
        for name in names:
            if _class_of(name) not in self.class_names:
                raise InputError(
                    f"{self.root / listing} lists {name!r}, whose class {_class_of(name)!r} "
                    f"is not among the config's {len(self.class_names)} class names."
                )
        return names

    def path(self, index: int) -> Path:
        return self.root / f"{_class_of(self.names[index])}/{self.names[index]}.txt"

    def read(self, index: int) -> Sample:
        rows = read_rows(self.path(index), "x y z nx ny nz", delimiter=",")
        category = self.class_names.index(_class_of(self.names[index]))
        return {"coord": rows[:, :3], "normal": rows[:, 3:].astype(np.float32), "category": np.array([category])}


def _class_of(name: str) -> str:
    return name.rpartition("_")[0]
