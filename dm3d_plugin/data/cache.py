"""Parses a data set once, into packed arrays that every worker, rank and later run maps into memory."""

import json
import logging
import shutil
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from ..errors import InputError
from .batch import POINT_KEYS, Sample
from .file_cache import BYTES_AT_ONCE, FORMAT, cache_root, digest, parallel_map, version_of, with_progress
from .readers.base import Reader
from .transforms import Configs, preprocess

logger = logging.getLogger(__name__)


class CachedClouds:
    """A reader's clouds after `preprocessing`. It is rebuilt when a source file or a setting changes."""

    def __init__(self, reader: Reader, preprocessing: Configs = ()) -> None:
        self.names = reader.names
        if not self.names:
            raise InputError(f"{reader} lists no clouds.")
        stamps = [_stamp(path, reader) for path in reader.files()]
        home = cache_root() / f"{type(reader).__name__}-{digest(reader.settings, preprocessing)}"
        self.folder = home / digest(FORMAT, self.names, stamps)
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / "lock"):
            if not self._is_complete():
                for outdated in filter(Path.is_dir, home.iterdir()):
                    shutil.rmtree(outdated, ignore_errors=True)
                logger.info(f"Reading {len(self)} clouds of {reader} into {self.folder}")
                _write(self.folder, _read_chunks(reader, preprocessing, sum(size for _, size, *_ in stamps)))
            self._ends: list[int] = self._read_index()["ends"]
            self._arrays  # noqa: B018 (mapped under the lock, so that a later rebuild cannot take them away)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One cloud and its `name`. The arrays are copies, which transforms may change."""
        points = slice(self._ends[index], self._ends[index + 1])
        cloud: dict[str, Any] = {"name": self.names[index]}
        for key, array in self._arrays.items():
            cloud[key] = array[points if key in POINT_KEYS else slice(index, index + 1)].copy()
        return cloud

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the files itself, instead of receiving their contents."""
        return {key: value for key, value in vars(self).items() if key != "_arrays"}

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            key: np.asarray(np.memmap(self.folder / f"{key}.bin", field["dtype"], "r")).reshape(-1, *field["shape"])
            for key, field in self._read_index()["fields"].items()
        }

    def _read_index(self) -> dict[str, Any]:
        return json.loads((self.folder / "index.json").read_text())

    def _is_complete(self) -> bool:
        try:
            fields = self._read_index()["fields"]
            return all((self.folder / f"{key}.bin").stat().st_size == field["bytes"] for key, field in fields.items())
        except (OSError, ValueError):
            return False


def _stamp(path: Path, reader: Reader) -> tuple[str, int, int, int]:
    if not path.exists():
        raise InputError(f"{path} is missing, but {reader} lists it.")
    return path.name, *version_of(path)


def _read_checked(reader: Reader, index: int) -> Sample:
    cloud = reader.read(index)
    if len(cloud["coord"]) == 0:
        raise InputError(f"{reader.source(index)} holds no points.")
    for key, values in cloud.items():
        if not np.isfinite(values).all():
            row = np.argwhere(~np.isfinite(values))[0, 0]
            raise InputError(f"{reader.source(index)}: the {key} of point {row + 1} is NaN or infinite.")
    return cloud


def _read_chunks(reader: Reader, preprocessing: Configs, source_bytes: int) -> Iterator[list[Sample]]:
    """Parse in other processes, and preprocess here, on the GPU if there is one."""
    count = len(reader.names)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with parallel_map(source_bytes) as (map_all, workers):
        length = max(workers, count * BYTES_AT_ONCE // max(source_bytes, BYTES_AT_ONCE))
        starts = range(0, count, length)
        for start in with_progress(starts, "Reading", len(starts)):
            indices = range(start, min(start + length, count))
            clouds = map_all(partial(_read_checked, reader), indices, chunksize=-(-length // workers))
            yield preprocess(list(clouds), preprocessing, device)


def _write(folder: Path, chunks: Iterator[list[Sample]]) -> None:
    """One file for each field, and last the index, whose presence says that they are whole."""
    folder.mkdir()
    ends = [0]
    fields: dict[str, dict[str, Any]] = {}
    for clouds in chunks:
        for cloud in clouds:
            ends.append(ends[-1] + len(cloud["coord"]))
        for key, first in clouds[0].items():
            dtype = "float32" if first.dtype.kind == "f" else first.dtype.name
            field = fields.setdefault(key, {"dtype": dtype, "shape": first.shape[1:], "bytes": 0})
            rows = np.concatenate([cloud[key] for cloud in clouds], dtype=field["dtype"])
            with open(folder / f"{key}.bin", "ab") as file:
                field["bytes"] += file.write(rows.tobytes())
    (folder / "index.json").write_text(json.dumps({"ends": ends, "fields": fields}))
