"""One over the standard deviation of each cloud's differences, from their moments. A program takes one cloud."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from ..contract import FLAT_VARIANCE, SPREAD_EPSILON
from .launch import cloud_rows, launch

BLOCK = tl.constexpr(512)
FLAT, EPSILON = tl.constexpr(FLAT_VARIANCE), tl.constexpr(SPREAD_EPSILON)


@triton.jit
def _sum(X: tensor, count: tensor) -> tensor:
    total, done = tl.zeros((BLOCK,), tl.float32), 0
    while done < count:
        i = done + tl.arange(0, BLOCK)
        total += tl.load(X + i, i < count, 0.0)
        done += BLOCK
    return tl.sum(total, 0)


@triton.jit
def _fill(X: tensor, count: tensor, value: tensor) -> None:
    done = 0
    while done < count:
        i = done + tl.arange(0, BLOCK)
        tl.store(X + i, tl.zeros((BLOCK,), tl.float32) + value, i < count)
        done += BLOCK


@triton.jit(do_not_specialize=["rows"])
def _spread(
    MOMENTS: tensor, OFFSET: tensor, SCALE: tensor, DMOMENTS: tensor, rows: tensor, TILES: tl.constexpr,
    C: tl.constexpr, K: tl.constexpr, FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """Writes SCALE; or, given DMOMENTS to write, reads SCALE as the gradient."""
    start, size = cloud_rows(OFFSET, tl.program_id(0))
    sums, squares, points = start * TILES, (rows + start) * TILES, (size - FIRST).to(tl.float32)
    mean = _sum(MOMENTS + sums, size * TILES) / (points * C)
    unbiased = points * (K * C) / tl.maximum(points * (K * C) - 1, 1.0)
    variance = (_sum(MOMENTS + squares, size * TILES) / (points * C) - mean * mean) * unbiased
    spread = tl.sqrt(tl.where(variance <= FLAT, 1.0, variance))
    scale = tl.where(variance <= FLAT, 0.0, 1 / (spread + EPSILON))
    if DMOMENTS is None:
        _fill(SCALE + start, size, scale)
    else:
        dsquare = -0.5 * _sum(SCALE + start, size) * scale * scale / spread * unbiased / (points * C)
        _fill(DMOMENTS + sums, size * TILES, -2 * mean * dsquare)
        _fill(DMOMENTS + squares, size * TILES, dsquare)


@torch.library.custom_op("dm3d::inverse_spread", mutates_args=())
def inverse_spread(moments: Tensor, offset: Tensor, channels: int, neighbours: int, first: int) -> Tensor:
    """[T] from the `moments` [2, T, tiles] that `difference_moments` gives."""
    scale, sizes = moments.new_empty(moments.shape[1]), (*moments.shape[1:], channels, neighbours, first)
    launch(_spread, (len(offset),), moments.contiguous(), offset, scale, None, *sizes)
    return scale


@torch.library.custom_op("dm3d::inverse_spread_backward", mutates_args=())
def inverse_spread_backward(
    dscale: Tensor, moments: Tensor, offset: Tensor, channels: int, neighbours: int, first: int
) -> Tensor:
    dmoments, sizes = moments.new_empty(moments.shape), (*moments.shape[1:], channels, neighbours, first)
    launch(_spread, (len(offset),), moments.contiguous(), offset, dscale.contiguous(), dmoments, *sizes)
    return dmoments


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    moments, offset, *ctx.sizes = inputs
    ctx.save_for_backward(moments, offset)


def _gradient(ctx: Any, dscale: Tensor) -> tuple[Tensor | None, ...]:
    return inverse_spread_backward(dscale, *ctx.saved_tensors, *ctx.sizes), None, None, None, None


inverse_spread.register_fake(lambda moments, *_: moments.new_empty(moments.shape[1]))
inverse_spread_backward.register_fake(lambda dscale, moments, *_: moments.new_empty(moments.shape))
inverse_spread.register_autograd(_gradient, setup_context=_save)
