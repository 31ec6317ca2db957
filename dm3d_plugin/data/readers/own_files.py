"""Folders of users' own files. config/custom.py decides these readers' arguments, and they only follow them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ...errors import InputError
from .. import files
from ..batch import Sample, select_points
from ..file_cache import cached_facts
from ..fingerprints import Fingerprint, in_columns
from ..labels import Label, LabelMap, folded
from ..samples import as_sample, feature_scales, object_points, rotate_sample_up, rotate_up, scene_points
from ..tiles import TILE_POINTS, Tile, cut_into_tiles
from .base import FolderReader
from .scanning import scan_files
from .splits import Listing

Cloud = files.Cloud


@dataclass(kw_only=True, eq=False, repr=False)
class OwnFiles(FolderReader):
    """The fields are the keys of a split's config."""

    BY_CLASS: ClassVar[bool] = False
    SCENES: ClassVar[bool] = False

    data_root: str | None
    class_names: Sequence[str]
    split: str = "train"
    file_names: Sequence[str] | None = None  # the split's files, below `data_root`
    held_out: Sequence[str] | None = None  # the files that were drawn for evaluation
    features: Sequence[str] = ()
    feature_scales: Mapping[str, float] = field(default_factory=dict)
    up: str | None = None  # the files' up axis, which is rotated to `model_up`
    model_up: str | None = None

    def __post_init__(self) -> None:
        if self.data_root is None:
            raise InputError("Name the folder of your files with --data.")
        if self.file_names is None and self.held_out is None:
            raise InputError("The classes are not known yet. Use `dm3d train`, or the file that `dm3d config` writes.")
        FolderReader.__init__(self, self.data_root, self.split)
        self.settings |= {each.name: getattr(self, each.name) for each in fields(self) if each.name != "data_root"}
        if self.file_names is None:
            listed = Listing(self.root, self.BY_CLASS, self.class_names).select(self.split, self.held_out or ())
            self.file_names = [entry.name for entry in listed]
        self.names = list(self.file_names)
        self.paths = [self.root / name for name in self.names]

    def path(self, index: int) -> Path:
        return self.paths[index]

    def files(self) -> list[Path]:
        return [part for path in dict.fromkeys(self.paths) for part in files.source_files(path)]

    def fingerprints(self) -> list[Fingerprint]:
        facts = scan_files(list(dict.fromkeys(self.paths)), getattr(self, "label_field", None), self.SCENES)
        return [each.fingerprint for each in facts]

    def sample(self, points: Cloud) -> Sample:
        sample = as_sample(points, self.features, feature_scales(points, self.feature_scales))
        return rotate_sample_up(sample, self.up, self.model_up)


class ClassFolders(OwnFiles):
    """A folder for each class."""

    BY_CLASS = True

    def __post_init__(self) -> None:
        super().__post_init__()
        groups = {entry.name: entry.group for entry in Listing(self.root, True, self.class_names).entries}
        exact = {name: index for index, name in enumerate(self.class_names)}
        loose = {folded(name): index for name, index in exact.items()}
        self.classes = []
        for name in self.names:
            if (group := groups.get(name)) is None:
                raise InputError(f"{self.root / name} is missing, but the config lists it.")
            if folded(group) not in loose:
                known = ", ".join(self.class_names)
                raise InputError(f"{self.root / name}: the model has no class {group!r}, only {known}.")
            self.classes.append(exact.get(group, loose[folded(group)]))

    def read(self, index: int) -> Sample:
        points = object_points(files.read_cloud(self.path(index)))
        return {**self.sample(points), "category": np.array([self.classes[index]])}


@dataclass(kw_only=True, eq=False, repr=False)
class LabelledObjects(OwnFiles):
    """A label for each point, in the field `label_field`: one of the numbers `labels`, or else of `class_names`."""

    label_field: str | int | None = None
    labels: Sequence[int] = ()
    ignore: Sequence[Label] = ()
    merged: Sequence[Sequence[int]] = ()  # pairs of a further number, and the one of `labels` that it counts as

    def __post_init__(self) -> None:
        super().__post_init__()
        self.label_map = LabelMap(self.labels or self.class_names, self.ignore, self.merged)

    def read(self, index: int) -> Sample:
        points = object_points(files.read_cloud(self.path(index)))
        return {**self.sample(points), "segment": self.label_map.classes(points, self.label_field)}


@dataclass(kw_only=True, eq=False, repr=False)
class LabelledScenes(LabelledObjects):
    """Scans at their own scale, rotated so that z is up. A large one is cut into tiles, as it is for prediction."""

    SCENES = True

    grid_size: float  # that the scans will be sampled on
    up: str | None = "z"
    model_up: str | None = "z"
    unit: str | None = None  # "metre" converts the files that state their unit
    trained_areas: Sequence[Sequence[Any]] = ()  # pairs of a file's name and a box whose points are not to be scored

    def __post_init__(self) -> None:
        super().__post_init__()
        codes = sorted({*self.labels, *(code for code, _ in self.merged)})
        self.cutting = (self.grid_size, self.up, TILE_POINTS, tuple(codes), self.unit is not None)
        self.settings["cutting"] = self.cutting
        sizes = zip(self.names, cached_facts(_tile_sizes, self.paths, *self.cutting), strict=True)
        self.tiles = [(name, number, cells) for name, tiles in sizes for number, cells in enumerate(tiles)]
        self.names = [f"{name} (tile {number + 1})" if number else name for name, number, _ in self.tiles]
        self.paths = [self.root / name for name, *_ in self.tiles]

    def read(self, index: int) -> Sample:
        path, (name, number, _) = self.path(index), self.tiles[index]
        whole, tiles = self._whole(path, name)
        if number == len(tiles) - 1:
            LabelledScenes._whole.cache_clear()
        return select_points(whole, tiles[number].rows)

    @lru_cache(maxsize=1)  # noqa: B019 (a scan's tiles are read one after another, and the last clears it)
    def _whole(self, path: Path, name: str) -> tuple[Sample, list[Tile]]:
        scan, tiles = _tiled_scan(path, *self.cutting)
        classes = self.label_map.classes(scan, self.label_field)
        classes[in_columns(scan.coord, [box for file, box in self.trained_areas if file == name], self.up)] = -1
        return {**self.sample(scan), "segment": classes}, tiles


def _tiled_scan(
    path: Path, grid_size: float, up: str | None, most: int, codes: Sequence[int], metres: bool
) -> tuple[Cloud, list[Tile]]:
    cloud = files.read_cloud(path)
    if cloud.faces is None:
        scan = files.measured_points(cloud, grid_size, codes, metres)
    else:
        scan = scene_points(cloud, grid_size)
    return scan, list(cut_into_tiles(rotate_up(scan.coord, up, "z"), grid_size, most, overlap=False))


def _tile_sizes(path: Path, *cutting: Any) -> list[int]:
    return [tile.cells for tile in _tiled_scan(path, *cutting)[1]]
