"""The cache's folder, and small facts about files that are kept there."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import track

from ..errors import InputError
from .files import source_files

FORMAT = 2  # Raise it whenever a reader or a preprocessing step changes its output.
BYTES_PER_WORKER = 16 << 20  # Parsing less than this does not pay for starting a process.
BYTES_AT_ONCE = 128 << 20  # Of source files; it bounds the memory that parsing takes.
MOST_WORKERS = 16


def cache_root() -> Path:
    """DM3D_CACHE, or the user's cache folder, or else one for this command. Nothing is written beside the data."""
    if not os.environ.get("DM3D_CACHE"):
        with suppress(OSError, RuntimeError):  # the second for a user without a home
            root = user_cache_path("dm3d")
            if root.is_absolute():
                root.mkdir(parents=True, exist_ok=True)
                if os.access(root, os.W_OK):
                    return root
        os.environ["DM3D_CACHE"] = tempfile.mkdtemp(prefix="dm3d-")  # where workers and ranks find it too
        atexit.register(shutil.rmtree, os.environ["DM3D_CACHE"], ignore_errors=True)
    return Path(os.environ["DM3D_CACHE"])


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def version_of(path: Path) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path}: it cannot be read: {error.strerror}") from error
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def parallel_map(source_bytes: int, most_workers: int = MOST_WORKERS) -> Iterator[tuple[Callable[..., Any], int]]:
    """A `map` that takes a `chunksize`, and its number of processes, for parsing files of this total size."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if (workers := min(cores, most_workers, source_bytes // BYTES_PER_WORKER)) < 2:
        yield lambda function, items, chunksize: map(function, items), 1
        return
    pool = ProcessPoolExecutor(workers)
    try:
        yield pool.map, workers
    finally:
        pool.shutdown(cancel_futures=True)


def with_progress(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    console = Console(stderr=True)
    return track(
        items, description, total, console=console, transient=True, disable=not (total and console.is_terminal)
    )


def cached_facts(examine: Callable[..., Any], paths: Sequence[Path], *arguments: Any) -> list[Any]:
    """`examine(path, *arguments)` for each path, in plain values. It is called again only when the file changes."""
    notes = [_Note(digest(examine.__name__, path, arguments), source_files(path)) for path in paths]
    missing = [(note, path) for note, path in zip(notes, paths, strict=True) if note.facts is None]
    sizes = [note.source_bytes for note, _ in missing]
    with parallel_map(sum(sizes), min(MOST_WORKERS, BYTES_AT_ONCE // max([1, *sizes]))) as (map_all, workers):
        calls = [(examine, path, *arguments) for _, path in missing]
        found = map_all(_call, calls, chunksize=1 + len(calls) // (16 * workers))
        for (note, _), facts in zip(missing, with_progress(found, "Reading the files", len(calls)), strict=True):
            note.write(facts)
    return [note.facts for note in notes]


def _call(call: tuple[Any, ...]) -> Any:
    return call[0](*call[1:])


def content_digest(paths: Sequence[Path]) -> str:
    """Of the files' bytes in turn, whatever their names and places."""
    note = _Note(digest("contents", [path.absolute() for path in paths]), paths)
    if note.facts is None:
        total = hashlib.sha256()
        for path in paths:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    total.update(block)
        note.write(total.hexdigest()[:16])
    return note.facts


class _Note:
    """Cached `facts` about `sources`. They are None if one has changed, or if the note was not written whole."""

    def __init__(self, key: str, sources: Sequence[Path]) -> None:
        versions = list(map(version_of, sources))
        self.path, self.version = cache_root() / "facts" / f"{key}.json", digest(FORMAT, versions)
        self.source_bytes = sum(size for size, *_ in versions)
        self.facts: Any = None
        with suppress(OSError, ValueError):
            version, facts = json.loads(self.path.read_bytes())
            self.facts = facts if version == self.version else None

    def write(self, facts: Any) -> None:
        self.facts = facts
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps([self.version, facts]))
