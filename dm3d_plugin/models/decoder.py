"""From the tokens of an object back to features for all of its points."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..ops import Neighbours
from ..ops.backend import at_least_float32, autocast_down
from .embedding import fourier_features
from .inputs import Clouds
from .layers import DenseLayer

TOKEN_SPACING = 0.2  # roughly, on an object in the unit sphere


class Link(NamedTuple):
    """How the points of a fine level read those of a coarse one."""

    neighbours: Neighbours
    weight: Tensor  # [n, k] proportional to 1 / distance²

    @staticmethod
    def between(fine: Clouds, coarse: Clouds, count: int) -> "Link":
        index = ops.nearest_neighbours(fine.coord, fine.packing, coarse.coord, coarse.packing, count)
        squared = (coarse.coord[index] - fine.coord[:, None]).square().sum(2)
        weight = torch.softmax(-(squared + 1e-8).log(), 1)
        return Link(Neighbours.of(index, fine.packing, len(coarse.coord)), weight)


class Up(nn.Module):
    """Interpolates coarse features at finer points, and mixes them with what is known there."""

    compilable = ("forward",)

    def __init__(self, skip_channels: int, channels: int, hidden: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(DenseLayer(skip_channels + channels, hidden), DenseLayer(hidden, channels))

    def forward(self, coarse: Tensor, link: Link, skip: Tensor) -> Tensor:
        interpolated = ops.weighted_gather(autocast_down(coarse), link.neighbours, link.weight)
        return self.mlp(torch.cat([skip.to(interpolated.dtype), interpolated], 1))


class EdgeConv(nn.Module):
    """The maximum over neighbours j of a layer on [f_j - f_i, f_i], normalised over each cloud in four groups."""

    compilable = ("forward",)

    def __init__(self, source_channels: int, out_channels: int) -> None:
        super().__init__()
        self.proj = nn.Linear(2 * source_channels, out_channels, bias=False)
        self.norm = nn.GroupNorm(4, out_channels)

    def forward(self, source: Tensor, own: Tensor, neighbours: Neighbours, clouds: int) -> Tensor:
        # The layer is linear, so it is applied once a point rather than once an edge.
        for_difference, for_own = self.proj.weight.chunk(2, 1)
        edges = ops.gather(F.linear(source, for_difference), neighbours)
        edges = at_least_float32(edges) + F.linear(own, for_own - for_difference)[:, None]
        # GroupNorm by hand, which keeps the channels last.
        grouped = edges.view(clouds, -1, self.norm.num_groups, edges.shape[2] // self.norm.num_groups)
        centred = grouped - grouped.mean((1, 3), keepdim=True)
        normalised = centred * (centred.square().mean((1, 3), keepdim=True) + self.norm.eps).rsqrt()
        return F.leaky_relu(
            ops.group_max(torch.addcmul(self.norm.bias, normalised.view_as(edges), self.norm.weight)), 0.2
        )


class Refinement(nn.Module):
    """One level of the decoder: Up from the tokens, then Edge from the level below and among its own points."""

    def __init__(self, channels: int, hidden: int, edge_channels: int) -> None:
        super().__init__()
        self.up = Up(3, channels, hidden)
        self.from_coarse, self.among_fine = EdgeConv(channels, edge_channels), EdgeConv(edge_channels, channels)

    def forward(self, tokens: Tensor, coarse: Tensor, coord: Tensor, links: Sequence[Link], clouds: int) -> Tensor:
        to_tokens, to_coarse, to_self = links
        fine = self.from_coarse(coarse, self.up(tokens, to_tokens, coord), to_coarse.neighbours, clouds)
        return self.among_fine(fine, fine, to_self.neighbours, clouds)


class EdgeDecoder(nn.Module):
    """The paper's: through ever finer levels of points."""

    def __init__(
        self,
        channels: int,
        skip_channels: int,
        levels: Sequence[int] = (256, 512),
        up_ratio: int = 4,
        edge_channels: int = 512,
    ) -> None:
        super().__init__()
        self.levels = tuple(levels)
        self.refinements = nn.ModuleList(Refinement(channels, up_ratio * channels, edge_channels) for _ in levels)
        self.up = Up(skip_channels, channels, up_ratio * channels)

    def forward(
        self,
        features: Sequence[Tensor],  # [B * G, C] from the last block, then from one earlier block for each level
        centres: Clouds,
        levels: Sequence[Clouds],
        points: Clouds,
        skip: Tensor,  # [N, skip_channels]
    ) -> Tensor:
        """[N, C]"""
        x, below = features[0], centres
        for refine, tokens, level in zip(self.refinements, features[1:], levels, strict=True):
            links = Link.between(level, centres, 3), Link.between(level, below, 4), Link.between(level, level, 4)
            x, below = refine(tokens, x, level.coord, links, level.packing.count), level
        return self.up(x, Link.between(points, below, 3), skip)


class QueryDecoder(nn.Module):
    """Each point asks its three nearest tokens what lies at its offset from them, and is told of the whole cloud."""

    levels = ()
    compilable = ("decode",)

    def __init__(self, channels: int, skip_channels: int, frequencies: int, hidden_channels: int = 256) -> None:
        super().__init__()
        self.frequencies = frequencies
        self.token, self.offset = nn.Linear(channels, hidden_channels), nn.Linear(3, hidden_channels, bias=False)
        self.cloud = nn.Linear(channels, hidden_channels)
        self.point = nn.Linear(skip_channels + 6 * frequencies, hidden_channels)
        self.norm, self.out = nn.BatchNorm1d(hidden_channels), DenseLayer(hidden_channels, channels)

    def forward(
        self, features: Sequence[Tensor], centres: Clouds, levels: Sequence[Clouds], points: Clouds, skip: Tensor
    ) -> Tensor:
        """As `EdgeDecoder`'s."""
        return self.decode(features[0], centres, points, Link.between(points, centres, 3), skip)

    def decode(self, tokens: Tensor, centres: Clouds, points: Clouds, link: Link, skip: Tensor) -> Tensor:
        offsets = (points.coord[:, None] - centres.coord[link.neighbours.index]) / TOKEN_SPACING  # [N, 3, 3]
        messages = F.relu(ops.gather(self.token(tokens), link.neighbours) + self.offset(offsets))
        whole = centres.packing.reduce(lambda cloud: cloud.max(1).values + cloud.mean(1), tokens)
        own = self.point(torch.cat([skip, fourier_features(points.coord, self.frequencies)], 1))
        hidden = (messages * link.weight[..., None]).sum(1) + points.packing.broadcast(self.cloud(whole)) + own
        return self.out(F.relu(self.norm(hidden)))


DECODERS = {"edge": EdgeDecoder, "query": QueryDecoder}
