"""DM3D: a deformable Mamba network for point clouds, as a plugin for Pointcept."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .models import accelerate, build_model, load
    from .prediction import embed, predict

__version__ = "0.2.0"
__all__ = ["accelerate", "build_model", "embed", "load", "predict"]

# Resolved on first use, so that `dm3d --help` does not wait for torch.
_HOMES = {
    "accelerate": ".models",
    "build_model": ".models",
    "embed": ".prediction",
    "load": ".models",
    "predict": ".prediction",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
