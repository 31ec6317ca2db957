"""From the tokens of an object back to features for all of its points."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..ops import Neighbours
from ..ops.backend import at_least_float32, autocast_down
from .embedding import fourier_features
from .inputs import Clouds
from .layers import DenseLayer, max_plus_mean
from .pyramid import BatchNorm

TOKEN_SPACING = 0.2  # roughly, on an object in the unit sphere
SMOOTHING = 0.25


class Link(NamedTuple):
    """How the points of a fine level read those of a coarse one."""

    neighbours: Neighbours
    weight: Tensor  # [n, k] proportional to 1 / distance²

    @staticmethod
    def between(fine: Clouds, coarse: Clouds, count: int, smoothing: float = 0.0) -> "Link":
        """`smoothing` adds that fraction of their mean to the squared distances, so that no one point takes all."""
        index = ops.nearest_neighbours(fine.coord, fine.packing, coarse.coord, coarse.packing, count)
        squared = (ops.gather(coarse.coord, Neighbours(index)) - fine.coord[:, None]).square().sum(2)
        if smoothing:
            squared = squared + smoothing * squared.mean(1, keepdim=True)
        closeness = (squared + 1e-8).reciprocal()
        weight = closeness / closeness.sum(1, keepdim=True)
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
        self.levels, self.out_channels = tuple(levels), channels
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
        self.frequencies, self.out_channels = frequencies, channels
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
        whole = centres.packing.reduce(max_plus_mean, tokens)
        own = self.point(torch.cat([skip, fourier_features(points.coord, self.frequencies)], 1))
        hidden = (messages * link.weight[..., None]).sum(1) + points.packing.broadcast(self.cloud(whole)) + own
        return self.out(F.relu(self.norm(hidden)))


class PyramidDecoder(nn.Module):
    """Projects every level to one width, and adds them from coarse to fine. The last step reaches all the points."""

    levels = ()
    compilable = ("decode",)

    def __init__(
        self,
        channels: int,
        skip_channels: int,
        frequencies: int,
        level_channels: Sequence[int],  # the embedding's
        hidden_channels: int = 64,
    ) -> None:
        super().__init__()
        self.frequencies, self.out_channels = frequencies, hidden_channels
        self.token, self.cloud = (nn.Linear(channels, hidden_channels, bias=False) for _ in range(2))
        self.laterals = nn.ModuleList(
            nn.Sequential(BatchNorm(width), nn.Linear(width, hidden_channels, bias=False)) for width in level_channels
        )
        self.point = nn.Linear(skip_channels + 6 * frequencies + 3, hidden_channels, bias=False)
        self.norm = BatchNorm(hidden_channels)

    def forward(
        self, features: Sequence[Tensor], centres: Clouds, levels: Sequence[Clouds], points: Clouds, skip: Tensor
    ) -> Tensor:
        """As `EdgeDecoder`'s. The `levels` are the embedding's, from fine to coarse, with their features as `extra`."""
        links = [Link.between(fine, coarse, 3, SMOOTHING) for fine, coarse in pairwise([points, *levels, centres])]
        return self.decode(features[0], centres, levels, points, links, skip)

    def decode(
        self,
        tokens: Tensor,
        centres: Clouds,
        levels: Sequence[Clouds],
        points: Clouds,
        links: Sequence[Link],
        skip: Tensor,
    ) -> Tensor:
        y = self.token(tokens) + centres.packing.broadcast(self.cloud(centres.packing.reduce(max_plus_mean, tokens)))
        for layers, level, link in reversed(list(zip(self.laterals, levels, links[1:], strict=True))):
            norm, lateral = layers.children()
            y = lateral(ops.batch_norm(level.extra, norm)) + ops.weighted_gather(y, *link)
        finest = levels[0] if levels else centres
        offset = (points.coord - ops.weighted_gather(finest.coord, *links[0])) / TOKEN_SPACING
        own = self.point(torch.cat([skip, fourier_features(points.coord, self.frequencies), offset], 1))
        return ops.batch_norm(own + ops.weighted_gather(y, *links[0]), self.norm, relu=True)


DECODERS = {"edge": EdgeDecoder, "query": QueryDecoder, "pyramid": PyramidDecoder}
