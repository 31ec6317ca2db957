"""From the points of an object to its tokens, through ever fewer points."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ..building import require_count
from ..errors import InputError
from ..ops import Neighbours
from .embedding import fourier_features
from .inputs import Clouds
from .pyramid import NeighbourLayer, NeighbourPooling, NeighbourShape

SPACING = 2.8  # times 1 / sqrt(points): about how far apart points lie, on an object in the unit sphere
FINE_CELL = 1e-4  # of the curve that sorts a cloud's points


def stratified_rows(clouds: Clouds, count: int) -> Tensor:
    """[B, count] rows at even steps along a curve. They cover a cloud evenly, whatever the order of its points."""
    return ops.curve_order(clouds.coord, clouds.packing, FINE_CELL, "z")[ops.evenly_spaced(clouds.packing, count)]


class PyramidLevel(nn.Module):
    """Starts from each point's place, the shape around it and the finer level, and mixes neighbours `depth` times."""

    compilable = ("embed",)

    def __init__(
        self,
        in_channels: int,
        finer_channels: int,
        channels: int,
        frequencies: int,
        drop_paths: Sequence[float | None],
    ) -> None:
        super().__init__()
        self.frequencies = frequencies
        self.point, self.shape = nn.Linear(in_channels + 6 * frequencies, channels), NeighbourShape(channels)
        self.pooling = NeighbourPooling(finer_channels, channels) if finer_channels else None
        self.layers = nn.ModuleList(NeighbourLayer(channels, drop_path=rate) for rate in drop_paths)

    def forward(
        self, points: Clouds, neighbours: Neighbours, finer: Tensor | None, members: Neighbours | None
    ) -> Tensor:
        """[T, C] for the T `points`, each of which pools its `members` among the rows of `finer`."""
        position = points.coord * (points.packing.common_size**0.5 / SPACING)
        x = self.embed(points, position, neighbours, finer, members)
        for layer in self.layers:
            x = layer(x, position, neighbours, points.packing)
        return x

    def embed(
        self, points: Clouds, position: Tensor, neighbours: Neighbours, finer: Tensor | None, members: Neighbours | None
    ) -> Tensor:
        described = torch.cat([points.coord, points.extra, fourier_features(points.coord, self.frequencies)], 1)
        x = self.shape(position, neighbours) + self.point(described)
        return x if self.pooling is None else x + self.pooling(finer, members)


class PyramidEmbedding(nn.Module):
    """The levels' sizes fall by a constant factor from the backbone's `num_points` to its `num_patches`."""

    def __init__(
        self,
        in_channels: int,
        channels: int,  # of the tokens
        frequencies: int,
        level_channels: Sequence[int] = (32, 64),  # of the levels before the tokens, from fine to coarse
        depths: Sequence[int] = (1, 2, 2),  # the neighbour layers of each of those levels, and then of the tokens
        neighbours: int = 12,
        drop_path: float = 0.0,  # of the last layer, rising from 0 in the first
    ) -> None:
        super().__init__()
        if not level_channels or len(depths) != len(level_channels) + 1 or min(depths) < 0:
            raise InputError(
                f"The pyramid needs one or more level_channels, and depths for each level and for the tokens; "
                f"not {list(level_channels)} and {list(depths)}."
            )
        self.level_channels, self.neighbours = list(level_channels), require_count("neighbours", neighbours)
        rates = torch.linspace(0, drop_path, sum(depths), device="cpu").split(list(depths))
        self.levels = nn.ModuleList(
            PyramidLevel(in_channels, finer, width, frequencies, each.tolist() if drop_path else [None] * len(each))
            for finer, width, each in zip([0, *level_channels], [*level_channels, channels], rates, strict=True)
        )

    def sizes(self, points: int, tokens: int) -> list[int]:
        """The points of each level after the first."""
        steps = len(self.level_channels)
        return [round(points * (tokens / points) ** (step / steps)) for step in range(1, steps + 1)]

    def forward(self, points: Clouds, sampled: Tensor, order: Tensor) -> list[Clouds]:
        """Each level's points from fine to coarse, with their features as `extra`. The last level is the tokens.

        Each level is a prefix of the farthest points `sampled` [B, n]. `order` [B * G] puts the tokens in scan order.
        """
        count = points.packing.count
        sizes = self.sizes(points.packing.common_size, len(order) // count)
        levels, x, members, rows = [], None, None, sampled
        for level, size in zip(self.levels, [*sizes, None], strict=True):
            packing = points.packing
            index = ops.nearest_neighbours(points.coord, packing, points.coord, packing, self.neighbours)
            x = level(points, Neighbours.of(index, packing), x, members)
            levels.append(Clouds(points.coord, x, packing))
            if size is not None:
                rows = (
                    rows[:, :size] if level is not self.levels[-2] else rows[:, :size].flatten()[order].view(count, -1)
                )
                points = points.take(rows)
                members = Neighbours.of(index[rows.flatten()], points.packing, packing.rows)
                rows = torch.arange(count * size, device=rows.device).view(count, size)
        return levels
