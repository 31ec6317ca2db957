"""DGCNN (Wang et al. 2019) in plain PyTorch: the usual baseline for objects, which runs on any device."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from ..models.inputs import InputDict, read_coord
from ..models.registry import register

WIDTHS, EMBEDDING = (3, 64, 64, 128, 256), 1024


def _layer(in_channels: int, channels: int) -> nn.Module:
    return nn.Sequential(nn.Linear(in_channels, channels, bias=False), nn.BatchNorm1d(channels), nn.LeakyReLU(0.2))


@register("DM3DBaselineDGCNN")
class DGCNN(nn.Module):
    """The classifier's backbone, at its published size: [B, 2048] for each cloud."""

    out_channels = 2 * EMBEDDING

    def __init__(self, neighbours: int = 20) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.edge_convs = nn.ModuleList(_layer(2 * narrow, wide) for narrow, wide in pairwise(WIDTHS))
        self.embedding = _layer(sum(WIDTHS[1:]), EMBEDDING)

    def forward(self, batch: InputDict) -> Tensor:
        x, packing = read_coord(batch)
        levels = []
        for edge_conv in self.edge_convs:
            index = packing.map(self._nearest, x.detach()) + packing.broadcast(packing.starts)[:, None]
            own = x[:, None].expand(-1, index.shape[1], -1)
            edges = torch.cat([x.index_select(0, index.flatten()).view_as(own) - own, own], 2)
            x = edge_conv(edges.flatten(0, 1)).unflatten(0, index.shape).max(1).values
            levels.append(x)
        embedded = self.embedding(torch.cat(levels, 1))
        return packing.reduce(lambda cloud: torch.cat([cloud.max(1).values, cloud.mean(1)], 1), embedded)

    def _nearest(self, x: Tensor) -> Tensor:
        """[b, n, k] by the distances between the features `x` [b, n, C]."""
        nearness = 2 * x @ x.mT - x.square().sum(2)[:, None]
        return nearness.topk(min(self.neighbours, x.shape[1]), dim=2).indices
