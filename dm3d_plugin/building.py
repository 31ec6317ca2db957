"""Builds objects from Pointcept-style configs: `dict(type=NAME, **arguments)`."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .errors import InputError

Spec = Mapping[str, Any]
Choice = str | Spec  # a name, or a config if it has arguments
Built = TypeVar("Built")
OWN_PART = "For a part of your own, give a config whose custom_imports names the module that registers it."
HOSTED_ROLES = ("model type", "loss", "transform", "data set", "optimizer", "scheduler")  # Pointcept has more of these
EXTENSIBLE_ROLES = (
    "mixer",
    "block",
    "fusion",
    "resampling",
    "reordering",
    "decoder",
    "loss",
    "augmentation",
    "data set",
)


def construct(kind: Callable[..., Built], arguments: Spec, name: str, **defaults: Any) -> Built:
    """Call `kind` with `arguments`, and with those of the `defaults` that it takes. Messages call it `name`."""
    _check_options(kind, arguments, name)
    accepted = inspect.signature(kind).parameters
    try:
        return kind(**{key: value for key, value in defaults.items() if key in accepted} | dict(arguments))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} cannot be built from {dict(arguments)}: {error}") from error


def choose(kinds: Mapping[str, Any], choice: Choice, role: str, **defaults: Any) -> Any:
    """Build the one of `kinds` that `choice` names."""
    return construct(*_look_up(kinds, choice, role), **defaults)


def check_choice(kinds: Mapping[str, Any], choice: Choice, role: str) -> None:
    """Refuse an unknown type or option, without building anything."""
    _check_options(*_look_up(kinds, choice, role))


def _look_up(kinds: Mapping[str, Any], choice: Choice, role: str) -> tuple[Callable[..., Any], Spec, str]:
    arguments = dict(choice) if isinstance(choice, Mapping) else {"type": choice}
    name = str(arguments.pop("type", None))
    if name not in kinds:
        raise InputError(f"Unknown {role} {name!r}; choose one of {', '.join(kinds)}.{_advice(role, name)}")
    return kinds[name], arguments, f"{role} {name}"


def _advice(role: str, name: str) -> str:
    advice = f" {OWN_PART}" if role in EXTENSIBLE_ROLES else ""
    if not name[:1].isupper() or name.startswith("DM3D"):
        return advice
    if role == "augmentation":
        return f"{advice} Pointcept's transforms belong in a split's `transform` list."
    if role in HOSTED_ROLES and not sys.modules.get("dm3d_plugin.host"):
        return f"{advice} Pointcept's own classes need --engine pointcept."
    return advice


def _check_options(kind: Callable[..., Any], arguments: Spec, name: str) -> None:
    accepted = inspect.signature(kind).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in accepted.values())
    if not takes_any and (unknown := [key for key in arguments if key not in accepted]):
        raise InputError(f"The {name} has no option {unknown[0]!r}. It takes: {', '.join(accepted) or 'none'}.")


def require_count(name: str, value: object, least: int = 1) -> int:
    """Return `value` if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return value
