"""Ways to resample the tokens' features at their shifted places in space."""

import math

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import Neighbours
from ..ops.resampling import gaussian_gather
from .geometry import Geometry


class BallResampling(nn.Module):
    """DSR, Deformable Spatial Resampling: Gaussian weights on the ball around the token's original place."""

    def __init__(self, sigma: float = 1.0) -> None:
        super().__init__()
        self.log_sigma = nn.Parameter(torch.tensor(math.log(sigma)))

    def forward(self, f: Tensor, displacement: Tensor, geometry: Geometry) -> Tensor:
        """[T, C] from the features `f` [T, C] and Δp [T, 3]."""
        width = self.log_sigma.exp()
        return gaussian_gather(f, geometry.ball, geometry.ball_vectors, displacement, width, geometry.is_point)


class NearestResampling(nn.Module):
    """GKR, Gaussian KNN Resampling: Gaussian weights on the tokens nearest to the shifted place."""

    def __init__(self, sigma: float = 1.0, neighbours: int = 3) -> None:
        super().__init__()
        self.log_sigma = nn.Parameter(torch.tensor(math.log(sigma)))
        self.neighbours = neighbours

    def forward(self, f: Tensor, displacement: Tensor, geometry: Geometry) -> Tensor:
        coord, packing = geometry.coord, geometry.packing
        index = ops.nearest_neighbours(coord + displacement, packing, coord, packing, self.neighbours)
        squared = ((coord[index] - coord[:, None]).nan_to_num(0.0) - displacement[:, None]).square().sum(2)
        weight = torch.softmax(-squared / (2 * (2 * self.log_sigma).exp()), 1) * geometry.is_point
        return f + ops.weighted_gather(f, Neighbours.of(index, packing), weight)


RESAMPLINGS = {"ball": BallResampling, "nearest": NearestResampling, "off": lambda: None}
