"""The layers of a point pyramid, for objects and for scenes. The design follows DeLA (Chen et al. 2023)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..ops import Neighbours, Packing
from ..ops.backend import at_least_float32
from .layers import DropPath

NormType = Callable[[int, float], nn.Module]  # builds a norm from its channels and its first gain


class BatchNorm(nn.BatchNorm1d):
    """Its scale starts at `gain`. A coarse level may have a single row, which gets the running statistics."""

    def __init__(self, channels: int, gain: float = 1.0) -> None:
        super().__init__(channels)
        nn.init.constant_(self.weight, gain)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and len(x) == 1:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(x)


class GELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu(x)


class PositionProjection(nn.Linear):
    """A linear map of positions, never in half precision: the differences between neighbours would be lost."""

    def __init__(self, channels: int) -> None:
        super().__init__(3, channels, bias=False)

    def forward(self, position: Tensor, base: Tensor | None = None) -> Tensor:
        """[T, C] from `position` [T, 3], added to `base` [T, C]."""
        weight = self.weight.to(position.dtype)
        if torch.compiler.is_compiling() and position.is_cuda:  # This fuses with its neighbours.
            x, y, z = (position[:, axis, None] * weight[:, axis] for axis in range(3))
            return x + y + z if base is None else x + y + z + base
        with torch.autocast(position.device.type, enabled=False):
            return position @ weight.T if base is None else torch.addmm(at_least_float32(base), position, weight.T)


class NeighbourShape(nn.Module):
    """Describes the shape of each neighbourhood by how far it reaches in learnt directions."""

    def __init__(self, channels: int, norm: NormType = BatchNorm) -> None:
        super().__init__()
        self.directions, self.norm = PositionProjection(channels), norm(channels, 1.0)

    def forward(self, position: Tensor, neighbours: Neighbours) -> Tensor:
        """[T, C] from `position` [T, 3], in units of about the points' spacing."""
        return ops.batch_norm(ops.neighbour_max(self.directions(position), neighbours, relative=True), self.norm)


class NeighbourPooling(nn.Module):
    """From a level's features to the next coarser level's."""

    def __init__(self, in_channels: int, channels: int, norm: NormType = BatchNorm) -> None:
        super().__init__()
        self.proj, self.norm = nn.Linear(in_channels, channels, bias=False), norm(channels, 1.0)

    def forward(self, x: Tensor, members: Neighbours) -> Tensor:
        """[T, channels] from `x` [S, in_channels], of which each coarse point reads its `members`."""
        return ops.batch_norm(ops.neighbour_max(self.proj(x), members), self.norm)


class NeighbourLayer(nn.Module):
    """h = W x + U p; x += BN(max_j h_j - h_i); x += MLP(x).

    The maximum of an edge's W (x_j - x_i) + U (p_j - p_i) separates, so there is one product a point and none an edge.
    `expansion` is the width of the MLP, as a multiple of `channels`.
    """

    compilable = ("forward",)

    def __init__(
        self, channels: int, expansion: int = 2, drop_path: float | None = None, norm: NormType = BatchNorm
    ) -> None:
        super().__init__()
        self.proj, self.position = nn.Linear(channels, channels, bias=False), PositionProjection(channels)
        self.norm = norm(channels, 0.5)
        self.mlp = nn.Sequential(
            nn.Linear(channels, expansion * channels),
            GELU(),
            nn.Linear(expansion * channels, channels, bias=False),
            norm(channels, 0.5),
        )
        self.drop_path = None if drop_path is None else DropPath(drop_path)

    def forward(
        self,
        x: Tensor,  # [T, C]
        position: Tensor,  # [T, 3] in units of about the points' spacing
        neighbours: Neighbours,
        packing: Packing | None = None,  # needed for `drop_path`
    ) -> Tensor:
        def add(x: Tensor, branch: Tensor, norm: nn.Module) -> Tensor:
            if self.drop_path is None:
                return ops.batch_norm(branch, norm, residual=x)
            return x + self.drop_path(ops.batch_norm(branch, norm), packing)

        widen, activation, narrow, norm = self.mlp
        x = add(x, ops.neighbour_max(self.position(position, self.proj(x)), neighbours, relative=True), self.norm)
        return add(x, narrow(activation(widen(x))), norm)
