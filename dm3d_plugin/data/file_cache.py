"""The cache's folder, and small facts about files that are kept there."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from ..atomic import atomic_path
from ..errors import InputError
from .files import source_files

FORMAT = 2  # Raise it whenever a reader or a preprocessing step changes its output.


def cache_root() -> Path:
    """DM3D_CACHE, or the user's cache folder, or else one for this command. Nothing is written beside the data."""
    if not os.environ.get("DM3D_CACHE"):
        root = user_cache_path("dm3d")
        if root.is_absolute() and os.access(next(filter(os.path.exists, (root, *root.parents))), os.W_OK):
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


def cached_facts(examine: Callable[..., Any], path: Path, *arguments: Any) -> Any:
    """`examine(path, *arguments)`, which gives plain values. It is called again only when the file changes."""
    return _cached(digest(examine.__name__, path, arguments), source_files(path), lambda: examine(path, *arguments))


def content_digest(paths: Sequence[Path]) -> str:
    """Of the files' bytes in turn, whatever their names and places."""

    def compute() -> str:
        total = hashlib.sha256()
        for path in paths:
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    total.update(block)
        return total.hexdigest()[:16]

    return _cached(digest("contents", [path.absolute() for path in paths]), paths, compute)


def _cached(key: str, sources: Sequence[Path], compute: Callable[[], Any]) -> Any:
    note, version = cache_root() / "facts" / f"{key}.json", digest(FORMAT, list(map(version_of, sources)))
    try:
        noted_version, facts = json.loads(note.read_bytes())
    except (OSError, ValueError):
        noted_version = None
    if noted_version != version:
        facts = compute()
        with atomic_path(note) as temporary:
            temporary.write_text(json.dumps([version, facts]))
    return facts
