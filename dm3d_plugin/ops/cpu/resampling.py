"""Weighted sums of neighbours' rows on a CPU."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_index
from .compiling import compiled
from .simd import LANES, add_to, full, load, store, total
from .threads import add_up, run_tasks, shards


@compiled
def _forward(tasks: ndarray, source: ndarray, weight: ndarray, index: ndarray, y: ndarray) -> None:
    for _, start, end in tasks:
        for row in range(start, end):
            for c in range(0, source.shape[1], LANES):
                gathered = full(0)
                for j in range(index.shape[1]):
                    gathered += load(source, (index[row, j], c)) * weight[row, j]
                store(y, (row, c), gathered)


@compiled
def _backward(
    tasks: ndarray, source: ndarray, weight: ndarray, index: ndarray, dy: ndarray, dsource: ndarray, dweight: ndarray
) -> None:
    for shard, first, last in tasks:
        for row in range(len(index)):
            for j in range(index.shape[1]):
                other, factor, products = index[row, j], weight[row, j], full(0)
                for c in range(first, last, LANES):
                    gradient = load(dy, (row, c))
                    products += gradient * load(source, (other, c))
                    add_to(dsource, (other, c), gradient * factor)
                dweight[shard, row, j] = total(products)


class WeightedGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, weight: Tensor, index: Tensor) -> Tensor:
        check_index(index, len(weight), len(source))
        y, ctx.work = source.new_empty(len(index), source.shape[1]), index.numel() * source.shape[1]
        run_tasks(_forward, shards(len(y), ctx.work), ctx.work, source, weight, index, y)
        ctx.save_for_backward(source, weight, index)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        source, weight, index = ctx.saved_tensors
        tasks = shards(source.shape[1], ctx.work, LANES)
        dsource, dweight = source.new_zeros(source.shape), weight.new_empty(len(tasks), *weight.shape)
        run_tasks(_backward, tasks, ctx.work, source, weight, index, dy, dsource, dweight)
        return dsource, add_up(dweight), None
