"""BatchNorm and GELU, which take as long on a CPU as the narrow matrix products between them."""

import torch.nn.functional as F
from torch import Tensor, nn

from .backend import use_cpu_loops


def gelu(x: Tensor) -> Tensor:
    if use_cpu_loops(x):
        from .cpu.activation import GELU

        return GELU.apply(x)
    return F.gelu(x)


def batch_norm(x: Tensor, norm: nn.Module, residual: Tensor | None = None, relu: bool = False) -> Tensor:
    """[T, C] `norm(x)`, and then either plus `residual` or through a ReLU. `norm` may be any module."""
    is_plain = (
        isinstance(norm, nn.BatchNorm1d) and norm.momentum is not None and norm.affine and norm.track_running_stats
    )
    if is_plain and norm.training and len(x) > 1 and use_cpu_loops(x) and (residual is None or use_cpu_loops(residual)):
        from .cpu.normalization import BatchNorm

        return BatchNorm.apply(x, norm.weight, norm.bias, residual, relu, norm)
    return F.relu(norm(x), inplace=True) if relu else norm(x) if residual is None else residual + norm(x)
