"""Exact neighbour search within each cloud, and the table that holds its result."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .backend import use_cpu_loops, use_kernels
from .contract import LARGEST_CLOUD_IN_REGISTERS
from .packing import Packing
from .substitution import substitutable

DISTANCES_AT_ONCE = 1 << 25


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Which source rows each of T rows reads, and the reverse, with which the kernels' gradients need no atomics."""

    index: Tensor  # [T, k]
    edges: Tensor | None = None  # [T * k] places in `index`, sorted by the source row that they hold
    bounds: Tensor | None = None  # [S + 1] where each source row's run of `edges` starts

    @staticmethod
    def of(index: Tensor, packing: Packing, sources: int | None = None) -> "Neighbours":
        """`packing` is that of the T rows. `sources` counts the rows that they read, if those are other rows."""
        index = index.contiguous()
        if not (torch.is_grad_enabled() and use_kernels(index)):
            return Neighbours(index)
        width = index.shape[1]
        edges = packing.map(lambda cloud: cloud.flatten(1).argsort(dim=1, stable=True), index.int())
        edges = (edges.view_as(index) + width * packing.broadcast(packing.starts)[:, None]).flatten()
        rows = torch.arange((sources or packing.rows) + 1, device=index.device)
        return Neighbours(index, edges, torch.searchsorted(index.flatten()[edges], rows))

    def use_kernels(self, source: Tensor) -> bool:
        """A table that was built without gradients has no reverse, and leaves them to PyTorch."""
        return use_kernels(source) and (self.edges is not None or not torch.is_grad_enabled())


@substitutable
def nearest_neighbours(query: Tensor, queries: Packing, coord: Tensor, packing: Packing, count: int) -> Tensor:
    """[Q, count] rows of `coord` [N, 3] nearest to each `query` [Q, 3] in the same cloud, nearest first.

    Ties go to the lower row, and a cloud with too few points repeats the nearest. NaN points are never found, and a
    NaN query gets its cloud's first row.
    """
    return _search(query, queries, coord, packing, count, float("inf"), by_distance=True)


@substitutable
def ball_neighbours(
    query: Tensor, queries: Packing, coord: Tensor, packing: Packing, count: int, radius: float
) -> Tensor:
    """[Q, count] the first rows of `coord` closer than `radius` to each query, padded by repeating the first."""
    return _search(query, queries, coord, packing, count, radius * radius, by_distance=False)


def _search(
    query: Tensor, queries: Packing, coord: Tensor, packing: Packing, count: int, limit: float, by_distance: bool
) -> Tensor:
    queries.check("query", len(query))
    packing.check("coord", len(coord))
    query, coord = query.detach().float().contiguous(), coord.detach().float().contiguous()
    if use_kernels(coord) and max(packing.sizes) <= LARGEST_CLOUD_IN_REGISTERS:
        sizes = max(queries.sizes), max(packing.sizes)
        return torch.ops.dm3d.search(query, queries.offset, coord, packing.offset, *sizes, count, limit, by_distance)
    if use_cpu_loops(coord):
        from .cpu.geometry import search

        return search(query, queries, coord, packing, count, limit, by_distance)
    if queries.common_size and packing.common_size:
        pairs = [(queries.dense(query)[0], packing.dense(coord)[0])]
    else:
        clouds = zip(query.split(list(queries.sizes)), coord.split(list(packing.sizes)), strict=True)
        pairs = [(asking[None], cloud[None]) for asking, cloud in clouds]
    found = []
    for asking, cloud in pairs:
        step = max(1, DISTANCES_AT_ONCE // (cloud.shape[0] * cloud.shape[1]))
        parts = [search_reference(part, cloud, count, limit, by_distance) for part in asking.split(step, dim=1)]
        found.append(torch.cat(parts, 1).flatten(0, 1))
    return torch.cat(found) + queries.broadcast(packing.starts)[:, None]


def search_reference(query: Tensor, clouds: Tensor, count: int, limit: float, by_distance: bool) -> Tensor:
    """[b, q, count] indices into `clouds` [b, n, 3] whose squared distance from `query` [b, q, 3] is below `limit`."""
    x, y, z = (query.permute(2, 0, 1)[..., None] - clouds.permute(2, 0, 1).contiguous()[:, :, None]).square_()
    distance = x.add_(y).add_(z).nan_to_num_(torch.inf, torch.inf)  # [b, q, n]
    rank = distance if by_distance else torch.where(distance < limit, 0.0, torch.inf)
    # Floats that are not negative order like their bits, and the index below the bits settles ties.
    size = clouds.shape[1]
    keys = torch.arange(size, device=clouds.device).add(rank.view(torch.int32), alpha=1 << 32)
    index = keys.topk(min(count, size), largest=False).values % (1 << 32)
    index = torch.where(rank.gather(2, index) < torch.inf, index, index[..., :1])
    return torch.cat([index, index[..., :1].expand(-1, -1, count - index.shape[2])], 2)
