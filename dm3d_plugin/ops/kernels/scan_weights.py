"""Stacks and casts the scan's weights of up to three paths in one launch, and takes their gradients back in one."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..contract import MOST_PATHS
from .launch import launch

BLOCK = tl.constexpr(512)
KINDS = 5  # x_proj [W, E], delta_proj [E, R], A_log [N, E], D [E] and delta_bias [E]


@triton.jit
def _stack_one(X0: tensor, X1: tensor, X2: tensor, Y: tensor, SIZE: tl.constexpr, IS_LOG: tl.constexpr) -> None:
    path, i = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X0 + i, (i < SIZE) & (path == 0), 0.0) + tl.load(X1 + i, (i < SIZE) & (path == 1), 0.0)
    x += tl.load(X2 + i, (i < SIZE) & (path == 2), 0.0)
    if IS_LOG:
        x = -tl.exp(x)
    tl.store(Y + path * SIZE + i, x, i < SIZE)


@triton.jit
def _stack(
    X_PROJ0: tensor, DELTA0: tensor, A_LOG0: tensor, D0: tensor, BIAS0: tensor,
    X_PROJ1: tensor, DELTA1: tensor, A_LOG1: tensor, D1: tensor, BIAS1: tensor,
    X_PROJ2: tensor, DELTA2: tensor, A_LOG2: tensor, D2: tensor, BIAS2: tensor,
    X_PROJ: tensor, DELTA: tensor, A: tensor, D: tensor, BIAS: tensor,
    E: tl.constexpr, W: tl.constexpr, R: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    _stack_one(X_PROJ0, X_PROJ1, X_PROJ2, X_PROJ, W * E, False)
    _stack_one(DELTA0, DELTA1, DELTA2, DELTA, E * R, False)
    _stack_one(A_LOG0, A_LOG1, A_LOG2, A, N * E, True)
    _stack_one(D0, D1, D2, D, E, False)
    _stack_one(BIAS0, BIAS1, BIAS2, BIAS, E, False)


@triton.jit
def _transpose(X: tensor, Y: tensor, path: tensor, i: tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """From [P, COLUMNS, ROWS] to [P, ROWS, COLUMNS]."""
    base, live = path * (ROWS * COLUMNS), i < ROWS * COLUMNS
    tl.store(Y + base + i, tl.load(X + base + i % COLUMNS * ROWS + i // COLUMNS, live, 0.0), live)


@triton.jit
def _gradients(
    DX_PROJ_T: tensor, DDELTA_T: tensor, DA: tensor, A: tensor, DX_PROJ: tensor, DDELTA: tensor, DA_LOG: tensor,
    STRIDE: tl.constexpr, E: tl.constexpr, W: tl.constexpr, R: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    path, i = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _transpose(DX_PROJ_T, DX_PROJ, path, i, W, E)
    _transpose(DDELTA_T, DDELTA, path, i, E, R)
    da, a = tl.load(DA + path * STRIDE + i, i < N * E, 0.0), tl.load(A + path * (N * E) + i, i < N * E, 0.0)
    tl.store(DA_LOG + path * (N * E) + i, da * a, i < N * E)


def _launch(kernel: Any, x_proj: Tensor, delta_proj: Tensor, A: Tensor, *arguments: Any) -> None:
    (paths, width, channels), rank, states = x_proj.shape, delta_proj.shape[2], A.shape[1]
    grid = triton.cdiv(max(width, rank, states) * channels, BLOCK.value), paths
    launch(kernel, grid, *arguments, channels, width, rank, states)


def _empty_stacks(weights: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    types = dtype, dtype, *[torch.float32] * 3
    kinds = zip(weights[:KINDS], types, strict=True)
    return tuple(each.new_empty(len(weights) // KINDS, *each.shape, dtype=wanted) for each, wanted in kinds)


@torch.library.custom_op(
    "dm3d::stack_scan_weights",
    mutates_args=(),
    schema="(Tensor[] weights, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def stack_scan_weights(weights: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """From each path's five float32 weights in turn: x_proj and delta_proj in `dtype`, then A, D and delta_bias."""
    stacks, dense = _empty_stacks(weights, dtype), [each.contiguous() for each in weights]
    _launch(_stack, *stacks[:3], *(dense * MOST_PATHS)[: KINDS * MOST_PATHS], *stacks)  # absent paths are not read
    return stacks


def _empty_gradients(dx_proj: Tensor, ddelta_proj: Tensor, dA: Tensor, A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return A.new_empty(dx_proj.shape), A.new_empty(ddelta_proj.shape), A.new_empty(A.shape)


@torch.library.custom_op("dm3d::stack_scan_weights_backward", mutates_args=())
def stack_scan_weights_backward(
    dx_proj: Tensor, ddelta_proj: Tensor, dA: Tensor, A: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Dense float32 gradients. Those of the two projections come transposed from their matrix products."""
    gradients, dA = _empty_gradients(dx_proj, ddelta_proj, dA, A), dA if dA[0].is_contiguous() else dA.contiguous()
    inputs = dx_proj.mT.contiguous(), ddelta_proj.mT.contiguous(), dA, A.contiguous()
    _launch(_gradients, *gradients, *inputs, *gradients, dA.stride(0))
    return gradients


def _gradient(ctx: Any, *gradients: Tensor) -> tuple[list[Tensor], None]:
    stacks = *stack_scan_weights_backward(*gradients[:3], *ctx.saved_tensors), *gradients[3:]
    return [stack[path] for path in range(len(stacks[0])) for stack in stacks], None


stack_scan_weights.register_fake(_empty_stacks)
stack_scan_weights_backward.register_fake(_empty_gradients)
stack_scan_weights.register_autograd(
    _gradient, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[2])
)
