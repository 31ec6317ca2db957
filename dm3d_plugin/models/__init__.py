"""The layers, backbones, heads and task models, as plain torch modules. Importing this fills `MODELS`."""

from . import autoencoder, backbone, heads, scene_backbone, segmentor, tasks  # noqa: F401
from .acceleration import accelerate
from .block import DeformableMambaBlock
from .geometry import Geometry
from .registry import MODELS, build_model
from .state_space import is_decayed
from .weights import load

__all__ = ["MODELS", "DeformableMambaBlock", "Geometry", "accelerate", "build_model", "is_decayed", "load"]
