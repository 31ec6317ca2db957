"""Local's softmax pooling over each token's neighbours."""

import torch
from torch import Tensor

from .backend import at_least_float32, use_cpu_loops
from .contract import FLAT_VARIANCE, LARGEST_CLOUD_OF_A_PROGRAM, SPREAD_EPSILON
from .differences import difference_moments
from .neighbours import Neighbours
from .packing import Packing
from .resampling import gather_reference


def normalised_pool(
    x: Tensor,  # [T, C]
    neighbours: Neighbours,
    closeness: Tensor,  # [T, k]
    alpha: Tensor,  # [2C]
    beta: Tensor,  # [2C]
    packing: Packing,
    first: int,  # the number of class tokens in each cloud. Their differences are zero, and are not counted
) -> Tensor:
    """[T, 2C] `softmax_pool`, with each cloud's differences divided by their standard deviation."""
    packing.check("x", x.shape[0])
    if neighbours.use_kernels(x) and max(packing.sizes) <= LARGEST_CLOUD_OF_A_PROGRAM:
        moments = torch.ops.dm3d.difference_moments(x, neighbours.index, neighbours.edges, neighbours.bounds, True)
        scale = torch.ops.dm3d.inverse_spread(moments, packing.offset, x.shape[1], closeness.shape[1], first)
        return softmax_pool(x, neighbours, closeness, scale, alpha, beta)
    if not neighbours.use_kernels(x) and use_cpu_loops(wide := at_least_float32(x)):
        from .cpu.pooling import NormalisedPool

        inputs = wide, neighbours.index, closeness.float(), alpha.float(), beta.float()
        return NormalisedPool.apply(packing.sizes, first, *inputs).to(x.dtype)

    def inverse_spread(moments: Tensor) -> Tensor:
        points = moments.shape[1] - first
        (mean, square), count = moments.sum(1).unbind(1), points * closeness.shape[1] * x.shape[1]
        variance = (square - mean * mean / points) * (count / points / max(count - 1, 1))
        return (variance > FLAT_VARIANCE) / (variance.clamp(min=FLAT_VARIANCE).sqrt() + SPREAD_EPSILON)

    scale = packing.broadcast(packing.reduce(inverse_spread, difference_moments(x, neighbours)))
    return softmax_pool(x, neighbours, closeness, scale, alpha, beta)


def softmax_pool(
    x: Tensor,  # [T, C]
    neighbours: Neighbours,
    closeness: Tensor,  # [T, k], which gets no gradient
    scale: Tensor,  # [T]
    alpha: Tensor,  # [2C]
    beta: Tensor,  # [2C]
) -> Tensor:
    """[T, 2C] the sum over j of softmax_j(e) * e, where e_ij = (alpha * [scale_i (x_j - x_i), x_i] + beta) * c_ij."""
    if neighbours.use_kernels(x):
        tables = neighbours.index, neighbours.edges, neighbours.bounds
        return torch.ops.dm3d.softmax_pool(x, scale.float(), alpha.float(), beta.float(), closeness.float(), *tables)
    return softmax_pool_reference(x, neighbours.index, closeness.detach(), scale, alpha, beta)


def softmax_pool_reference(
    x: Tensor, index: Tensor, closeness: Tensor, scale: Tensor, alpha: Tensor, beta: Tensor
) -> Tensor:
    own = at_least_float32(x)
    relative = (gather_reference(own, index) - own[:, None]) * scale[:, None, None]
    halves = zip([relative, own[:, None]], alpha.chunk(2), beta.chunk(2), strict=True)
    scores = [torch.addcmul(shift, gain, half) * closeness[..., None] for half, gain, shift in halves]
    return torch.cat([(e.softmax(1) * e).sum(1) for e in scores], 1).to(x.dtype)
