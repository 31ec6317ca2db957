"""From points to tokens."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from .layers import DenseLayer


class PatchEmbedding(nn.Module):
    """A small PointNet over the points of each patch."""

    compilable = ("forward",)

    def __init__(self, in_channels: int, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        narrow, middle, wide = widths
        self.lift = DenseLayer(in_channels, narrow)
        self.point = nn.Linear(narrow, middle)
        self.join, self.join_norm = nn.Linear(2 * middle, wide), nn.BatchNorm1d(wide)
        self.out = nn.Linear(wide, channels)

    def forward(self, patches: Tensor) -> Tensor:
        """[G, C] from `patches` [G, K, in_channels]."""
        lifted = self.lift(patches.flatten(0, 1)).unflatten(0, patches.shape[:2])
        # `join` reads [the patch's maximum of `point`, the point's own]. The first half is computed once a patch, and
        # the second folds into `point`. Biases are added once a patch too.
        top = ops.group_max(F.linear(lifted, self.point.weight)) + self.point.bias
        for_patch = self.join(torch.cat([top, self.point.bias.expand_as(top)], 1))
        for_point = F.linear(lifted, self.join.weight.chunk(2, 1)[1] @ self.point.weight)
        joined = ops.batch_norm_relu(for_point, for_patch, self.join_norm)
        return ops.group_max(F.linear(joined, self.out.weight)) + self.out.bias


def position_embedding(channels: int, frequencies: int = 0, hidden: int = 128) -> nn.Sequential:
    """It reads coordinates and their `fourier_features`."""
    return nn.Sequential(nn.Linear(3 + 6 * frequencies, hidden), nn.SiLU(), nn.Linear(hidden, channels))


def fourier_features(coord: Tensor, frequencies: int) -> Tensor:
    """[N, 6 * frequencies] sines and cosines of `coord` [N, 3], at wavelengths of 4, 2, 1, 1/2, ..."""
    rates = torch.pi / 2 * 2.0 ** torch.arange(frequencies, device=coord.device)
    angles = (coord[:, :, None] * rates).flatten(1)
    return torch.cat([angles.sin(), angles.cos()], 1)
