"""Means of neighbours' differences and of their magnitudes or squares, with the differences never written."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, load_rows, store_rows, this_tile

TILE = Tiling(elements=1024)


@triton.jit(do_not_specialize=["rows"])
def _forward(
    X: tensor, INDEX: tensor, Y: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
    K: tl.constexpr, SQUARED: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    own = load_rows(X, row, C, channel, live)
    first, second = tl.zeros(own.shape, tl.float32), tl.zeros(own.shape, tl.float32)
    for j in tl.static_range(K):
        difference = load_rows(X, tl.load(INDEX + row * K + j, row < rows, 0), C, channel, live) - own
        first += difference
        second += difference * difference if SQUARED else tl.abs(difference)
    if SQUARED:
        tiles, tile = tl.num_programs(1), tl.program_id(1)
        store_rows(Y, row, tiles, tile, tl.sum(first, 1, keep_dims=True) * (1 / K), row < rows)
        store_rows(Y, rows + row, tiles, tile, tl.sum(second, 1, keep_dims=True) * (1 / K), row < rows)
    else:
        store_rows(Y, row, C, channel, first * (1 / K), live)
        store_rows(Y, rows + row, C, channel, second * (1 / K), live)


@triton.jit
def _load_dy(
    DY: tensor, row: tensor, has_row: tensor, channel: tensor, C: tl.constexpr, SQUARED: tl.constexpr
) -> tensor:
    if SQUARED:
        dy = load_rows(DY, row, tl.num_programs(1), tl.program_id(1), has_row)
    else:
        dy = load_rows(DY, row, C, channel, has_row & (channel < C))
    return dy


@triton.jit
def _slope(difference: tensor, SQUARED: tl.constexpr) -> tensor:
    return 2 * difference if SQUARED else tl.where(difference > 0, 1.0, tl.where(difference < 0, -1.0, 0.0))


@triton.jit(do_not_specialize=["rows"])
def _backward(
    X: tensor, INDEX: tensor, EDGES: tensor, BOUNDS: tensor, DY: tensor, DX: tensor, rows: tensor, C: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr, SQUARED: tl.constexpr,
) -> None:  # fmt: skip
    """A row loses what its own edges carry, and gains what those of its readers do."""
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    own, has_row = load_rows(X, row, C, channel, live), row < rows
    slopes = tl.zeros(own.shape, tl.float32)
    for j in tl.static_range(K):
        slopes += _slope(load_rows(X, tl.load(INDEX + row * K + j, has_row, 0), C, channel, live) - own, SQUARED)
    dx = -K * _load_dy(DY, row, has_row, channel, C, SQUARED) - slopes * _load_dy(
        DY, rows + row, has_row, channel, C, SQUARED
    )
    first, end = tl.load(BOUNDS + row, has_row, 0).to(tl.int32), tl.load(BOUNDS + row + 1, has_row, 0).to(tl.int32)
    done, most = 0, tl.max(end - first)
    while done < most:
        for _ in tl.static_range(2):
            has_edge = first + done < end
            reader = tl.load(EDGES + first + done, has_edge, 0).to(tl.int32) // K
            slope = _slope(own - load_rows(X, reader, C, channel, live & has_edge), SQUARED)
            dx += _load_dy(DY, reader, has_edge, channel, C, SQUARED)
            dx += slope * _load_dy(DY, rows + reader, has_edge, channel, C, SQUARED)
            done += 1
    store_rows(DX, row, C, channel, dx * (1 / K), live)


def _empty_moments(x: Tensor, index: Tensor, edges: Tensor | None, bounds: Tensor | None, squared: bool) -> Tensor:
    if squared:
        return x.new_empty(2, x.shape[0], TILE.grid(*x.shape)[1], dtype=torch.float32)
    return x.new_empty(2, *x.shape)


@torch.library.custom_op("dm3d::difference_moments", mutates_args=())
def difference_moments(x: Tensor, index: Tensor, edges: Tensor | None, bounds: Tensor | None, squared: bool) -> Tensor:
    """[2, T, C] with magnitudes; or with squares [2, T, tiles], summed over each tile's channels."""
    y = _empty_moments(x, index, edges, bounds, squared)
    TILE.launch(_forward, x.shape, x.contiguous(), index.contiguous(), y, K=index.shape[1], SQUARED=squared)
    return y


@torch.library.custom_op("dm3d::difference_moments_backward", mutates_args=())
def difference_moments_backward(
    dy: Tensor, x: Tensor, index: Tensor, edges: Tensor, bounds: Tensor, squared: bool
) -> Tensor:
    dx, inputs = x.new_empty(x.shape), [each.contiguous() for each in (x, index, edges, bounds, dy)]
    TILE.launch(_backward, x.shape, *inputs, dx, K=index.shape[1], SQUARED=squared)
    return dx


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.squared = inputs
    ctx.save_for_backward(*tensors)


def _gradient(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return difference_moments_backward(dy, *ctx.saved_tensors, ctx.squared), None, None, None, None


difference_moments.register_fake(_empty_moments)
difference_moments_backward.register_fake(lambda dy, x, *_: x.new_empty(x.shape))
difference_moments.register_autograd(_gradient, setup_context=_save)
