"""Small general layers."""

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import Packing


class SequenceConv(nn.Module):
    """A depthwise convolution along each sequence. Each input channel feeds `expansion` adjacent output channels."""

    def __init__(self, channels: int, taps: int, causal: bool, silu: bool, expansion: int = 1) -> None:
        super().__init__()
        self.lookahead, self.silu, self.expansion = 0 if causal else taps // 2, silu, expansion
        bound = taps**-0.5
        self.weight = nn.Parameter(torch.empty(channels * expansion, taps).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(channels * expansion).uniform_(-bound, bound))

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        if self.expansion > 1:
            x = x[..., None].expand(-1, -1, self.expansion).flatten(1)
        return ops.sequence_conv(x, self.weight, self.bias, packing, self.lookahead, self.silu)


class DropPath(nn.Module):
    """In training, drops a residual branch for whole clouds."""

    survival: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        # A tensor, so that blocks with different rates share one compiled graph.
        self.register_buffer("survival", torch.tensor(1.0 - rate), persistent=False)

    def forward(self, branch: Tensor, packing: Packing) -> Tensor:
        if not self.training:
            return branch
        kept = torch.rand(packing.count, 1, device=branch.device) < self.survival
        return branch * packing.spread(kept / self.survival)


def dense_layer(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_channels, out_channels), nn.BatchNorm1d(out_channels), nn.ReLU(inplace=True))


def largest(x: Tensor) -> Tensor:
    """[n, C] the maximum over the middle axis of `x` [n, k, C]. Its gradient needs the winners, and not `x`."""
    if x.device.type == "cpu" and x.requires_grad:  # pooling finds them eight times as fast there
        return nn.functional.max_pool2d(x[:, None].permute(0, 3, 1, 2), (1, x.shape[1])).flatten(1)
    return x.max(1).values if x.requires_grad else x.amax(1)
