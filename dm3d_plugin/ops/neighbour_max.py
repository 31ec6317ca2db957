"""The maximum over each row's neighbours, without a [T, k, C] tensor."""

import torch
from torch import Tensor

from .backend import use_cpu_loops
from .neighbours import Neighbours
from .resampling import gather_reference
from .substitution import substitutable


@substitutable
def neighbour_max(
    source: Tensor,  # [S, C]
    neighbours: Neighbours,  # [T, k] rows of `source`
    relative: bool = False,  # whether to subtract each row's own features, for which T must be S
) -> Tensor:
    """[T, C] each channel's maximum over the neighbours. Its gradient goes to the first that has the maximum."""
    index = neighbours.index
    if relative and index.shape[0] != source.shape[0]:
        raise ValueError(f"A relative maximum needs neighbours for each of {len(source)} rows, not for {len(index)}")
    if neighbours.use_kernels(source):
        return torch.ops.dm3d.neighbour_max(source, index, neighbours.edges, neighbours.bounds, relative)[0]
    if use_cpu_loops(source):
        from .cpu.neighbour_max import NeighbourMax

        return NeighbourMax.apply(source, index, relative)
    return neighbour_max_reference(source, index, relative)


def neighbour_max_reference(source: Tensor, index: Tensor, relative: bool = False) -> Tensor:
    top = gather_reference(source, index).max(1).values
    return top - source if relative else top
