"""ShapeNetPart (Yi et al. 2016)."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...errors import InputError
from ..batch import Sample
from .base import FolderReader, read_rows

# Each category's part labels. A shape's `cls_token` is its category's place here.
CATEGORY_PARTS = {
    "Airplane": range(0, 4), "Bag": range(4, 6), "Cap": range(6, 8), "Car": range(8, 12),
    "Chair": range(12, 16), "Earphone": range(16, 19), "Guitar": range(19, 22), "Knife": range(22, 24),
    "Lamp": range(24, 28), "Laptop": range(28, 30), "Motorbike": range(30, 36), "Mug": range(36, 38),
    "Pistol": range(38, 41), "Rocket": range(41, 44), "Skateboard": range(44, 47), "Table": range(47, 50),
}  # fmt: skip


class ShapeNetPart(FolderReader):
    """Shapes are named <synset>/<id>."""

    LAYOUT = (
        "ShapeNetPart's holds synsetoffset2category.txt, train_test_split/shuffled_{train,val,test}_file_list.json "
        "and a folder for each category, such as 02691156/. It comes from "
        "https://shapenet.cs.stanford.edu/media/shapenetcore_partanno_segmentation_benchmark_v0_normal.zip"
    )

    def __init__(self, data_root: str, split: str | Sequence[str] = "train") -> None:
        super().__init__(data_root, split)
        words = self.read_listing("synsetoffset2category.txt").split()
        self.synset_category = dict(zip(words[1::2], words[::2], strict=False))
        self.names = [name for split in self.splits for name in self._list_shapes(split)]

    def _list_shapes(self, split: str) -> list[str]:
        listing = f"train_test_split/shuffled_{split}_file_list.json"
        text = self.read_listing(listing)
        try:
            names = [entry.removeprefix("shape_data/") for entry in json.loads(text)]
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{self.root / listing} should be a JSON list of shapes: {error}") from None
        for name in names:
            if self._category_of(name) not in CATEGORY_PARTS:
                raise InputError(
                    f"{self.root / listing} lists {name!r}, but synsetoffset2category.txt "
                    "gives its folder none of ShapeNetPart's 16 categories."
                )
        return names

    def _category_of(self, name: str) -> str:
        return self.synset_category.get(name.partition("/")[0], "")

    def path(self, index: int) -> Path:
        return self.root / f"{self.names[index]}.txt"

    def files(self) -> list[Path]:
        return [*super().files(), self.root / "synsetoffset2category.txt"]

    def read(self, index: int) -> Sample:
        rows = read_rows(self.path(index), "x y z nx ny nz label")
        category = self._category_of(self.names[index])
        parts = CATEGORY_PARTS[category]
        stray = np.flatnonzero(~np.isin(rows[:, 6], parts))
        if stray.size:
            raise InputError(
                f"{self.path(index)}: point {stray[0] + 1} has the label {rows[stray[0], 6]:g}, "
                f"but the parts of {category} are {parts[0]} to {parts[-1]}."
            )
        return {
            "coord": rows[:, :3],
            "normal": rows[:, 3:6].astype(np.float32),
            "segment": rows[:, 6].astype(np.int16),
            "cls_token": np.array([list(CATEGORY_PARTS).index(category)]),
        }
