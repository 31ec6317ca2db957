"""Puts our models, transforms and schedule in Pointcept's registries, and lets our models build from those."""

from collections.abc import Mapping
from copy import deepcopy
from multiprocessing.reduction import ForkingPickler
from typing import Any

from pointcept.datasets.transform import TRANSFORMS as HOST_TRANSFORMS
from pointcept.models.builder import MODELS as HOST_MODELS
from pointcept.models.losses.builder import LOSSES as HOST_LOSSES
from pointcept.models.utils.structure import Point
from pointcept.utils.config import Config as HostConfig
from pointcept.utils.config import ConfigDict
from pointcept.utils.scheduler import SCHEDULERS as HOST_SCHEDULERS

from .. import extensions
from ..config.imports import import_custom
from ..data.transforms import TRANSFORMS
from ..errors import InputError
from ..models import MODELS
from ..models.criteria import LOSSES
from ..models.registry import foreign_builders
from ..models.scene_points import point_classes
from ..training.optimization import SCHEDULERS


def build_in(registry: Any, config: Mapping[str, Any], **given: Any) -> Any:
    """Build from one of Pointcept's registries. What is wrong with the config is reported as bad input."""
    arguments = ConfigDict(deepcopy(dict(config)))
    name = arguments.pop("type")
    if name not in registry.module_dict:
        raise InputError(f"{name!r} is not among Pointcept's {registry.name}, nor among DM3D's.")
    try:
        return registry.module_dict[name](**arguments, **given)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise InputError(f"{name} cannot be built from its config: {error}") from error


def _build_from_host(config: Mapping[str, Any]) -> Any | None:
    registry = next((each for each in (HOST_MODELS, HOST_LOSSES) if config.get("type") in each.module_dict), None)
    return None if registry is None else build_in(registry, config)


def _rebuild_config(state: Any) -> HostConfig:
    config = HostConfig.__new__(HostConfig)
    config.__setstate__(state)
    import_custom(config._cfg_dict)
    return config


def _register(registry: Any, entries: Mapping[str, Any]) -> None:
    for name, entry in entries.items():
        registry.register_module(name, module=entry)


def _register_losses() -> None:
    """Pointcept's models keep its own losses under its names. Ours are there as DM3D..., beside the user's."""
    for name in LOSSES.keys() - _THEIR_LOSSES:
        HOST_LOSSES.register_module(name, force=True, module=LOSSES[name])


_THEIR_LOSSES = set(HOST_LOSSES.module_dict)
_register_losses()
extensions.listeners.append(_register_losses)
point_classes.append(Point)
_register(HOST_MODELS, MODELS)
_register(HOST_TRANSFORMS, TRANSFORMS)
_register(HOST_SCHEDULERS, SCHEDULERS)
foreign_builders.append(_build_from_host)
# Pointcept's spawned ranks receive a config but never run its `custom_imports`. Unpickling it now does.
ForkingPickler.register(HostConfig, lambda config: (_rebuild_config, (config.__getstate__(),)))
