"""Triton kernels, registered on import as `torch.ops.dm3d.*`. Only this package imports Triton."""

from . import (  # noqa: F401
    convolution,
    differences,
    gating,
    gaussian,
    grid_convolution,
    groups,
    neighbour_max,
    neighbours,
    offsets,
    ordering,
    pooling,
    resampling,
    sampling,
    scan,
    scan_weights,
    spread,
)
from .launch import try_launch

__all__ = ["try_launch"]
