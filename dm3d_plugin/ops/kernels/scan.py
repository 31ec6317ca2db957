"""The scan as a custom operator: how the rows are cut into chunks, the launches and the gradient's wiring."""

from typing import Any

import torch
import triton
from torch import Tensor

from ..contract import scan_dtype
from . import scan_sweeps
from .launch import launch

BLOCK = 64  # channels of a warp
# With more registers, fewer than three warps fit a scheduler, and a usual batch no longer runs in one wave.
BACKWARD_OPTIONS = {"maxnreg": 168}
WARPS_TO_FILL = 1584  # three for each scheduler of an H100
SHORTEST_CHUNK, LONGEST_CHUNK = 4, 128
LONGEST_WHOLE_SEQUENCE = 272


def plan(u: Tensor, common_size: int) -> tuple[int, bool]:
    """The rows in a chunk, and whether states must be carried between chunks, which takes a second sweep."""
    paths, rows, channels = u.shape
    across = paths * ((channels + BLOCK - 1) // BLOCK)
    waves = -(-rows * across // (WARPS_TO_FILL * LONGEST_CHUNK))  # whole ones, so that none runs half empty
    chunk = max(-(-rows // max(1, waves * WARPS_TO_FILL // across)), SHORTEST_CHUNK)
    if 0 < common_size <= min(3 * chunk, LONGEST_WHOLE_SEQUENCE):
        return common_size * max(1, chunk // common_size), False
    return chunk, True


def _sweep(kernel: Any, chunk: int, *tensors: Tensor | None, **options: Any) -> None:
    """`tensors` start with one like u, the raw delta, bc and A."""
    (paths, rows, channels), states = tensors[0].shape, tensors[3].shape[1]  # type: ignore[union-attr]
    block = min(BLOCK, max(32, triton.next_power_of_2(channels)))
    grid = triton.cdiv(rows, chunk), triton.cdiv(channels, block), paths
    sizes = channels, states, block, triton.next_power_of_2(states)
    launch(kernel, grid, *tensors, rows, chunk, *sizes, num_warps=1, **options)


def _carried(chunk: int, x: Tensor, raw: Tensor, bc: Tensor, A: Tensor, *rest: Tensor, backward: bool) -> Tensor:
    """[P, chunks, N, E] the state that enters each chunk; or backwards, with x = dy, the adjoint."""
    (paths, states, channels), chunks = A.shape, triton.cdiv(x.shape[1], chunk)
    summary, entry = (A.new_empty(paths, chunks, states, channels) for _ in range(2))
    elapsed = A.new_empty(paths, chunks, channels)
    _sweep(scan_sweeps.summarise, chunk, x, raw, bc, A, *rest, summary, elapsed, BACKWARD=backward)
    grid = triton.cdiv(states * channels, 128), paths
    launch(
        scan_sweeps.carry, grid, summary, elapsed, A, entry, chunks, channels, states, 128, 16, backward, num_warps=1
    )
    return entry


@torch.library.custom_op("dm3d::selective_scan", mutates_args=())
def selective_scan(
    u: Tensor, raw: Tensor, bc: Tensor, A: Tensor, D: Tensor, bias: Tensor, position_ids: Tensor, common_size: int
) -> tuple[Tensor, Tensor]:
    """y, and the chunks' first states for the backward pass. A is [P, N, E]; only u and raw may be half precision."""
    chunk, is_carried = plan(u, common_size)
    inputs = [each.contiguous() for each in (u, raw, bc, A, bias, position_ids)]
    entry = _carried(chunk, *inputs, backward=False) if is_carried else None
    y = u.new_empty(u.shape, dtype=scan_dtype(u))
    _sweep(scan_sweeps.forward, chunk, *inputs, D.contiguous(), entry, y)
    return y, A.new_empty(0) if entry is None else entry


@selective_scan.register_fake
def _(
    u: Tensor, raw: Tensor, bc: Tensor, A: Tensor, D: Tensor, bias: Tensor, position_ids: Tensor, common_size: int
) -> tuple[Tensor, Tensor]:
    chunk, is_carried = plan(u, common_size)
    entry = (len(A), (u.shape[1] + chunk - 1) // chunk, *A.shape[1:]) if is_carried else (0,)
    return u.new_empty(u.shape, dtype=scan_dtype(u)), A.new_empty(entry)


@torch.library.custom_op("dm3d::selective_scan_backward", mutates_args=())
def selective_scan_backward(
    dy: Tensor,
    u: Tensor,
    raw: Tensor,
    bc: Tensor,
    A: Tensor,
    D: Tensor,
    bias: Tensor,
    position_ids: Tensor,
    entry: Tensor,
    common_size: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: D
    """The gradients of u and raw; and as partial sums, which need no atomics, those of bc and of [A, D, bias]."""
    chunk, is_carried = plan(u, common_size)
    dy = dy.contiguous()
    inputs = [each.contiguous() for each in (u, raw, bc, A, bias, position_ids)]
    carried = (entry, _carried(chunk, dy, *inputs[1:], backward=True)) if is_carried else (None, None)
    gradients, outflow = _empty_gradients(dy, u, raw, bc, A, common_size), A.new_empty(u.shape)
    _sweep(scan_sweeps.backward, chunk, *inputs, D.contiguous(), *carried, dy, outflow, *gradients, **BACKWARD_OPTIONS)
    return gradients


@selective_scan_backward.register_fake
def _empty_gradients(
    dy: Tensor, u: Tensor, raw: Tensor, bc: Tensor, A: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (paths, states, channels), chunk = A.shape, plan(u, rest[-1])[0]
    dbc = A.new_empty((channels + BLOCK - 1) // BLOCK, *bc.shape)
    dweights = A.new_empty(paths, (u.shape[1] + chunk - 1) // chunk, states + 2, channels)
    return u.new_empty(u.shape), raw.new_empty(u.shape), dbc, dweights


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.common_size = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
    du, draw, dbc, dweights = selective_scan_backward(dy, *ctx.saved_tensors, ctx.common_size)
    dweights = dweights.sum(1)
    return du, draw, dbc.sum(0), dweights[:, :-2], dweights[:, -2], dweights[:, -1], None, None


selective_scan.register_autograd(_gradient, setup_context=_save)
