"""GELU on a CPU. The forward pass also keeps the slope, which leaves one product for the backward pass."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .compiling import compiled
from .simd import LANES, absolute, exp, load, store, where_less
from .threads import run_tasks, shards


@compiled
def _forward(tasks: ndarray, x: ndarray, y: ndarray, slope: ndarray) -> None:
    for _, start, end in tasks:
        for i in range(start, end, LANES):
            value = load(x, (i,))
            # The normal distribution's tail, to 1e-7 (Abramowitz and Stegun, 26.2.17).
            density, t = 0.3989422804 * exp(-0.5 * value * value), 1 / (1 + 0.2316419 * absolute(value))
            tail = (
                density
                * t
                * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
            )
            below = where_less(value, 0, tail, 1 - tail)
            store(y, (i,), value * below)
            if len(slope):
                store(slope, (i,), below + value * density)


class GELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y, slope = x.new_empty(x.shape), x.new_empty(x.numel() * ctx.needs_input_grad[0])
        run_tasks(_forward, shards(x.numel(), 4 * x.numel(), LANES), 4 * x.numel(), x.flatten(), y.view(-1), slope)
        ctx.save_for_backward(slope)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy * ctx.saved_tensors[0].view(dy.shape)
