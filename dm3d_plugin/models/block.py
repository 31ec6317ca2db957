"""The Deformable Mamba Block, for objects and for scenes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..building import Choice, choose
from ..errors import InputError
from ..ops.backend import autocast_down, use_cpu_loops
from .attention import AttentionMixer
from .deformation import Deformation
from .fusion import FUSIONS
from .geometry import Geometry
from .layers import DropPath
from .local import Local
from .registry import register
from .state_space import CausalPath, DeformablePath, scan_paths

PATHS = ("forward", "channel", "deformable")


def _repeat_channels(x: Tensor, times: int) -> Tensor:
    if times > 1 and use_cpu_loops(x):  # where the gradient of `expand`, a sum of so few, is slow
        return torch.stack([x] * times, 2).flatten(1)
    return x[..., None].expand(-1, -1, times).flatten(1)


class Mixer(nn.Module):
    """Scans the tokens along up to three paths, and fuses the results."""

    def __init__(
        self, channels: int, inner: int, states: int, paths: Sequence[str], deformation: Deformation, fusion: Choice
    ) -> None:
        super().__init__()
        if not paths or set(paths) - set(PATHS):
            raise InputError(f"paths is {paths!r}; list one or more of {', '.join(PATHS)}.")
        rank, self.expansion = math.ceil(channels / 16), inner // channels
        self.window_radius = deformation.reordering.window_radius if deformation.reordering else 0
        self.in_proj = nn.Linear(channels, 2 * inner, bias=False) if set(paths) != {"deformable"} else None
        self.forward_path = CausalPath(inner, rank, states) if "forward" in paths else None
        self.channel_path = CausalPath(inner, rank, states) if "channel" in paths else None
        self.deformable_path = DeformablePath(inner, rank, states) if "deformable" in paths else None
        self.deformation = deformation if "deformable" in paths else None
        self.fusion = choose(FUSIONS, fusion, "fusion", channels=channels, inner=inner, paths=len(set(paths)))

    def forward(self, h: Tensor, geometry: Geometry) -> Tensor:
        """[T, C] from the normalised tokens `h` [T, C]."""
        inputs, gates, gain = [], [], None
        if self.in_proj is not None:
            a, z = self.in_proj(h).chunk(2, 1)
            for path, source, gate in (self.forward_path, a, z), (self.channel_path, z, a):
                if path is not None:
                    inputs.append(source)
                    gates.append(gate)
        if self.deformation is not None:
            deformed = self.deformation(h, geometry)
            inputs.append(_repeat_channels(deformed.features, self.expansion))
            gain = deformed.gain
        paths = [path for path in (self.forward_path, self.channel_path, self.deformable_path) if path is not None]
        return self.fusion(scan_paths(paths, inputs, gain, geometry.packing), gates, geometry.packing)


MIXERS: dict[str, Callable[..., nn.Module]] = {"mamba": Mixer, "attention": AttentionMixer}


@register()
class DeformableMambaBlock(nn.Module):
    """Local and the mixer, each in a residual branch. docs/model.md lists the choices for each part.

    Args:
        channels: the tokens' width.
        drop_path: the probability that a cloud skips a branch in training.
        mixer: "mamba", "attention" or a registered one. Only "mamba" reads the other options.
        states, expansion: the scans' state size, and their width over `channels`.
        squeeze_channels: the narrowest layer of the offset network.
        paths: which of the three scans run.
        resampling, reordering, gain: how the deformable path moves its tokens, and scales its delta.
        fusion: how the paths are merged.
    """

    compilable = ("forward",)

    def __init__(
        self,
        channels: int,
        drop_path: float = 0.0,
        states: int = 16,
        expansion: int = 2,
        squeeze_channels: int | None = None,
        paths: Sequence[str] = PATHS,
        resampling: Choice = "ball",
        reordering: Choice = "window",
        gain: Choice = "continuity",
        fusion: Choice = "gated",
        mixer: Choice = "mamba",
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"channels": channels}
        if (mixer.get("type") if isinstance(mixer, Mapping) else mixer) == "mamba":
            deformation = Deformation(channels, squeeze_channels, resampling, reordering, gain)
            options.update(inner=expansion * channels, states=states, paths=paths)
            options.update(deformation=deformation, fusion=fusion)
        self.local_norm, self.local = nn.LayerNorm(channels), Local(channels)
        self.mixer_norm = nn.LayerNorm(channels)
        self.mixer = choose(MIXERS, mixer, "mixer", **options)
        self.window_radius: int = getattr(self.mixer, "window_radius", 0)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, geometry: Geometry, position: Tensor | None = None) -> Tensor:
        """[T, C] from packed tokens `x` [T, C] in scan order. Their `position` embedding [T, C] is added first."""
        if position is not None:
            x = x + position
        x = x + self.drop_path(self.local(autocast_down(self.local_norm(x)), geometry), geometry.packing)
        return x + self.drop_path(self.mixer(autocast_down(self.mixer_norm(x)), geometry), geometry.packing)


BLOCKS: dict[str, Callable[..., nn.Module]] = {"deformable": DeformableMambaBlock}
