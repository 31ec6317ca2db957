"""What the cache needs from a data set's files."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ..batch import Sample
from ..fingerprints import Fingerprint


class Reader:
    """Lists a split's clouds and parses one at a time. Its constructor's arguments are the keys of a split's config.

    The constructor only lists and checks the layout. `read` may run in another process, so readers must pickle.
    """

    names: list[str]  # one for each cloud
    settings: dict[str, Any]  # all that the clouds depend on, besides the files' contents

    def files(self) -> list[Path]:
        """The files whose change outdates the cache."""
        raise NotImplementedError

    def read(self, index: int) -> Sample:
        raise NotImplementedError

    def fingerprints(self) -> list[Fingerprint] | None:
        """Those of users' own files, which the card keeps. The named benchmarks have fixed splits, and need none."""
        return None

    def source(self, index: int) -> str:
        """Where a cloud comes from, for messages."""
        return self.names[index]

    def __str__(self) -> str:
        return type(self).__name__


class FolderReader(Reader):
    """A data set with an official layout, under `data_root`, that keeps each cloud in a file of its own."""

    LAYOUT: str  # what the folder holds and where to get it, for users who name the wrong one

    def __init__(self, data_root: str, split: str | Sequence[str]) -> None:
        self.root = Path(data_root).expanduser().resolve()
        self.splits = [split] if isinstance(split, str) else list(split)
        self.settings = {"root": self.root, "splits": self.splits}

    def path(self, index: int) -> Path:
        raise NotImplementedError

    def files(self) -> list[Path]:
        return [self.path(index) for index in range(len(self.names))]

    def source(self, index: int) -> str:
        return str(self.path(index))

    def require(self, relative: str) -> Path:
        """A file that the layout must have."""
        if (self.root / relative).is_file():
            return self.root / relative
        problem = f"has no {relative}" if self.root.is_dir() else "is not a folder"
        raise InputError(f"{self.root} {problem}. Name the data set's folder with --data. {self.LAYOUT}")

    def read_listing(self, relative: str) -> str:
        return self.require(relative).read_text(encoding="utf-8-sig", errors="replace")

    def __str__(self) -> str:
        return f"{super().__str__()} ({' + '.join(self.splits)}) in {self.root}"


def read_rows(path: Path, columns: str, delimiter: str | None = None) -> np.ndarray:
    """A text file with a row of numbers for each point: [n, columns] in float64. `columns` names them, by spaces."""
    expected = f"Each line should hold {(delimiter or ' ').join(columns.split())}"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about an empty file
            rows = np.loadtxt(path, comments=None, delimiter=delimiter, ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise InputError(f"{path} cannot be read. {expected}, but: {str(error).partition('; use')[0]}") from None
    if rows.size == 0:
        raise InputError(f"{path} holds no points.")
    if rows.shape[1] != len(columns.split()):
        raise InputError(f"{path} has {rows.shape[1]} columns. {expected}.")
    return rows
