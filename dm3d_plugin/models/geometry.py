"""What the blocks need to know about where their tokens lie. It is computed once, and serves them all."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import ops
from ..ops import Neighbours, Packing


@dataclass(frozen=True, eq=False)
class Geometry:
    """T tokens in scan order. A class token is the first row of its sequence, and has only itself as a neighbour."""

    packing: Packing
    first: int  # the place of the first point in each sequence: 1 behind a class token, else 0
    coord: Tensor  # [T, 3], NaN for a class token
    is_point: Tensor  # [T, 1]
    nearest: Neighbours  # Local's
    closeness: Tensor  # [T, k] exp(-distance) of `nearest`
    ball: Neighbours  # the deformable scan's
    ball_vectors: Tensor  # [T, k, 3] from each token to its `ball`
    window: Neighbours  # the slots around each token, clamped to its sequence
    window_steps: Tensor  # [T, slots] from each token to its `window`, along the sequence
    follows_point: Tensor  # [T, 1] whether the row before is a point of the same cloud
    stride: Tensor  # [T, 3] from that point

    @staticmethod
    def search(
        coord: Tensor,  # [G, 3] the points of all clouds, each in scan order
        packing: Packing,
        window_radius: int = 4,
        class_token: bool = False,
        neighbours: int = 4,
        radius: float = 0.1,
    ) -> "Geometry":
        """Find the neighbours by exact search, which takes time quadratic in a cloud's tokens."""
        if class_token:
            coord = packing.map(lambda cloud: torch.nn.functional.pad(cloud, (0, 0, 1, 0), value=torch.nan), coord)
            packing = Packing.from_sizes([size + 1 for size in packing.sizes], coord.device)
        nearest = ops.nearest_neighbours(coord, packing, coord, packing, neighbours)
        ball = ops.ball_neighbours(coord, packing, coord, packing, neighbours, radius)
        return Geometry.from_neighbours(coord, packing, nearest, ball, window_radius, int(class_token))

    @staticmethod
    def from_neighbours(
        coord: Tensor,  # [T, 3]
        packing: Packing,
        nearest: Tensor,  # [T, k] rows
        ball: Tensor,  # [T, k] rows; may be `nearest` itself
        window_radius: int,
        first: int = 0,
    ) -> "Geometry":
        coord = coord.detach()
        row = torch.arange(coord.shape[0], device=coord.device)[:, None]
        start, end = (packing.broadcast(each)[:, None] for each in (packing.starts + first, packing.offset))
        is_point, follows_point = row >= start, row > start
        slots = torch.arange(-window_radius, window_radius + 1, device=coord.device)
        window = torch.where(is_point, (row + slots).clamp(start, end - 1), row)
        solid = coord.nan_to_num(0.0)
        nearest_table = Neighbours.of(nearest, packing)
        return Geometry(
            packing=packing,
            first=first,
            coord=coord,
            is_point=is_point,
            nearest=nearest_table,
            closeness=torch.exp(-torch.linalg.vector_norm(solid[nearest] - solid[:, None], dim=2)),
            ball=nearest_table if ball is nearest else Neighbours.of(ball, packing),
            ball_vectors=solid[ball] - solid[:, None],
            window=Neighbours.of(window, packing),
            window_steps=(window - row).to(coord.dtype),
            follows_point=follows_point,
            stride=solid - solid.roll(1, 0),
        )
