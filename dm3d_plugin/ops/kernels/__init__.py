"""Triton kernels, registered on import as `torch.ops.dm3d.*`. Only this package imports Triton."""

from . import convolution, differences, gating, groups, neighbours, ordering, pooling, resampling, sampling, scan  # noqa: F401
from .launch import try_launch

__all__ = ["try_launch"]
