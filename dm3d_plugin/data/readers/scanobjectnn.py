"""ScanObjectNN (Uy et al. 2019), in its h5 files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ..batch import Sample
from .base import FolderReader

CLASS_NAMES = (
    "bag", "bin", "box", "cabinet", "chair", "desk", "display", "door",
    "shelf", "table", "bed", "pillow", "sink", "sofa", "toilet",
)  # fmt: skip
FILE_PREFIXES = {"train": "training", "test": "test"}
CLOUDS_AT_ONCE = 512  # A compressed file is slow to read one cloud at a time.


class ScanObjectNN(FolderReader):
    """OBJ-BG is the `subset` main_split, and OBJ-ONLY main_split_nobg. `data_root` is that folder or its parent."""

    LAYOUT = (
        "ScanObjectNN's holds main_split/ and main_split_nobg/, with files such as training_objectdataset.h5. "
        "It is h5_files.zip, from https://hkust-vgd.github.io/scanobjectnn/"
    )
    SUFFIX = ""

    def __init__(
        self,
        data_root: str,
        class_names: Sequence[str] = CLASS_NAMES,
        split: str | Sequence[str] = "train",
        subset: str = "",
    ) -> None:
        super().__init__(data_root, split)
        if not set(self.splits) <= FILE_PREFIXES.keys():
            raise InputError(f"ScanObjectNN's splits are train and test, not {split!r}.")
        folder = self._find_subset(subset)
        self.paths = [self.require(f"{folder}{FILE_PREFIXES[s]}_objectdataset{self.SUFFIX}.h5") for s in self.splits]
        self.settings["paths"] = self.paths
        self.entries = [
            (path, row, label) for path in self.paths for row, label in enumerate(_read_labels(path, len(class_names)))
        ]
        self.names = [f"{path.name.partition('_')[0]}-{row}" for path, row, _ in self.entries]
        self._held: dict[tuple[Path, int], np.ndarray] = {}

    def _find_subset(self, subset: str) -> str:
        """The subsets' files have the same names, so only the folder tells them apart."""
        if subset and (self.root / subset).is_dir():
            return f"{subset}/"
        if subset and self.root.name != subset and self.root.name.startswith(("main_split", "split")):
            raise InputError(f"This config is for ScanObjectNN's {subset}, but {self.root} is another subset.")
        return f"{subset}/" if subset and self.root.name != subset and not any(self.root.glob("*.h5")) else ""

    def files(self) -> list[Path]:
        return self.paths

    def source(self, index: int) -> str:
        path, row, _ = self.entries[index]
        return f"{path}, cloud {row}"

    def read(self, index: int) -> Sample:
        path, row, label = self.entries[index]
        start = row - row % CLOUDS_AT_ONCE
        if (path, start) not in self._held:
            with _open(path) as file:
                self._held = {(path, start): file["data"][start : start + CLOUDS_AT_ONCE]}
        return {"coord": self._held[path, start][row - start].astype(np.float32), "category": np.array([label])}


class ScanObjectNNHardest(ScanObjectNN):
    """PB-T50-RS: shifted, rotated and scaled crops."""

    SUFFIX = "_augmentedrot_scale75"


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, RuntimeError, KeyError) as error:
        raise InputError(f"{path} cannot be read: it is truncated, damaged or not an h5 file ({error}).") from None


def _read_labels(path: Path, classes: int) -> list[int]:
    with _open(path) as file:
        for key in ("data", "label"):
            if not hasattr(file.get(key), "dtype") or file[key].dtype.kind not in "fiu":
                raise InputError(f"{path} has no array of numbers named {key!r}; it holds {list(file)}.")
        shape, labels = file["data"].shape, np.ravel(file["label"])
    if len(shape) != 3 or shape[2] != 3 or len(labels) != shape[0]:
        raise InputError(f"{path} should hold n × points × 3 `data` and n labels, not {shape} and {len(labels)}.")
    if (stray := np.flatnonzero(~np.isin(labels, range(classes)))).size:
        raise InputError(
            f"{path}: cloud {stray[0]} has the label {labels[stray[0]]}, "
            f"but the config's {classes} classes are 0 to {classes - 1}."
        )
    return labels.astype(int).tolist()
