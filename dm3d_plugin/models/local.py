"""Local: the block's first step, which mixes each token with its nearest neighbours in space."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..ops.backend import at_least_float32
from .geometry import Geometry


class Local(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(2 * channels))
        self.beta = nn.Parameter(torch.zeros(2 * channels))
        self.norm = nn.LayerNorm(2 * channels)
        self.proj = nn.Linear(2 * channels, channels)

    def forward(self, h: Tensor, geometry: Geometry) -> Tensor:
        """[T, C] from the normalised tokens `h` [T, C]. A class token passes unchanged."""
        differences = at_least_float32(ops.gather(h, geometry.nearest) - h[:, None])
        variance = geometry.packing.reduce(lambda cloud: cloud[:, geometry.first :].var((1, 2, 3)), differences)
        # The floor keeps the root's gradient finite where all of a cloud's tokens are equal.
        scale = geometry.packing.spread(1 / (variance.clamp(min=1e-20).sqrt() + 1e-5))
        pooled = ops.softmax_pool(h, geometry.nearest, geometry.closeness, scale, self.alpha, self.beta)
        mixed = F.silu(self.proj(self.norm(pooled)))
        return torch.where(geometry.is_point, mixed, h) if geometry.first else mixed
