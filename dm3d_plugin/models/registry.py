"""The models that configs can name."""

from collections.abc import Callable
from typing import Any

from ..building import Built, Config, choose

MODELS: dict[str, type] = {}
# Each returns what a config describes, or None if it does not know the type. The host adds Pointcept's registries.
foreign_builders: list[Callable[[Config], Any | None]] = []


def register(name: str | None = None) -> Callable[[type[Built]], type[Built]]:
    def add(model: type[Built]) -> type[Built]:
        MODELS[name or model.__name__] = model
        return model

    return add


def build_foreign(config: Config) -> Any | None:
    return next((built for build in foreign_builders if (built := build(config)) is not None), None)


def build_model(config: Config, **defaults: Any) -> Any:
    """Build a task model, backbone, head or block. With the host imported, Pointcept's own are found too."""
    if config.get("type") not in MODELS and (built := build_foreign(config)) is not None:
        return built
    return choose(MODELS, config, "model type", **defaults)
