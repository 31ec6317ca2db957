"""The models that configs can name."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..building import Built, Spec, choose

MODELS: dict[str, type] = {}
# Each returns what a config describes, or None if it does not know the type. The host adds Pointcept's registries.
foreign_builders: list[Callable[[Spec], Any | None]] = []
# How the names of models start that only make layers. Some others of Pointcept's unpickle files, or fetch code.
VETTED = ("DM3D", "DefaultClassifier", "DefaultSegmentor", "PT-v", "PointTransformer-", "LitePT-", "SpUNet", "MinkUNet",
          "SPVCNN", "OACNNs", "OctFormer-", "ST-v", "Swin3D-")  # fmt: skip
FETCHING = "DM3DPPT-v1m1"  # which downloads CLIP


def register(name: str | None = None) -> Callable[[type[Built]], type[Built]]:
    def add(model: type[Built]) -> type[Built]:
        MODELS[name or model.__name__] = model
        return model

    return add


def build_foreign(config: Spec) -> Any | None:
    return next((built for build in foreign_builders if (built := build(config)) is not None), None)


def build_model(config: Spec, **defaults: Any) -> Any:
    """Build a task model, backbone, head or block. With the host imported, Pointcept's own are found too."""
    if config.get("type") not in MODELS and (built := build_foreign(config)) is not None:
        return built
    return choose(MODELS, config, "model type", **defaults)


def unvetted_types(config: Any) -> Iterator[str]:
    """The types in a model's config that a weights file may not ask for. Those in lower case are a block's parts."""
    if isinstance(config, Mapping):
        name = str(config.get("type", "DM3D"))
        if name.startswith(FETCHING) or not (name.islower() or name.startswith(VETTED)):
            yield name
        config = list(config.values())
    for item in config if isinstance(config, list) else ():
        yield from unvetted_types(item)
