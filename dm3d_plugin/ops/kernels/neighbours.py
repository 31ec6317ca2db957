"""Neighbour search with a cloud's distances in registers: each round takes the best point that is left."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import cloud_rows, launch, load_points

ABSENT = tl.constexpr(0x7F800000)  # the bits of infinity


@triton.jit(do_not_specialize=["count", "tiles"])
def _search(
    QUERY: tensor, QUERY_OFFSET: tensor, COORD: tensor, OFFSET: tensor, FOUND: tensor, limit: tensor, count: tensor,
    tiles: tensor, QUERIES: tl.constexpr, POINTS: tl.constexpr, BY_DISTANCE: tl.constexpr,
) -> None:  # fmt: skip
    cloud = tl.program_id(0) // tiles
    query_start, queries = cloud_rows(QUERY_OFFSET, cloud)
    start, size = cloud_rows(OFFSET, cloud)
    q, i = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)[:, None], tl.arange(0, POINTS)[None, :]
    query_x, query_y, query_z = load_points(QUERY + 3 * query_start, q, q < queries)
    x, y, z = load_points(COORD + 3 * start, i, i < size)
    dx, dy, dz = query_x - x, query_y - y, query_z - z
    distance = dx * dx + dy * dy + dz * dz
    rank = tl.where((i < size) & (distance < limit), distance.to(tl.int32, bitcast=True) * BY_DISTANCE, ABSENT)
    first, done = tl.zeros((QUERIES, 1), tl.int32), 0
    while done < count:
        best = tl.min(rank, 1, keep_dims=True)
        index = tl.min(tl.where(rank == best, i, POINTS), 1, keep_dims=True)
        first = tl.where(done == 0, index, first)
        tl.store(FOUND + (query_start + q) * count + done, start + tl.where(best < ABSENT, index, first), q < queries)
        rank = tl.where(i == index, ABSENT, rank)
        done += 1


@torch.library.custom_op("dm3d::search", mutates_args=())
def search(
    query: Tensor, query_offset: Tensor, coord: Tensor, offset: Tensor, most_queries: int, most_points: int,
    count: int, limit: float, by_distance: bool,
) -> Tensor:  # fmt: skip
    points = max(32, triton.next_power_of_2(most_points))
    queries = min(max(1, 1024 // points), 4)
    tiles, found = triton.cdiv(most_queries, queries), offset.new_empty(len(query), count)
    arguments = query.contiguous(), query_offset, coord.contiguous(), offset, found, limit, count, tiles
    # Fused multiply-adds would round the distances, and so break ties, differently from the CPU.
    options = {"num_warps": max(1, points // 1024), "enable_fp_fusion": False}
    launch(_search, (tiles * len(offset),), *arguments, queries, points, int(by_distance), **options)
    return found


@search.register_fake
def _(query: Tensor, *rest: Any) -> Tensor:
    *_, count, _limit, _by_distance = rest
    return query.new_empty(query.shape[0], count, dtype=torch.int64)
