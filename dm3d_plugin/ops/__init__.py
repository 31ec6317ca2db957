"""Operators on packed clouds. Each has a PyTorch form, and a Triton kernel in `kernels` where that pays."""

from .backend import describe_backend, use_backend
from .convolution import Filter, sequence_conv
from .differences import difference_means, difference_moments
from .gating import cross_gate, gate_paths
from .grid import GRID_ORDERS, Grid, build_grids
from .grid_convolution import grid_conv
from .groups import batch_norm_relu, group_max
from .neighbour_max import neighbour_max
from .neighbours import Neighbours, ball_neighbours, nearest_neighbours
from .ordering import CURVES, curve_order
from .packing import Packing
from .pointwise import batch_norm, gelu
from .pooling import softmax_pool
from .resampling import gather, weighted_gather
from .sampling import evenly_spaced, farthest_points
from .scan import selective_scan

__all__ = [
    "CURVES",
    "GRID_ORDERS",
    "Filter",
    "Grid",
    "Neighbours",
    "Packing",
    "ball_neighbours",
    "batch_norm",
    "batch_norm_relu",
    "gelu",
    "build_grids",
    "cross_gate",
    "curve_order",
    "describe_backend",
    "difference_means",
    "difference_moments",
    "evenly_spaced",
    "farthest_points",
    "gate_paths",
    "gather",
    "grid_conv",
    "group_max",
    "nearest_neighbours",
    "neighbour_max",
    "selective_scan",
    "sequence_conv",
    "softmax_pool",
    "use_backend",
    "weighted_gather",
]
