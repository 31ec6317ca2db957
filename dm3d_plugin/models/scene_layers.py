"""The parts of the scene backbone. They normalise each row alone, so a scene never depends on its batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .. import ops
from ..ops import Grid
from .geometry import Geometry


@dataclass(frozen=True, eq=False)
class Route:
    """One way through a grid's cells."""

    rows: Tensor  # [T] the cells, in scan order
    back: Tensor  # [T] each cell's place in that order
    geometry: Geometry


class Routes(dict[str, Route]):
    """A grid's routes by the name of their order. Each is made on first use, for the encoder and the decoder."""

    def __init__(self, grid: Grid, neighbours: int, window_radius: int) -> None:
        self.grid, self.neighbours, self.window_radius = grid, neighbours, window_radius
        self.nearest: Tensor | None = None

    def __missing__(self, order: str) -> Route:
        if self.nearest is None:
            self.nearest = self.grid.nearest(self.neighbours)
        rows = self.grid.order(order)
        back = torch.empty_like(rows).scatter_(0, rows, torch.arange(len(rows), device=rows.device))
        nearest = back[self.nearest[rows]]
        geometry = Geometry.from_neighbours(
            self.grid.coord[rows], self.grid.packing, nearest, nearest, self.window_radius
        )
        self[order] = Route(rows, back, geometry)
        return self[order]


class GridPooling(nn.Module):
    """From a grid's members [M, in_channels] to its cells [T, channels]."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.proj, self.norm = nn.Linear(in_channels, channels), nn.LayerNorm(channels)
        self.position = nn.Linear(3, channels, bias=False)

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        members = self.proj(x) + self.position(grid.member_vectors.to(self.position.weight.dtype))
        return F.gelu(self.norm(grid.pool(members)))


class GridUnpooling(nn.Module):
    """From a grid's cells [T, in_channels] and its members' `skip` [M, skip_channels] to [M, channels]."""

    def __init__(self, in_channels: int, skip_channels: int, channels: int) -> None:
        super().__init__()
        self.proj, self.skip_proj = nn.Linear(in_channels, channels), nn.Linear(skip_channels, channels, bias=False)
        self.norm = nn.LayerNorm(channels)

    def forward(self, x: Tensor, skip: Tensor, grid: Grid) -> Tensor:
        return F.gelu(self.norm(grid.unpool(self.proj(x)) + self.skip_proj(skip)))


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
    """The work on one grid: convolutions, and then blocks, each along the route that `orders` names for it."""

    def __init__(
        self, channels: int, convs: int, blocks: nn.ModuleList, orders: Sequence[str], recompute: bool
    ) -> None:
        super().__init__()
        self.convs = nn.ModuleList(GridConv(channels) for _ in range(convs))
        self.blocks, self.orders, self.recompute = blocks, list(orders), recompute

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        for conv in self.convs:
            x = self.call(conv, x, routes.grid.adjacent)
        for block, order in zip(self.blocks, self.orders, strict=True):
            route = routes[order]
            x = self.call(block, x.index_select(0, route.rows), route.geometry).index_select(0, route.back)
        return x

    def call(self, layer: nn.Module, *inputs: Any) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)
