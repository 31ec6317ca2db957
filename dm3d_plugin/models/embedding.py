"""From points to tokens."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from .layers import dense_layer, largest


class PatchEmbedding(nn.Module):
    """A small PointNet over the points of each patch."""

    compilable = True

    def __init__(self, in_channels: int, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        narrow, middle, wide = widths
        self.lift = dense_layer(in_channels, narrow)
        self.point = nn.Linear(narrow, middle)
        self.join, self.join_norm = nn.Linear(2 * middle, wide), nn.BatchNorm1d(wide)
        self.out = nn.Linear(wide, channels)

    def forward(self, patches: Tensor) -> Tensor:
        """[G, C] from `patches` [G, K, in_channels]."""
        shape = patches.shape[:2]
        own = self.point(self.lift(patches.flatten(0, 1))).unflatten(0, shape)
        # `join` reads [the patch's maximum, the point's own feature]; the first half is the same for a whole patch.
        for_patch, for_point = self.join.weight.chunk(2, 1)
        joined = F.linear(own, for_point) + F.linear(largest(own), for_patch, self.join.bias)[:, None]
        return largest(self.out(F.relu(self.join_norm(joined.flatten(0, 1)), inplace=True)).unflatten(0, shape))


def position_embedding(channels: int, hidden: int = 128) -> nn.Sequential:
    return nn.Sequential(nn.Linear(3, hidden), nn.SiLU(), nn.Linear(hidden, channels))
