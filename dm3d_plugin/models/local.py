"""Local: the block's first step, which mixes each token with its nearest neighbours in space."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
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

        def inverse_spread(moments: Tensor) -> Tensor:
            """Of all of a cloud's differences. A class token's are zero, and are not counted."""
            points = moments.shape[1] - geometry.first
            (mean, square), count = moments.sum(1).unbind(1), points * geometry.closeness.shape[1] * h.shape[1]
            variance = (square - mean * mean / points) * (count / points / max(count - 1, 1))
            # Where all tokens are equal but for rounding, 1 / 1e-5 would only blow up that and the gradient.
            return (variance > 1e-10) / (variance.clamp(min=1e-10).sqrt() + 1e-5)

        packing = geometry.packing
        scale = packing.broadcast(packing.reduce(inverse_spread, ops.difference_moments(h, geometry.nearest)))
        pooled = ops.softmax_pool(h, geometry.nearest, geometry.closeness, scale, self.alpha, self.beta)
        mixed = F.silu(self.proj(self.norm(pooled)))
        return torch.where(geometry.is_point, mixed, h) if geometry.first else mixed
