"""The parts of the scene backbone. They read a grid only through the tensors of its `Level`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import ops
from ..ops import Neighbours, Packing
from ..ops.grid import cell_max, cell_mean
from ..ops.grid_geometry import SHAPE_CHANNELS
from .geometry import Geometry
from .pyramid import BatchNorm, NeighbourLayer, NeighbourPooling


@dataclass(frozen=True, eq=False)
class Route:
    """One way through a grid's cells."""

    rows: Tensor  # [T] the cells, in scan order
    back: Tensor  # [T] each cell's position in that order
    geometry: Geometry


class Level:
    """A grid of T cells, whose M members are the points or the next finer cells. Its `tables` are some of:

    - `coord` [T, 3] in cells; `owner` [M], `member_vectors` [M, 3] and `cells` [T, 3], as in a `Grid`;
    - for convolutions, `adjacent` [T, 27];
    - for neighbour layers, `neighbours` [T, k], `shapes` [T, 11] and, but on the finest grid, `members` [T, m];
    - for blocks, `nearest` [T, k] and, for each order, `order_NAME` [T];
    - on the finest grid, the points' `heights` [M, h].
    """

    def __init__(self, tables: Mapping[str, Tensor], packing: Packing, window_radius: int) -> None:
        self.tables, self.packing, self.window_radius = tables, packing, window_radius
        self.coord, self.owner = tables["coord"], tables["owner"]
        self.routes: dict[str, Route] = {}

    @cached_property
    def neighbours(self) -> Neighbours:
        return Neighbours.of(self.tables["neighbours"], self.packing)

    def route(self, order: str) -> Route:
        """Made on first use, for the encoder and the decoder."""
        if order not in self.routes:
            rows = self.tables[f"order_{order}"]
            back = torch.empty_like(rows).scatter(0, rows, torch.arange(rows.shape[0], device=rows.device))
            nearest = back[self.tables["nearest"][rows]]
            geometry = Geometry.from_neighbours(self.coord[rows], self.packing, nearest, nearest, self.window_radius)
            self.routes[order] = Route(rows, back, geometry)
        return self.routes[order]


class GridPooling(nn.Module):
    """From a grid's members [M, in_channels] to its cells [T, channels]."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.proj, self.norm = nn.Linear(in_channels, channels), nn.LayerNorm(channels)
        self.position = nn.Linear(3, channels, bias=False)

    def forward(self, x: Tensor, level: Level) -> Tensor:
        members = self.proj(x) + self.position(level.tables["member_vectors"].to(self.position.weight.dtype))
        return F.gelu(self.norm(cell_max(members, level.owner, level.coord.shape[0])))


class PointEmbedding(nn.Module):
    """For neighbour layers: from the points' inputs [N, in_channels] to the finest cells [T, channels]."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.proj, self.norm = nn.Linear(in_channels + SHAPE_CHANNELS, channels, bias=False), BatchNorm(channels)

    def forward(self, x: Tensor, level: Level) -> Tensor:
        means = cell_mean(x, level.owner, level.coord.shape[0])
        return self.norm(self.proj(torch.cat([means, level.tables["shapes"].to(x.dtype)], 1)))


class CellPooling(nn.Module):
    """For neighbour layers: from the finer cells [M, in_channels] to a grid's own [T, channels]."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.pool, self.shape = NeighbourPooling(in_channels, channels), nn.Linear(SHAPE_CHANNELS, channels, bias=False)

    def forward(self, x: Tensor, level: Level) -> Tensor:
        members = Neighbours.of(level.tables["members"], level.packing, x.shape[0])
        return self.pool(x, members) + self.shape(level.tables["shapes"].to(self.shape.weight.dtype))


class GridUnpooling(nn.Module):
    """From a grid's cells [T, in_channels] and its members' `skip` [M, skip_channels] to [M, channels]."""

    def __init__(self, in_channels: int, skip_channels: int, channels: int, batch_norm: bool = False) -> None:
        super().__init__()
        self.proj, self.skip_proj = nn.Linear(in_channels, channels), nn.Linear(skip_channels, channels, bias=False)
        self.norm = BatchNorm(channels) if batch_norm else nn.LayerNorm(channels)

    def forward(self, x: Tensor, skip: Tensor, level: Level) -> Tensor:
        return ops.gelu(self.norm(self.proj(x).index_select(0, level.owner) + self.skip_proj(skip)))


class GridConv(nn.Module):
    """A residual convolution over adjacent cells. It is the blocks' position encoding, and needs no origin."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        bound = (9 * channels) ** -0.5  # a surface fills about 9 of the 27 cells
        self.weight = nn.Parameter(torch.empty(27, channels, channels).uniform_(-bound, bound))
        self.norm, self.proj = nn.LayerNorm(channels), nn.Linear(channels, channels)

    def forward(self, x: Tensor, adjacent: Tensor) -> Tensor:
        return x + self.proj(F.gelu(self.norm(ops.grid_conv(x, self.weight, adjacent))))


class Stage(nn.Module):
    """The work on one grid: local layers, and then blocks, each along the route that `orders` names for it."""

    def __init__(
        self, layers: Sequence[nn.Module], blocks: nn.ModuleList, orders: Sequence[str], recompute: bool
    ) -> None:
        super().__init__()
        self.convs, self.blocks, self.orders, self.recompute = nn.ModuleList(layers), blocks, list(orders), recompute

    def forward(self, x: Tensor, level: Level) -> Tensor:
        for layer in self.convs:
            if isinstance(layer, NeighbourLayer):  # never recomputed, which would update its BatchNorms twice
                x = layer(x, level.coord.to(layer.proj.weight.dtype), level.neighbours)
            else:
                x = self.call(layer, x, level.tables["adjacent"])
        for block, order in zip(self.blocks, self.orders, strict=True):
            route = level.route(order)
            x = self.call(block, x.index_select(0, route.rows), route.geometry).index_select(0, route.back)
        return x

    def call(self, layer: nn.Module, *inputs: Any) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)
