"""Building modules from Pointcept-style configs: `dict(type=NAME, **arguments)`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ..errors import InputError

Config = Mapping[str, Any]
Choice = str | Config  # a name, or a config if it has arguments
Built = TypeVar("Built")

MODELS: dict[str, type] = {}
# Each returns what a config describes, or None if it does not know the type. The host adds Pointcept's registries.
foreign_builders: list[Callable[[Config], Any | None]] = []


def register(name: str | None = None) -> Callable[[type[Built]], type[Built]]:
    def add(model: type[Built]) -> type[Built]:
        MODELS[name or model.__name__] = model
        return model

    return add


def construct(kind: Callable[..., Built], arguments: Config, name: str, **defaults: Any) -> Built:
    """Call `kind` with `arguments`, and with those of the `defaults` that it takes."""
    signature = inspect.signature(kind)
    merged = {key: value for key, value in defaults.items() if key in signature.parameters} | dict(arguments)
    try:
        signature.bind(**merged)
    except TypeError as error:
        raise InputError(f"{name}: {error}. It takes {', '.join(signature.parameters) or 'nothing'}.") from None
    return kind(**merged)


def choose(kinds: Mapping[str, Any], choice: Choice, role: str, **defaults: Any) -> Any:
    """Build the one of `kinds` that `choice` names."""
    arguments = dict(choice) if isinstance(choice, Mapping) else {"type": choice}
    name = str(arguments.pop("type", None))
    if name not in kinds:
        raise InputError(f"Unknown {role} {name!r}; choose one of {', '.join(kinds)}.")
    return construct(kinds[name], arguments, f"The {role} {name}", **defaults)


def build_foreign(config: Config) -> Any | None:
    return next((built for build in foreign_builders if (built := build(config)) is not None), None)


def build_model(config: Config, **defaults: Any) -> Any:
    """Build a task model, backbone, head or block. With the host imported, Pointcept's own are found too."""
    if config.get("type") not in MODELS and (built := build_foreign(config)) is not None:
        return built
    return choose(MODELS, config, "model type", **defaults)
