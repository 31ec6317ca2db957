"""The maximum over neighbours. Its gradient follows the reversed edges, and takes those that won."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, load_rows, store_rows, this_tile

TILE = Tiling(elements=1024)
BACKWARD_TILE = Tiling(elements=256, warps=1)  # All rows of a tile wait for the one with the most readers.


@triton.jit(do_not_specialize=["rows"])
def _forward(
    SOURCE: tensor, INDEX: tensor, TOP: tensor, WINNER: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr, K: tl.constexpr, RELATIVE: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    top = load_rows(SOURCE, tl.load(INDEX + row * K, row < rows, 0), C, channel, live)
    winner = tl.zeros(live.shape, tl.int32)
    for j in tl.static_range(1, K):
        x = load_rows(SOURCE, tl.load(INDEX + row * K + j, row < rows, 0), C, channel, live)
        top, winner = tl.maximum(top, x, propagate_nan=tl.PropagateNan.ALL), tl.where(x > top, j, winner)
    if RELATIVE:
        top -= load_rows(SOURCE, row, C, channel, live)
    store_rows(TOP, row, C, channel, top, live)
    store_rows(WINNER, row, C, channel, winner, live)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    DY: tensor, WINNER: tensor, EDGES: tensor, BOUNDS: tensor, DX: tensor, rows: tensor, C: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr, RELATIVE: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    first = tl.load(BOUNDS + row, row < rows, 0).to(tl.int32)
    end = tl.load(BOUNDS + row + 1, row < rows, 0).to(tl.int32)
    dx = tl.zeros((ROWS, CHANNELS), tl.float32)
    if RELATIVE:
        dx -= load_rows(DY, row, C, channel, live)
    done, most = 0, tl.max(end - first)
    while done < most:
        for _ in tl.static_range(4):
            has_edge = first + done < end
            edge = tl.load(EDGES + first + done, has_edge, 0).to(tl.int32)
            winner = tl.load(WINNER + (edge // K).to(tl.int64) * C + channel, live & has_edge, 0)
            dx += tl.where(winner == edge % K, load_rows(DY, edge // K, C, channel, live & has_edge), 0.0)
            done += 1
    store_rows(DX, row, C, channel, dx, live)


def _empty_outputs(source: Tensor, index: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = index.shape[0], source.shape[1]
    return source.new_empty(shape), source.new_empty(shape, dtype=torch.int8 if index.shape[1] < 128 else torch.int32)


@torch.library.custom_op("dm3d::neighbour_max", mutates_args=())
def neighbour_max(
    source: Tensor, index: Tensor, edges: Tensor | None, bounds: Tensor | None, relative: bool
) -> tuple[Tensor, Tensor]:
    """The maxima, and which of a row's neighbours has each."""
    top, winner = _empty_outputs(source, index)
    tensors = source.contiguous(), index.contiguous(), top, winner
    TILE.launch(_forward, top.shape, *tensors, K=index.shape[1], RELATIVE=relative)
    return top, winner


def _empty_gradient(dy: Tensor, winner: Tensor, edges: Tensor, bounds: Tensor, relative: bool) -> Tensor:
    return dy.new_empty(bounds.shape[0] - 1, dy.shape[1])


@torch.library.custom_op("dm3d::neighbour_max_backward", mutates_args=())
def neighbour_max_backward(dy: Tensor, winner: Tensor, edges: Tensor, bounds: Tensor, relative: bool) -> Tensor:
    dx = _empty_gradient(dy, winner, edges, bounds, relative)
    tensors = dy.contiguous(), winner, edges, bounds, dx
    BACKWARD_TILE.launch(_backward, dx.shape, *tensors, K=len(edges) // len(dy), RELATIVE=relative)
    return dx


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, _, edges, bounds, ctx.relative = inputs
    ctx.save_for_backward(output[1], edges, bounds)
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return neighbour_max_backward(dy, *ctx.saved_tensors, ctx.relative), None, None, None, None


neighbour_max.register_fake(_empty_outputs)
neighbour_max_backward.register_fake(_empty_gradient)
neighbour_max.register_autograd(_gradient, setup_context=_save)
