"""Finds Pointcept and imports it, even from a bare clone.

Its engines import every model and data set, and so a dozen packages that DM3D never calls. For the length of that
import, the absent ones are served by placeholders, which say what to install if something does call them.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ..errors import InputError

ENGINES = ("pointcept.engines.train", "pointcept.engines.test")
NEEDED = ("addict", "packaging", "scipy", "tensorboardX", "termcolor", "yapf")
# These probe for other packages as they load, and so must not meet a placeholder.
PROBING = ("torch_geometric", "timm", "peft", "transformers")
ONLY_IMPORTED = (*PROBING, "pointops", "spconv", "torch_scatter", "torch_cluster", "open3d", "wandb", "torchvision",
                 "PIL", "einops", "h5py")  # fmt: skip


def import_pointcept() -> Path:
    """Import Pointcept's engines, from POINTCEPT_ROOT or else from Python's path, and return the checkout's root."""
    root = _find_checkout()
    _restore_in1d()
    if all(engine in sys.modules for engine in ENGINES):
        return root
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        raise ModuleNotFoundError(f"Pointcept needs {', '.join(missing)}: pip install {' '.join(missing)}")
    absent = [name for name in ONLY_IMPORTED if find_spec(name) is None]
    if absent:
        for name in PROBING:
            if name not in absent:
                import_module(name)
    with _placeholders(absent), _optional_script(), redirect_stdout(None):  # It prints what it lacks.
        for engine in ENGINES:
            import_module(engine)
    return root


def _restore_in1d() -> None:
    """Pointcept's instance pipelines call this, which NumPy 2.4 removed."""
    if not hasattr(np, "in1d"):
        vars(np)["in1d"] = lambda values, *others, **options: np.isin(np.ravel(values), *others, **options)


@contextmanager
def _optional_script() -> Iterator[None]:
    """Two of Pointcept's losses carry `@torch.jit.script`, which torch 2.16 lacks. They then run as plain Python."""
    lacking = {} if hasattr(torch.jit, "script") else {"script": lambda function: function}
    vars(torch.jit).update(lacking)
    try:
        yield
    finally:
        for name in lacking:
            delattr(torch.jit, name)


def _find_checkout() -> Path:
    named = os.environ.get("POINTCEPT_ROOT")
    if named and "pointcept" not in sys.modules:
        root = Path(named).expanduser().resolve()
        if not (root / "pointcept" / "engines").is_dir():
            raise InputError(f"POINTCEPT_ROOT is {named}, which is not a clone of github.com/Pointcept/Pointcept.")
        with _first_on_path(root):
            import_module("pointcept")
    spec = find_spec("pointcept")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("Pointcept was not found: set POINTCEPT_ROOT to a clone of it", name="pointcept")
    package = Path(spec.origin).parent
    if not (package / "datasets" / "scanobjectnn.py").is_file():  # It states no version; this file came with v1.7.0.
        raise InputError(f"The Pointcept in {package.parent} is too old: DM3D needs v1.7.0 or later.")
    return package.parent


@contextmanager
def _first_on_path(root: Path) -> Iterator[None]:
    """Only briefly, or the checkout's tools/ and configs/ would shadow the user's."""
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.path.remove(str(root))


class _Unavailable(type):
    """A class in an absent package. It can be named, subclassed and asked for attributes, but not called."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _unavailable(f"{cls.__qualname__}.{name}")


def _unavailable(name: str) -> type:
    def refuse(*_: Any, **__: Any) -> None:
        raise InputError(f"This part of Pointcept calls {name}, but {name.partition('.')[0]} is not installed.")

    return _Unavailable(name, (), {"__new__": refuse})


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _unavailable(f"{self.__name__}.{name}")


class _PlaceholderFinder(MetaPathFinder, Loader):
    def __init__(self, packages: Sequence[str]) -> None:
        self.packages = packages

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self, is_package=True) if fullname.partition(".")[0] in self.packages else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Placeholder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


@contextmanager
def _placeholders(packages: Sequence[str]) -> Iterator[None]:
    finder = _PlaceholderFinder(packages)
    sys.meta_path.append(finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name, module in sys.modules.items() if type(module) is _Placeholder]:
            del sys.modules[name]
