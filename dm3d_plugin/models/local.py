"""Local: the block's first step, which mixes each token with its nearest neighbours in space."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.pooling import normalised_pool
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
        neighbours, closeness = geometry.nearest, geometry.closeness
        pooled = normalised_pool(h, neighbours, closeness, self.alpha, self.beta, geometry.packing, geometry.first)
        mixed = F.silu(self.proj(self.norm(pooled)))
        return torch.where(geometry.is_point, mixed, h) if geometry.first else mixed
