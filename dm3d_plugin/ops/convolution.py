"""Depthwise convolutions along packed sequences, which never cross from one to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import at_least_float32, use_cpu_loops, use_kernels
from .contract import MOST_PATHS
from .packing import Packing


class Filter(NamedTuple):
    weight: Tensor  # [taps, C]
    bias: Tensor  # [C]
    lookahead: int = 0  # taps that read later rows: 0 is causal, taps // 2 is centred


def sequence_conv(inputs: Sequence[Tensor], filters: Sequence[Filter], packing: Packing, silu: bool = False) -> Tensor:
    """[P, T, C] each of P `inputs` [T, C] cross-correlated with its filter, padded with zeros; then SiLU if asked."""
    packing.check("inputs", inputs[0].shape[0])
    lookaheads = [each.lookahead for each in filters]
    if use_kernels(inputs[0]) and len(inputs) <= MOST_PATHS:
        weights, biases = [each.weight.float() for each in filters], [each.bias.float() for each in filters]
        return torch.ops.dm3d.sequence_conv(list(inputs), weights, biases, packing.position_ids, lookaheads, silu)
    if use_cpu_loops(at_least_float32(inputs[0])):
        from .cpu.convolution import SequenceConv

        tensors = [tensor.float() for x, each in zip(inputs, filters, strict=True) for tensor in (x, *each[:2])]
        return SequenceConv.apply(packing.sizes, lookaheads, silu, *tensors).to(inputs[0].dtype)
    y = torch.stack([sequence_conv_reference(x, *each, packing) for x, each in zip(inputs, filters, strict=True)])
    return F.silu(y) if silu else y


def sequence_conv_reference(x: Tensor, weight: Tensor, bias: Tensor, lookahead: int, packing: Packing) -> Tensor:
    taps, channels = weight.shape
    kernel = weight.T[:, None, None].to(x.dtype)

    def convolve(sequences: Tensor) -> Tensor:
        # As an image one pixel high, the channels can stay last in memory.
        image = F.pad(sequences, (0, 0, taps - 1 - lookahead, lookahead))[:, None].permute(0, 3, 1, 2)
        return F.conv2d(image, kernel, bias.to(x.dtype), groups=channels).permute(0, 2, 3, 1).flatten(1, 2)

    return packing.map(convolve, x)
