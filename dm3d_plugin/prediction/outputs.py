"""The files that predictions are written to."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ..atomic import atomic_path
from ..data.files import Cloud, labelled_suffix, source_files, write_labelled
from ..data.files.measured import Status
from ..data.files.parts import COORD_FILE
from ..data.files.reading import RESULT_COLUMNS
from ..errors import InputError
from ..evaluation.report import write_csv
from .results import Segmentation

LONGEST_STEM = 200  # bytes; file systems allow 255
PICTURE_POINTS = 500_000  # of a larger scan, from which the picture draws its own


class OutputFolder:
    """Gives each input's results names of their own. Nothing is replaced without `overwrite`, and never an input."""

    def __init__(self, path: Path, inputs: Sequence[Path], overwrite: bool = False, field: str | None = None) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Name a folder for the results.")
        path.mkdir(parents=True, exist_ok=True)
        self.path, self.overwrite, self.field = path, overwrite, field
        self.stems = _distinct_stems(inputs)
        self.inputs = {_identity(part) for each in inputs for part in source_files(each) if part.exists()}
        self.taken: set[str] = set()

    def write_segmentation(self, source: Path, result: Segmentation, picture: bool = True) -> dict[str, str]:
        """The labelled cloud and its picture. Returns their paths, and the name of the field that holds the labels."""
        from ..viz.labels import draw_segmentation, label_colors  # A classifier need not wait for matplotlib.

        cloud_path, picture_path = self.claim(f"{self.stems[source]}_labelled", labelled_suffix(result.cloud), ".png")
        needs_colors = cloud_path.suffix == ".ply" and result.cloud.color is None
        colors = label_colors(result.names, result.labels) if needs_colors else None
        field = write_labelled(cloud_path, result.cloud, result.labels, colors, result.confidence, self.field)
        written = {"output": str(cloud_path), "field": field}
        if picture:
            name = _scene_path(source).stem if source.name == COORD_FILE else source.name
            title = f"{name}: {result.category}" if result.category else name
            up = result.up or "z"
            written["picture"] = str(draw_segmentation(*_shown(result), result.names, up, picture_path, title))
        return written

    def write_features(self, source: Path, features: np.ndarray) -> str:
        [path] = self.claim(f"{self.stems[source]}_features", ".npy")
        with atomic_path(path) as temporary:
            np.save(temporary, features)
        return str(path)

    def write_classes(self, summaries: Sequence[dict[str, Any]]) -> Path:
        """A table with a row for each classified file."""
        [path] = self.claim("predictions", ".csv")
        columns = *RESULT_COLUMNS, "up", "unfamiliar"
        return write_csv(path, [columns, *([each[key] for key in columns] for each in summaries)])

    def claim(self, stem: str, *suffixes: str) -> list[Path]:
        """Free paths with one stem, which is numbered if need be."""
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        groups = ([self.path / f"{name}{suffix}" for suffix in suffixes] for name in names)
        paths = next(group for group in groups if all(map(self._is_free, group)))
        self.taken.update(path.name.casefold() for path in paths)
        return paths

    def _is_free(self, path: Path) -> bool:
        if path.name.casefold() in self.taken:
            return False
        return not path.exists() or (self.overwrite and path.is_file() and _identity(path) not in self.inputs)


def _shown(result: Segmentation) -> tuple[Cloud, np.ndarray]:
    """The points to draw, and their labels. One stray would shrink all the others to a dot."""
    if result.status is None:
        return result.cloud, result.labels
    rows = np.random.default_rng(0).integers(result.points, size=PICTURE_POINTS)
    rows = np.sort(rows) if result.points > PICTURE_POINTS else np.arange(result.points)
    rows = np.append(rows[result.status[rows] == Status.MEASURED], result.status.argmin())
    points = result.cloud.take(rows)
    return points.in_metres() if result.converted_from else points, result.labels[rows]


def _scene_path(path: Path) -> Path:
    """The absolute path that names a scene: for one of Pointcept's, that of its folder."""
    path = Path(os.path.abspath(path))
    return path.parent.with_name(f"{path.parent.name}.npy") if path.name == COORD_FILE and path.parent.name else path


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _distinct_stems(paths: Sequence[Path]) -> dict[Path, str]:
    """Each file's stem. Files that share one are told apart by their folders and extensions: `site_b_scan_ply`."""
    scenes = {path: _scene_path(path) for path in paths}
    uses = Counter(scene.stem.casefold() for scene in scenes.values())
    shared = {path: scene for path, scene in scenes.items() if uses[scene.stem.casefold()] > 1}
    parents = [whole.parent.parts for whole in shared.values()]
    common = len(os.path.commonprefix(parents)) if parents else 0  # type: ignore[arg-type]
    stems = {path: scene.stem for path, scene in scenes.items()}
    for path, whole in shared.items():
        stems[path] = "_".join([*whole.parent.parts[max(common, 1) :], whole.stem, whole.suffix[1:]])
    return {path: _shortened(stem) for path, stem in stems.items()}


def _shortened(stem: str) -> str:
    while len(os.fsencode(stem)) > LONGEST_STEM:
        stem = stem[1:]
    return stem
