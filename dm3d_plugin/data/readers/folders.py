"""Folders of users' own files. training/discovery.py fills in these readers' arguments."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from .. import files
from ..batch import Sample, select_points
from ..memo import remembered
from ..samples import as_sample, object_points, rotate_sample_up, rotate_up, scene_points
from ..tiles import TILE_POINTS, Tile, cut_into_tiles
from .base import FolderReader
from .splits import Listing


class OwnFiles(FolderReader):
    """`held_out` names the files for evaluation, where no val or test folder does."""

    BY_CLASS = False

    def __init__(
        self,
        data_root: str | None,
        class_names: Sequence[str],
        split: str = "train",
        held_out: Sequence[str] | None = None,
        features: Sequence[str] = (),
    ) -> None:
        if data_root is None:
            raise InputError("Name the folder of your files with --data.")
        if held_out is None:
            raise InputError("The classes are not known yet. Use `dm3d train`, or the file that `dm3d config` writes.")
        super().__init__(data_root, split)
        self.class_names, self.features = list(class_names), list(features)
        self.entries = Listing(self.root, self.BY_CLASS).select(split, held_out)
        self.names = [entry.name for entry in self.entries]
        self.settings |= {"class_names": self.class_names, "features": self.features, "held_out": list(held_out)}

    def path(self, index: int) -> Path:
        return self.root / self.names[index]


class ClassFolders(OwnFiles):
    """A folder for each class."""

    BY_CLASS = True

    def read(self, index: int) -> Sample:
        if (name := self.entries[index].group) not in self.class_names:
            raise InputError(
                f"{self.path(index)}: the model has no class {name!r}, only {', '.join(self.class_names)}."
            )
        points = object_points(files.read_cloud(self.path(index)))
        return {**as_sample(points, self.features), "category": np.array([self.class_names.index(name)])}


class LabelledObjects(OwnFiles):
    """A label for each point, in the field `label_field`: one of the numbers `labels`, or else of `class_names`."""

    def __init__(
        self,
        data_root: str | None,
        class_names: Sequence[str],
        split: str = "train",
        held_out: Sequence[str] | None = None,
        features: Sequence[str] = (),
        label_field: str | int | None = None,
        labels: Sequence[int] = (),
        ignore: Sequence[int | str] = (),
    ) -> None:
        super().__init__(data_root, class_names, split, held_out, features)
        self.label_field, self.ignore = label_field, list(ignore)
        self.class_of: dict[Any, int] = {label: index for index, label in enumerate(labels or class_names)}
        self.settings["labels"] = [label_field, list(labels), self.ignore]

    def read(self, index: int) -> Sample:
        points = object_points(files.read_cloud(self.path(index)))
        return {**as_sample(points, self.features), "segment": self.classes(points)}

    def classes(self, points: files.Cloud) -> np.ndarray:
        present, place = np.unique(points.labels(self.label_field), return_inverse=True)
        for label in present.tolist():
            if label not in self.class_of and not is_ignored(label, self.ignore):
                known = ", ".join(map(str, self.class_of))
                raise InputError(f"{points.source}: the model has no label {label!r}, only {known}.")
        found = [-1 if is_ignored(label, self.ignore) else self.class_of[label] for label in present.tolist()]
        return np.array(found, np.int16)[place]


class LabelledScenes(LabelledObjects):
    """Scans at their own scale, turned so that z is up. A large one is cut into tiles, as it is for prediction."""

    def __init__(
        self,
        data_root: str | None,
        class_names: Sequence[str],
        grid_size: float,  # that the scans will be sampled on
        split: str = "train",
        held_out: Sequence[str] | None = None,
        features: Sequence[str] = (),
        label_field: str | int | None = None,
        labels: Sequence[int] = (),
        ignore: Sequence[int | str] = (),
        up: str | None = "z",
    ) -> None:
        super().__init__(data_root, class_names, split, held_out, features, label_field, labels, ignore)
        self.grid_size, self.up = grid_size, up
        self.settings["scene"] = [grid_size, up, TILE_POINTS]
        self.tiles = [
            (name, number, cells)
            for name in self.names
            for number, cells in enumerate(remembered(_tile_sizes, self.root / name, grid_size, up, TILE_POINTS))
        ]
        self.names = [f"{name} (tile {number + 1})" if number else name for name, number, _ in self.tiles]

    def path(self, index: int) -> Path:
        return self.root / self.tiles[index][0]

    def read(self, index: int) -> Sample:
        path, number = self.path(index), self.tiles[index][1]
        scan, tiles = _tiled_scan(path, self.grid_size, self.up, TILE_POINTS, path.stat().st_ctime_ns)
        if number == len(tiles) - 1:
            _tiled_scan.cache_clear()
        whole = rotate_sample_up(as_sample(scan, self.features), self.up, "z")
        return {**select_points(whole, tiles[number].rows), "segment": self.classes(scan.take(tiles[number].rows))}


@lru_cache(maxsize=1)
def _tiled_scan(
    path: Path, grid_size: float, up: str | None, most: int, version: int
) -> tuple[files.Cloud, list[Tile]]:
    scan = scene_points(files.read_cloud(path), grid_size)
    return scan, list(cut_into_tiles(rotate_up(scan.coord, up, "z"), grid_size, most, overlap=False))


def _tile_sizes(path: Path, grid_size: float, up: str | None, most: int) -> list[int]:
    return [tile.cells for tile in _tiled_scan.__wrapped__(path, grid_size, up, most, 0)[1]]


def is_ignored(label: int | str, ignore: Sequence[int | str]) -> bool:
    """Negative numbers and empty names mark points without a label."""
    return label in ignore or (not label.strip() if isinstance(label, str) else label < 0)
