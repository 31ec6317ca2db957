"""Finds Pointcept's own configs, for ours to inherit, without importing Pointcept."""

import os
from importlib.util import find_spec
from pathlib import Path

from ..errors import InputError


def pointcept_config(relative: str) -> str:
    """The path of a file in the `configs` folder of the clone that POINTCEPT_ROOT names, or that Python can import."""
    root = os.environ.get("POINTCEPT_ROOT")
    if not root and (spec := find_spec("pointcept")) and spec.origin:
        root = str(Path(spec.origin).parents[1])
    path = Path(root or "").expanduser().resolve() / "configs" / relative
    if not root or not path.is_file():
        raise InputError(
            f"This config needs Pointcept, whose configs/{relative} it inherits"
            + (f", but {path} is missing" if root else "")
            + ". Set POINTCEPT_ROOT to a clone of github.com/Pointcept/Pointcept, v1.7.0 or later. "
            "The config scannet_small runs without it."
        )
    return str(path)
