"""The cache's folder, and small facts about files that are kept there."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from ..atomic import atomic_path
from ..errors import InputError

FORMAT = 1  # Raise it whenever a reader or a preprocessing step changes its output.


def cache_root() -> Path:
    """DM3D_CACHE, or the user's cache folder. Nothing is ever written beside the data."""
    return Path(os.environ.get("DM3D_CACHE") or user_cache_path("dm3d"))


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def version_of(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def remembered(examine: Callable[..., Any], path: Path, *arguments: Any) -> Any:
    """`examine(path, *arguments)`, which gives plain values. It is called again only when the file changes."""
    try:
        version = [FORMAT, *version_of(path)]
    except OSError as error:
        raise InputError(f"{path}: it cannot be read: {error.strerror}") from error
    note = cache_root() / "facts" / f"{digest(examine.__name__, path, arguments)}.json"
    try:
        noted_version, facts = json.loads(note.read_bytes())
    except (OSError, ValueError):
        noted_version = None
    if noted_version != version:
        facts = examine(path, *arguments)
        with atomic_path(note) as temporary:
            temporary.write_text(json.dumps([version, facts]))
    return facts
