"""A depthwise convolution along packed sequences, which never crosses from one to the next."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import use_kernels
from .packing import Packing


def sequence_conv(
    x: Tensor,  # [T, C]
    weight: Tensor,  # [C, taps]
    bias: Tensor,  # [C]
    packing: Packing,
    lookahead: int = 0,  # taps that read later rows: 0 is causal, taps // 2 is centred
    silu: bool = False,
) -> Tensor:
    """[T, C] the cross-correlation of each sequence, padded with zeros, and then SiLU if asked."""
    packing.check("x", len(x))
    if use_kernels(x):
        return torch.ops.dm3d.sequence_conv(x, weight.float(), bias.float(), packing.place, lookahead, silu)
    return sequence_conv_reference(x, weight, bias, packing, lookahead, silu)


def sequence_conv_reference(
    x: Tensor, weight: Tensor, bias: Tensor, packing: Packing, lookahead: int, silu: bool
) -> Tensor:
    channels, taps = weight.shape
    kernel = weight[:, None, None].to(x.dtype)

    def convolve(sequences: Tensor) -> Tensor:
        # As an image one pixel high, the channels can stay last in memory.
        image = F.pad(sequences, (0, 0, taps - 1 - lookahead, lookahead))[:, None].permute(0, 3, 1, 2)
        return F.conv2d(image, kernel, bias.to(x.dtype), groups=channels).permute(0, 2, 3, 1).flatten(1, 2)

    y = packing.map(convolve, x)
    return F.silu(y) if silu else y
