"""Local's softmax pooling over each token's neighbours."""

import torch
from torch import Tensor

from .backend import at_least_float32, use_cpu_loops
from .neighbours import Neighbours
from .resampling import gather_reference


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
    inputs = [at_least_float32(each) for each in (x, scale, alpha.view(2, -1), beta.view(2, -1), closeness)]
    if all(map(use_cpu_loops, inputs)):
        from .cpu.pooling import SoftmaxPool

        return SoftmaxPool.apply(*inputs, neighbours.index).flatten(1).to(x.dtype)
    return softmax_pool_reference(x, neighbours.index, closeness.detach(), scale, alpha, beta)


def softmax_pool_reference(
    x: Tensor, index: Tensor, closeness: Tensor, scale: Tensor, alpha: Tensor, beta: Tensor
) -> Tensor:
    own = at_least_float32(x)
    relative = (gather_reference(own, index) - own[:, None]) * scale[:, None, None]
    halves = zip([relative, own[:, None]], alpha.chunk(2), beta.chunk(2), strict=True)
    scores = [torch.addcmul(shift, gain, half) * closeness[..., None] for half, gain, shift in halves]
    return torch.cat([(e.softmax(1) * e).sum(1) for e in scores], 1).to(x.dtype)
