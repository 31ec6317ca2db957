"""DM3D: a deformable Mamba network for point clouds, as a plugin for Pointcept."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .extensions import (
        register_augmentation,
        register_block,
        register_decoder,
        register_fusion,
        register_loss,
        register_mixer,
        register_order,
        register_reader,
        register_reordering,
        register_resampling,
    )
    from .models import accelerate, build_model, load
    from .prediction import embed, predict

__version__ = "0.3.0"
__all__ = [
    "accelerate",
    "build_model",
    "embed",
    "load",
    "predict",
    "register_augmentation",
    "register_block",
    "register_decoder",
    "register_fusion",
    "register_loss",
    "register_mixer",
    "register_order",
    "register_reader",
    "register_reordering",
    "register_resampling",
]

# Resolved on first use, so that `dm3d --help` does not wait for torch.
_HOMES = {
    "accelerate": ".models",
    "build_model": ".models",
    "embed": ".prediction",
    "load": ".models",
    "predict": ".prediction",
    **{name: ".extensions" for name in __all__ if name.startswith("register_")},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
