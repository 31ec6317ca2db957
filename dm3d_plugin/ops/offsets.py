"""The layers of the offset network behind its convolution."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import at_least_float32, use_kernels
from .contract import LARGEST_CLOUD_OF_A_PROGRAM
from .packing import Packing


def predict_offsets(
    context: Tensor,  # [T, C]
    layers: Sequence[tuple[Tensor, Tensor]],  # weights and biases: [H, C], [S, H], [H, S] and [N, H]
    packing: Packing,
    first: int,  # the number of class tokens in each cloud, which its mean leaves out
) -> Tensor:
    """[T, N] in (-1, 1): a linear layer, squeeze and excitation by each cloud's mean, ReLU, a linear layer and tanh."""
    packing.check("context", context.shape[0])
    reduce, squeeze, excite, predict = layers
    if use_kernels(context) and max(packing.sizes) <= LARGEST_CLOUD_OF_A_PROGRAM:
        weights = [each.float() for each in (reduce[1], *squeeze, *excite, *predict)]
        return torch.ops.dm3d.predict_offsets(F.linear(context, reduce[0]), weights, packing.offset, first)
    hidden = F.linear(context, *reduce)
    mean = packing.reduce(lambda cloud: cloud[:, first:].mean(1), hidden)
    gate = F.linear(F.linear(mean, *squeeze).relu(), *excite).sigmoid()
    return at_least_float32(F.linear(F.relu(hidden * packing.broadcast(gate)), *predict)).tanh()
