"""The SiLU gates and cross gates of all three paths on a CPU, in one pass."""

from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_shapes
from .simd import LANES, compiled, load, sigmoid, silu_slope, store
from .threads import run_tasks, shards


@compiled
def _gate(
    tasks: ndarray, scanned: ndarray, gates0: ndarray, gates1: ndarray, fused: ndarray, dscanned: ndarray,
    dgates: ndarray,
) -> None:  # fmt: skip
    """Writes `fused` [T, 3, E]; or, if there is room in `dscanned` and `dgates`, reads it as the gradient."""
    for _, start, end in tasks:
        for row in range(start, end):
            for c in range(0, gates0.shape[1], LANES):
                y0, y1, out2 = load(scanned, (0, row, c)), load(scanned, (1, row, c)), load(scanned, (2, row, c))
                gate0, gate1 = load(gates0, (row, c)), load(gates1, (row, c))
                open0, open1 = sigmoid(gate0), sigmoid(gate1)
                out0, out1 = y0 * gate0 * open0, y1 * gate1 * open1
                vote0, vote1, vote2 = sigmoid(out0), sigmoid(out1), sigmoid(out2)
                if not len(dscanned):
                    store(fused, (row, 0, c), 0.5 * out0 * (vote1 + vote2))
                    store(fused, (row, 1, c), 0.5 * out1 * (vote0 + vote2))
                    store(fused, (row, 2, c), 0.5 * out2 * (vote0 + vote1))
                    continue
                d0, d1, d2 = load(fused, (row, 0, c)), load(fused, (row, 1, c)), load(fused, (row, 2, c))
                dout0 = 0.5 * (d0 * (vote1 + vote2) + vote0 * (1 - vote0) * (d1 * out1 + d2 * out2))
                dout1 = 0.5 * (d1 * (vote0 + vote2) + vote1 * (1 - vote1) * (d0 * out0 + d2 * out2))
                dout2 = 0.5 * (d2 * (vote0 + vote1) + vote2 * (1 - vote2) * (d0 * out0 + d1 * out1))
                store(dscanned, (0, row, c), dout0 * gate0 * open0)
                store(dscanned, (1, row, c), dout1 * gate1 * open1)
                store(dscanned, (2, row, c), dout2)
                store(dgates, (0, row, c), dout0 * y0 * silu_slope(gate0, open0))
                store(dgates, (1, row, c), dout1 * y1 * silu_slope(gate1, open1))


def _run(scanned: Tensor, *others: Tensor) -> None:
    work = 2 * scanned.numel()
    run_tasks(_gate, shards(scanned.shape[1], work), work, scanned, *others)


class CrossGate(torch.autograd.Function):
    """[T, 3, E] from the scans [3, T, E] and two gates [T, E]."""

    @staticmethod
    def forward(ctx: Any, scanned: Tensor, gate0: Tensor, gate1: Tensor) -> Tensor:
        check_shapes((gate0, scanned.shape[1:]), (gate1, scanned.shape[1:]))
        fused, nothing = scanned.new_empty(len(gate0), 3, gate0.shape[1]), scanned.new_empty(0, 0, 0)
        _run(scanned, gate0, gate1, fused, nothing, nothing)
        ctx.save_for_backward(scanned, gate0, gate1)
        return fused

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dfused: Tensor) -> tuple[Tensor, ...]:
        scanned, gate0, gate1 = ctx.saved_tensors
        dscanned, dgates = scanned.new_empty(scanned.shape), gate0.new_empty(2, *gate0.shape)
        _run(scanned, gate0, gate1, dfused, dscanned, dgates)
        return dscanned, *dgates
