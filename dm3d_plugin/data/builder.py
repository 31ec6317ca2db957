"""Builds objects from Pointcept-style configs: dict(type=NAME, **arguments)."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..errors import InputError

T = TypeVar("T")


def check_config(table: Mapping[str, Callable[..., Any]], config: Mapping[str, Any], kind: str) -> None:
    """Refuse a type that `table` lacks, or a key that the type does not take. `kind` names it in the message."""
    name = str(config.get("type"))
    if name not in table:
        raise InputError(
            f"The {kind} {name!r} is not one of DM3D's ({', '.join(table)}). "
            "Pointcept's own classes need --engine pointcept."
        )
    accepted = inspect.signature(table[name]).parameters
    for key in config:
        if key != "type" and key not in accepted:
            raise InputError(f"The {kind} {name} has no option {key!r}. It takes: {', '.join(accepted) or 'none'}.")


def build_from(table: Mapping[str, Callable[..., T]], config: Mapping[str, Any], kind: str, **given: Any) -> T:
    """Call the entry of `table` that the config names, with the config's other keys and `given`."""
    check_config(table, config, kind)
    arguments = {key: value for key, value in config.items() if key != "type"}
    try:
        return table[config["type"]](**{**given, **arguments})
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"The {kind} {config['type']} cannot be built from {arguments}: {error}") from error


def require_count(name: str, value: object, least: int = 1) -> int:
    """Return `value` if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return value
