"""CASU's gain on a CPU, in place of twenty operators on three columns."""

import math
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor

from .checks import check_shapes
from .compiling import compiled


@compiled
def _gain(
    stride: ndarray, displacement: ndarray, follows: ndarray, gain: ndarray, dgain: ndarray, ddisplacement: ndarray
) -> None:
    """Writes `gain`; or, given rows of `dgain`, reads it and adds to `ddisplacement`."""
    for row in range(len(gain)):
        if follows[row, 0]:
            x = stride[row, 0] + displacement[row, 0] - displacement[row - 1, 0]
            y = stride[row, 1] + displacement[row, 1] - displacement[row - 1, 1]
            z = stride[row, 2] + displacement[row, 2] - displacement[row - 1, 2]
            length = math.sqrt(x * x + y * y + z * z)
            if not len(dgain):
                gain[row, 0] = 2 / (1 + math.exp(-2 * length))  # 1 + tanh
            elif length:
                slope = dgain[row, 0] * gain[row, 0] * (2 - gain[row, 0]) / length
                for axis, jump in enumerate((x, y, z)):
                    ddisplacement[row, axis] += slope * jump
                    ddisplacement[row - 1, axis] -= slope * jump


class ContinuityGain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stride: Tensor, displacement: Tensor, follows: Tensor) -> Tensor:
        rows = stride.shape[0]
        check_shapes((stride, (rows, 3)), (displacement, (rows, 3)), (follows, (rows, 1)))
        tensors = stride, displacement.contiguous(), follows, stride.new_ones(rows, 1)
        arrays = [each.numpy(force=True) for each in tensors]
        _gain(*arrays, arrays[3][:0], arrays[3][:0])
        ctx.save_for_backward(*tensors)
        return tensors[3]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dgain: Tensor) -> tuple[None, Tensor, None]:
        ddisplacement = dgain.new_zeros(dgain.shape[0], 3)
        _gain(*(each.numpy(force=True) for each in (*ctx.saved_tensors, dgain.contiguous(), ddisplacement)))
        return None, ddisplacement, None
