"""Small general layers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..errors import InputError
from ..ops import Packing
from ..ops.backend import use_kernels

FEW_ROWS = 64  # On so few, the compiler fuses BatchNorm into fewer launches than our kernels take.


def max_plus_mean(tokens: Tensor) -> Tensor:
    """[B, C] from `tokens` [B, G, C]."""
    # Not amax, whose gradient looks for equal values that the compiler recomputes with other rounding. Nor max, whose
    # gradient waits for the device in torch 2.5's deterministic mode.
    return ops.group_max(tokens) + tokens.mean(1)


class SequenceFilter(nn.Module):
    """The weights of a depthwise convolution along each sequence, drawn as PyTorch would."""

    def __init__(self, channels: int, taps: int, causal: bool) -> None:
        super().__init__()
        self.lookahead, bound = 0 if causal else taps // 2, taps**-0.5
        self.weight = nn.Parameter(torch.empty(taps, channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(channels).uniform_(-bound, bound))

    def forward(self) -> ops.Filter:
        return ops.Filter(self.weight, self.bias, self.lookahead)


class DropPath(nn.Module):
    """In training, drops a residual branch for whole clouds; or, without a packing, single elements, as dropout."""

    survival: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        if not 0 <= rate < 1:
            raise InputError(f"A rate of dropout or drop_path must be at least 0 and below 1, not {rate!r}.")
        # A tensor, so that layers with different rates share one compiled graph, and a check can switch it off.
        self.register_buffer("survival", torch.tensor(1.0 - rate), persistent=False)

    def forward(self, branch: Tensor, packing: Packing | None = None) -> Tensor:
        if not self.training:
            return branch
        if packing is None:
            return branch * ((torch.rand(branch.shape, device=branch.device) < self.survival) / self.survival)
        kept = torch.rand(packing.count, 1, device=branch.device) < self.survival
        return branch * packing.broadcast(kept / self.survival)


class DenseLayer(nn.Module):
    """Linear, BatchNorm and ReLU, on [n, in_channels]."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(in_channels, out_channels), nn.BatchNorm1d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        if not use_kernels(x) or len(x) <= FEW_ROWS:
            return ops.batch_norm(self.linear(x), self.norm, relu=True)
        weight = self.linear.weight
        if x.shape[1] % 8:  # the fast matrix products need rows of whole 16 bytes
            x, weight = (F.pad(each, (0, -x.shape[1] % 8)) for each in (x, weight))
        grouped = F.linear(x, weight).unflatten(0, (-1, math.gcd(len(x), 16)))
        return ops.batch_norm_relu(grouped, self.linear.bias.expand(len(grouped), -1), self.norm).flatten(0, 1)
