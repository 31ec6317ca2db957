"""Choosing points of each cloud, without randomness."""

import torch
from torch import Tensor

from .backend import use_cpu_loops, use_kernels
from .packing import Packing
from .substitution import substitutable


@substitutable
def farthest_points(coord: Tensor, packing: Packing, count: int) -> Tensor:
    """[B, count] rows of `coord` [N, 3], by farthest point sampling from each cloud's first point.

    Ties go to the lower row, so a cloud with fewer than `count` distinct points goes on repeating its first.
    """
    packing.check("coord", len(coord))
    coord = coord.detach().float().contiguous()
    if use_kernels(coord):
        return torch.ops.dm3d.farthest_points(coord, packing.offset, count, max(packing.sizes))
    if use_cpu_loops(coord):
        from .cpu import geometry

        return geometry.farthest_points(coord, packing, count)
    starts, longest = packing.starts[:, None], max(packing.sizes)
    if packing.count * longest > 2 * packing.rows:
        return packing.reduce(lambda cloud: farthest_points_reference(cloud, count), coord) + starts
    # Padding with copies of a cloud's last point changes nothing, and lets all clouds share one loop.
    padded = torch.minimum(starts + torch.arange(longest, device=coord.device), packing.offset[:, None] - 1)
    return farthest_points_reference(coord[padded], count) + starts


def farthest_points_reference(clouds: Tensor, count: int) -> Tensor:
    """[b, count] indices into `clouds` [b, n, 3]."""
    axes = clouds.permute(2, 0, 1).contiguous()  # [3, b, n]
    nearest = torch.full_like(axes[0], torch.inf)
    chosen = [torch.zeros(len(clouds), 1, dtype=torch.int64, device=clouds.device)]
    for _ in range(count - 1):
        x, y, z = (axes - axes.gather(2, chosen[-1].expand(3, -1, -1))).square_()
        nearest = torch.minimum(nearest, x + y + z)
        chosen.append(nearest.max(1, keepdim=True).indices)
    return torch.cat(chosen, 1)


def evenly_spaced(packing: Packing, count: int) -> Tensor:
    """[B, count] rows at even steps through each cloud. A smaller cloud has its points repeated."""
    starts = packing.starts[:, None]
    return starts + torch.arange(count, device=starts.device) * (packing.offset[:, None] - starts) // count
