"""A config's `custom_imports`: modules that register the user's own parts."""

import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from typing import Any

from ..errors import InputError

HOST = "dm3d_plugin.host"


def import_custom(config: Mapping[str, Any]) -> None:
    """Import them from Python's path, or else from the current folder. The Pointcept engine imports HOST itself."""
    section = config.get("custom_imports") or {}
    names = (section.get("imports") or []) if isinstance(section, Mapping) else None
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple) or not all(_is_module_name(name) for name in names):
        raise InputError(f'custom_imports is {section!r}. Write it as dict(imports=["my_parts"]), with no .py or path.')
    for name in names:
        try:
            if name != HOST:
                _import(name)
        except InputError:
            raise
        except Exception as error:
            problem = f"custom_imports names {name}, which cannot be imported: {type(error).__name__}: {error}."
            if not (section.get("allow_failed_imports") and isinstance(error, ImportError)):
                raise InputError(f"{problem} Modules are found on PYTHONPATH and in the current folder.") from error
            warnings.warn(problem, stacklevel=2)


def _is_module_name(name: Any) -> bool:
    return isinstance(name, str) and all(map(str.isidentifier, name.split("."))) and not name.endswith(".py")


def _import(name: str) -> None:
    package = name.partition(".")[0]
    if package not in sys.modules and find_spec(package) is None and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For good, since worker processes start with this path.
        invalidate_caches()
    try:
        import_module(name)
    except ModuleNotFoundError as error:
        if error.name in (name, package):
            raise
        with suppress(ModuleNotFoundError):  # Perhaps it needs Pointcept, whose bare clone only our host can import.
            import_module(HOST)
        import_module(name)
