"""Ways to move the tokens along their sequence. Each maps features [T, C] and Δt [T] to features [T, C]."""

import math

import torch
from torch import Tensor, nn

from ..ops.resampling import gaussian_gather
from .geometry import Geometry


class Reordering(nn.Module):
    reach = 1  # the largest |Δt|
    window_radius = 0  # of the `Geometry.window` that it reads


class GaussianReordering(Reordering):
    """GDR, Gaussian Differentiable Reordering."""

    def __init__(self, sigma: float = 0.2) -> None:
        super().__init__()
        self.log_sigma = nn.Parameter(torch.tensor(math.log(sigma)))

    @property
    def width(self) -> Tensor:
        """2σ²"""
        return 2 * (2 * self.log_sigma).exp()


class WindowReordering(GaussianReordering):
    """GDR over the slots near each token, in linear time."""

    def __init__(self, sigma: float = 0.2, reach: int = 1) -> None:
        super().__init__(sigma)
        self.reach, self.window_radius = reach, reach + 3

    def forward(self, f: Tensor, shift: Tensor, geometry: Geometry) -> Tensor:
        if geometry.window_steps.shape[1] != 2 * self.window_radius + 1:
            raise ValueError(f"This block needs a geometry with window_radius={self.window_radius}")
        return gaussian_gather(f, geometry.window, geometry.window_steps[..., None], shift[:, None], self.width)


class WideReordering(WindowReordering):
    """A window in which tokens can pass more than their next neighbour."""

    def __init__(self, sigma: float = 0.5, reach: int = 4) -> None:
        super().__init__(sigma, reach)


class GlobalReordering(GaussianReordering):
    """GDR over all slots, as in the paper's equation 18: quadratic in a cloud's tokens."""

    def forward(self, f: Tensor, shift: Tensor, geometry: Geometry) -> Tensor:
        first = geometry.first

        def reorder(features: Tensor, shifts: Tensor) -> Tensor:
            slot = torch.arange(features.shape[1] - first, device=f.device)
            squared = (shifts[:, first:, None] - (slot - slot[:, None])).square()
            weights = torch.softmax(-squared / self.width, 2).to(features.dtype)
            return torch.cat([features[:, :first], weights @ features[:, first:]], 1)

        return geometry.packing.map(reorder, f, shift)


class HardReordering(Reordering):
    """Sorts the tokens by their shifted places. Δt gets no gradient."""

    def forward(self, f: Tensor, shift: Tensor, geometry: Geometry) -> Tensor:
        place = geometry.packing.map(lambda shifts: shifts + torch.arange(shifts.shape[1], device=f.device), shift)
        return f[geometry.packing.argsort(place.detach().masked_fill(~geometry.is_point[:, 0], -torch.inf))]


REORDERINGS = {
    "window": WindowReordering,
    "wide": WideReordering,
    "global": GlobalReordering,
    "hard": HardReordering,
    "off": lambda: None,
}
