"""The files that predictions are written to."""

import os
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ..data.files import labelled_suffix, write_labelled
from ..errors import InputError
from ..evaluation.report import write_csv
from .results import Segmentation

LONGEST_STEM = 200  # bytes; file systems allow 255


class OutputFolder:
    """Gives each input's results names of their own. Nothing is replaced without `overwrite`, and never an input."""

    def __init__(self, path: Path, inputs: Sequence[Path], overwrite: bool = False) -> None:
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file. Name a folder for the results.")
        path.mkdir(parents=True, exist_ok=True)
        self.path, self.overwrite = path, overwrite
        self.stems = _distinct_stems(inputs)
        self.inputs = {_identity(each) for each in inputs if each.exists()}
        self.taken: set[str] = set()

    def write_segmentation(self, source: Path, result: Segmentation, picture: bool = True) -> dict[str, str]:
        """The labelled cloud and its picture. Returns their paths, and the name of the field that holds the labels."""
        from ..viz.labels import draw_segmentation, label_colors  # A classifier need not wait for matplotlib.

        cloud_path, picture_path = self.claim(f"{self.stems[source]}_labelled", labelled_suffix(result.cloud), ".png")
        field = write_labelled(cloud_path, result.cloud, result.labels, label_colors(result.names, result.labels))
        written = {"output": str(cloud_path), "field": field}
        if picture:
            title = f"{source.name}: {result.category}" if result.category else source.name
            drawn = draw_segmentation(result.cloud, result.labels, result.names, result.up, picture_path, title)
            written["picture"] = str(drawn)
        return written

    def write_classes(self, summaries: Sequence[dict[str, Any]]) -> Path:
        """A table with a row for each classified file."""
        columns = ["file", "label", "probability", "points", "skipped"]
        [path] = self.claim("predictions", ".csv")
        return write_csv(path, [columns, *([summary[key] for key in columns] for summary in summaries)])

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


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _distinct_stems(paths: Sequence[Path]) -> dict[Path, str]:
    """Each file's stem. Files that share one are told apart by their folders and extensions: `site_b_scan_ply`."""
    uses = Counter(path.stem.casefold() for path in paths)
    shared = {path: Path(os.path.abspath(path)) for path in paths if uses[path.stem.casefold()] > 1}
    parents = [whole.parent.parts for whole in shared.values()]
    common = len(os.path.commonprefix(parents)) if parents else 0  # type: ignore[arg-type]
    stems = {path: path.stem for path in paths}
    for path, whole in shared.items():
        stems[path] = "_".join([*whole.parent.parts[max(common, 1) :], whole.stem, whole.suffix[1:]])
    return {path: os.fsencode(stem)[-LONGEST_STEM:].decode(errors="ignore") for path, stem in stems.items()}
