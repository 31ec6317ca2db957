"""Reads and writes configs in Pointcept's format, without Pointcept or torch."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from addict import Dict

from ..errors import InputError

SPLITS = ("train", "val", "test")
LINE_LENGTH = 120


class Config(Dict):
    """Nested dicts whose keys are attributes too. A missing key is an error, not an empty dict."""

    def __missing__(self, key: str) -> Any:
        raise KeyError(key)

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"The config has no {key!r}.")
        return self[key]


def configs_folder() -> Path:
    """The shipped configs: inside an installed package, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    """Each shipped config by name, such as `shapenetpart`. Those in subfolders are named `folder/name`."""
    root = configs_folder() / "dm3d"
    return {path.relative_to(root).with_suffix("").as_posix(): path for path in sorted(root.rglob("*.py"))}


def find_config(name: str | Path) -> Path:
    """A config file, or else the shipped config of that name."""
    path, shipped = Path(name).expanduser(), shipped_configs()
    if path.suffix == ".py" and path.is_file():
        return path
    if (stem := str(name).removesuffix(".py")) in shipped:
        return shipped[stem]
    raise InputError(f"{str(name)!r} is neither a .py file nor a shipped config ({', '.join(shipped)}).")


def read_config(path: Path, inheritors: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Run a config file, and merge it over its `_base_` files."""
    path = path.resolve()
    if path in inheritors:
        raise InputError(f"{path} inherits from itself through _base_.")
    names: dict[str, Any] = {"__file__": str(path)}
    try:
        source = path.read_bytes()
        with _class_lists_importable(path, source):
            exec(compile(source, path, "exec"), names)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The config {path} cannot be read: {type(error).__name__}: {error}") from error
    own = {
        key: _copy(value)
        for key, value in names.items()
        if not key.startswith("__") and not isinstance(value, ModuleType | FunctionType | type)
    }
    bases = own.pop("_base_", [])
    inherited: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        config = read_config(path.parent / base, (*inheritors, path))
        if repeated := sorted(inherited.keys() & config.keys()):
            raise InputError(f"Several bases of {path} set {', '.join(repeated)}.")
        inherited |= config
    return merge(inherited, own)


@contextmanager
def _class_lists_importable(path: Path, source: bytes) -> Iterator[None]:
    """Some of Pointcept's configs import class names from it. Its packages' own code, which loads all, is skipped."""
    package = path.parent.parent.parent / "pointcept"
    if b"pointcept.datasets.preprocessing" not in source or "pointcept" in sys.modules or not package.is_dir():
        yield
        return
    for name, folder in ("pointcept", package), ("pointcept.datasets", package / "datasets"):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]
    try:
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "pointcept"]:
            del sys.modules[name]


def _copy(value: Any) -> Any:
    """Unlike deepcopy, this parts what a config uses twice, so that an override of one place changes only that."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    return type(value)(map(_copy, value)) if isinstance(value, list | tuple) else value


def merge(base: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in child.items():
        extends = isinstance(value, dict) and not value.pop("_delete_", False) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if extends else value
    return merged


def format_config(config: Mapping[str, Any]) -> str:
    """The text of one flat config file, which Pointcept reads too."""
    return "".join(f"{key} = {_format(value, 0, len(key) + 3)}\n" for key, value in config.items())


def _format(value: Any, indent: int, taken: int) -> str:
    """`value` as Python, on one line if that fits after `taken` characters."""
    if isinstance(value, dict):
        plain = all(isinstance(key, str) and key.isidentifier() for key in value)
        opening, closing = ("dict(", ")") if plain else ("{", "}")
        items = [(f"{key}=" if plain else f"{key!r}: ", item) for key, item in value.items()]
    elif isinstance(value, list):
        opening, closing, items = "[", "]", [("", item) for item in value]
    else:
        return repr(str(value) if isinstance(value, Path) else value)
    inner = indent + 4
    parts = [label + _format(item, inner, inner + len(label)) for label, item in items]
    line = f"{opening}{', '.join(parts)}{closing}"
    if "\n" not in line and taken + len(line) < LINE_LENGTH:
        return line
    rows: list[str] = []
    for part, (label, item) in zip(parts, items, strict=True):
        if rows and not label and not isinstance(item, dict) and inner + len(rows[-1] + part) + 2 < LINE_LENGTH:
            rows[-1] += f" {part},"
        else:
            rows.append(f"{part},")
    return f"{opening}\n" + "".join(f"{' ' * inner}{row}\n" for row in rows) + " " * indent + closing


def has_dm3d_trainer(config: Mapping[str, Any]) -> bool:
    """Whether the config is made for our training step, and so for both engines."""
    return config.get("train", {}).get("type") == "DM3DTrainer"


def splits_of(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [config["data"][split] for split in SPLITS if config["data"].get(split)]
