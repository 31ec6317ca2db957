"""A grouped 1×1 convolution with narrow groups on a CPU, where PyTorch's is slower than the dense product."""

from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_shapes
from .simd import LANES, add_to, compiled, full, load, store
from .threads import run_tasks, shards

ROWS = 16  # whose part of the weights' gradient is summed in a register


@compiled
def _multiply(tasks: ndarray, x: ndarray, weight: ndarray, outputs: int, y: ndarray) -> None:
    """`weight` is [groups, inputs, outputs and padding]. A group overwrites what the one before it wrote too many."""
    groups, inputs, _ = weight.shape
    for _, start, end in tasks:
        for row in range(start, end, 2):
            other = min(row + 1, end - 1)  # two rows at a time share the weights' loads
            for group in range(groups):
                for o in range(0, outputs, LANES):
                    first, second = full(0), full(0)
                    for i in range(inputs):
                        w, column = load(weight, (group, i, o)), np.uintp(group * inputs + i)
                        first, second = first + w * x[row, column], second + w * x[other, column]
                    store(y, (row, group * outputs + o), first)
                    store(y, (other, group * outputs + o), second)


@compiled
def _weight_gradient(tasks: ndarray, x: ndarray, dy: ndarray, inputs: int, dweight: ndarray) -> None:
    """`dweight` is [shards, groups, outputs, inputs and padding]."""
    _, groups, outputs, _ = dweight.shape
    for shard, start, end in tasks:
        for origin in range(start, end, ROWS):
            for group in range(groups):
                for i in range(0, inputs, LANES):
                    for o in range(outputs):
                        products, column = full(0), np.uintp(group * outputs + o)
                        for row in range(origin, min(origin + ROWS, end)):
                            products += load(x, (row, group * inputs + i)) * dy[np.uintp(row), column]
                        add_to(dweight, (shard, group, o, i), products)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    groups, _, outputs = weight.shape
    y, work = x.new_empty(len(x), groups * outputs), len(x) * weight.numel()
    padded = torch.nn.functional.pad(weight, (0, -outputs % LANES))
    run_tasks(_multiply, shards(len(x), work), work, x, padded, outputs, y)
    return y


class GroupedLinear(torch.autograd.Function):
    """[T, groups * outputs] from x [T, groups * inputs] and a weight [groups, outputs, inputs]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        check_shapes((x, (len(x), len(weight) * weight.shape[2])))
        ctx.save_for_backward(x, weight)
        return _product(x, weight.mT)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        (groups, outputs, inputs), work = weight.shape, len(x) * weight.numel()
        tasks = shards(len(x), work)
        dweight = x.new_zeros(len(tasks), groups, outputs, inputs + -inputs % LANES)
        run_tasks(_weight_gradient, tasks, work, x, dy, inputs, dweight)
        return _product(dy, weight), dweight.sum(0)[..., :inputs]
