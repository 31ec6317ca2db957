"""The layers, backbones, heads and task models, as plain torch modules. Importing this fills `MODELS`."""

from . import autoencoder, backbone, heads, segmentor, tasks  # noqa: F401
from .acceleration import accelerate
from .block import DeformableMambaBlock
from .geometry import Geometry
from .registry import MODELS, build_model
from .scene_backbone import SceneBackbone
from .state_space import is_decayed
from .weights import load

__all__ = [
    "MODELS",
    "DeformableMambaBlock",
    "Geometry",
    "SceneBackbone",
    "accelerate",
    "build_model",
    "is_decayed",
    "load",
]
