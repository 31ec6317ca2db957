"""The deformable scan: where each token moves in space and along the sequence, and what it finds there."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from ..building import Choice, choose
from ..ops.continuity import continuity_gain
from ..ops.differences import difference_context
from ..ops.offsets import predict_offsets
from .geometry import Geometry
from .layers import SequenceFilter
from .reordering import REORDERINGS
from .resampling import RESAMPLINGS


class Deformed(NamedTuple):
    features: Tensor  # [T, C] f″
    gain: Tensor | None  # [T, 1] on the scan's delta
    displacement: Tensor  # [T, 3] Δp
    shift: Tensor  # [T] Δt


class OffsetNetwork(nn.Module):
    def __init__(self, channels: int, squeeze_channels: int | None) -> None:
        super().__init__()
        semantic, hidden = max(4, channels // 16), max(1, channels // 4)
        squeezed = squeeze_channels or max(1, channels // 32)
        self.semantic_proj = nn.Linear(channels, semantic, bias=False)
        self.conv = SequenceFilter(channels + semantic, taps=5, causal=False)
        self.reduce = nn.Linear(channels + semantic, hidden)
        # Stored weights fix these keys.
        self.excite = nn.ModuleDict({"0": nn.Linear(hidden, squeezed), "2": nn.Linear(squeezed, hidden)})
        self.predict = nn.Linear(hidden, 4)

    def forward(self, f: Tensor, geometry: Geometry) -> Tensor:
        """[T, 4] offsets in (-1, 1), from the features `f` [T, C]."""
        packing = geometry.packing
        # A class token's row is zero, like the convolution's padding.
        context, contrast = difference_context(f, geometry.ball, geometry.is_point, own_weight=0.1)
        context = torch.cat([context, self.semantic_proj(contrast)], 1)
        context = ops.sequence_conv([context], [self.conv()], packing).squeeze(0)
        layers: tuple[Any, ...] = self.reduce, self.excite["0"], self.excite["2"], self.predict
        return predict_offsets(context, [(layer.weight, layer.bias) for layer in layers], packing, geometry.first)


class ContinuityGain(nn.Module):
    """CASU, Continuity-Aware State Update: the scan steps further where consecutive tokens lie further apart."""

    def forward(self, displacement: Tensor, geometry: Geometry) -> Tensor:
        """[T, 1] from Δp [T, 3]."""
        return continuity_gain(geometry.stride, displacement, geometry.follows_point)


GAINS = {"continuity": ContinuityGain, "off": lambda: None}


class Deformation(nn.Module):
    def __init__(
        self, channels: int, squeeze_channels: int | None, resampling: Choice, reordering: Choice, gain: Choice
    ) -> None:
        super().__init__()
        self.resampling = choose(RESAMPLINGS, resampling, "resampling")
        self.reordering = choose(REORDERINGS, reordering, "reordering")
        self.gain = choose(GAINS, gain, "gain")
        is_used = self.resampling or self.reordering or self.gain
        self.offsets = OffsetNetwork(channels, squeeze_channels) if is_used else None

    def forward(self, f: Tensor, geometry: Geometry) -> Deformed:
        offsets = self.offsets(f, geometry) if self.offsets else f.new_zeros(f.shape[0], 4)
        displacement, shift = offsets[:, :3], offsets[:, 3]
        if self.resampling:
            f = self.resampling(f, displacement, geometry)
        if self.reordering:
            shift = shift if self.reordering.reach == 1 else shift * self.reordering.reach
            f = self.reordering(f, shift, geometry)
        return Deformed(f, self.gain(displacement, geometry) if self.gain else None, displacement, shift)
