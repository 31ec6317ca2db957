"""Sums of neighbours' rows under Gaussian weights, which the kernels compute as they go. A program takes whole rows."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, load_rows, sigmoid, store_rows, this_tile, with_dense_rows
from .resampling import collect


def whole_rows(channels: int) -> Tiling:
    width = max(16, 1 << (int(channels) - 1).bit_length())
    return Tiling(elements=max(width, min(2048, 32 * width)), widest=width)


@triton.jit
def _away(
    VECTORS: tensor, SHIFT: tensor, STRIDE: tl.constexpr, row: tensor, edge: tensor, live: tensor, D: tl.constexpr,
    axis: tl.constexpr,
) -> tensor:  # fmt: skip
    """From a row's shifted place to the neighbour, along one axis."""
    return load_rows(VECTORS, edge, D, axis, live) - load_rows(SHIFT, row + 0 * edge, STRIDE, axis, live)


@triton.jit
def _squared(
    VECTORS: tensor, SHIFT: tensor, STRIDE: tl.constexpr, row: tensor, edge: tensor, live: tensor, D: tl.constexpr
) -> tensor:
    squared = tl.zeros(edge.shape, tl.float32)
    for axis in tl.static_range(D):
        away = _away(VECTORS, SHIFT, STRIDE, row, edge, live, D, axis)
        squared += away * away
    return squared


@triton.jit
def _own_weight(KEEPS: tensor, own: tensor, row: tensor, has_row: tensor) -> tuple[tensor, ...]:
    """The weight, and the norm that it is the sigmoid of."""
    norm = tl.sqrt(tl.sum(own * own, 1, keep_dims=True))
    return tl.where(tl.load(KEEPS + row, has_row, 0) != 0, sigmoid(norm), 0.0), norm


@triton.jit(do_not_specialize=["rows"])
def _forward(
    SOURCE: tensor, SHIFT: tensor, WIDTH: tensor, VECTORS: tensor, KEEPS: tensor, INDEX: tensor, Y: tensor,
    rows: tensor, C: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr, D: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    has_row, sharpness = row < rows, 1 / tl.load(WIDTH)
    nearest = tl.full((ROWS, 1), float("inf"), tl.float32)
    for j in tl.static_range(K):
        nearest = tl.minimum(nearest, _squared(VECTORS, SHIFT, STRIDE, row, row * K + j, has_row, D))
    total, y = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for j in tl.static_range(K):
        weight = tl.exp((nearest - _squared(VECTORS, SHIFT, STRIDE, row, row * K + j, has_row, D)) * sharpness)
        total += weight
        y += weight * load_rows(SOURCE, tl.load(INDEX + row * K + j, has_row, 0), C, channel, live)
    y *= 1 / total
    if KEEPS is not None:
        own = load_rows(SOURCE, row, C, channel, live)
        own_weight, _ = _own_weight(KEEPS, own, row, has_row)
        y += own_weight * own
    store_rows(Y, row, C, channel, y, live)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    SOURCE: tensor, SHIFT: tensor, WIDTH: tensor, VECTORS: tensor, KEEPS: tensor, INDEX: tensor, DY: tensor,
    WEIGHT: tensor, DOWN: tensor, DSHIFT: tensor, DWIDTH: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr, K: tl.constexpr, D: tl.constexpr, STRIDE: tl.constexpr, SLOTS: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes the weights, and to DOWN the gradient through a row's own features, which `collect` then adds to."""
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    has_row, sharpness, slot = row < rows, 1 / tl.load(WIDTH), tl.arange(0, SLOTS)[None, :]
    dy, dweight = load_rows(DY, row, C, channel, live), tl.zeros((ROWS, SLOTS), tl.float32)
    for j in tl.static_range(K):
        neighbour = load_rows(SOURCE, tl.load(INDEX + row * K + j, has_row, 0), C, channel, live)
        dweight = tl.where(slot == j, tl.sum(dy * neighbour, 1, keep_dims=True), dweight)

    edge, has_edge = row * K + slot, has_row & (slot < K)
    squared = _squared(VECTORS, SHIFT, STRIDE, row, edge, has_edge, D)
    ranked = tl.where(slot < K, squared, float("inf"))
    weight = tl.exp((tl.min(ranked, 1, keep_dims=True) - ranked) * sharpness)
    weight /= tl.sum(weight, 1, keep_dims=True)
    tl.store(WEIGHT + edge, weight, has_edge)
    dlogit = weight * (dweight - tl.sum(weight * dweight, 1, keep_dims=True))
    for axis in tl.static_range(D):
        pull = tl.sum(dlogit * _away(VECTORS, SHIFT, STRIDE, row, edge, has_edge, D, axis), 1, keep_dims=True)
        tl.store(DSHIFT + row * D + axis, 2 * sharpness * pull, has_row)
    tl.store(DWIDTH + tl.program_id(0), tl.sum(tl.sum(dlogit * squared, 1), 0) * sharpness * sharpness)

    if KEEPS is not None:
        own = load_rows(SOURCE, row, C, channel, live)
        own_weight, norm = _own_weight(KEEPS, own, row, has_row)
        dnorm = tl.sum(dy * own, 1, keep_dims=True) * own_weight * (1 - own_weight)
        store_rows(DOWN, row, C, channel, own_weight * dy + dnorm / tl.where(norm > 0, norm, 1.0) * own, live)


def _launch(
    kernel: Any, source: Tensor, shift: Tensor, width: Tensor, vectors: Tensor, keeps_own: Tensor | None,
    index: Tensor, *others: Tensor | None, **constants: int,
) -> None:  # fmt: skip
    shift, keeps = with_dense_rows(shift), keeps_own if keeps_own is None else keeps_own.contiguous().view(torch.int8)
    tensors = source.contiguous(), shift, width, vectors.contiguous(), keeps, index.contiguous(), *others
    constants |= {"K": index.shape[1], "D": shift.shape[1], "STRIDE": shift.stride(0)}
    whole_rows(source.shape[1]).launch(kernel, source.shape, *tensors, **constants)


@torch.library.custom_op("dm3d::gaussian_gather", mutates_args=())
def gaussian_gather(
    source: Tensor, shift: Tensor, width: Tensor, vectors: Tensor, keeps_own: Tensor | None, index: Tensor,
    edges: Tensor | None, bounds: Tensor | None,
) -> Tensor:  # fmt: skip
    y = source.new_empty(source.shape)
    _launch(_forward, source, shift, width, vectors, keeps_own, index, y)
    return y


@torch.library.custom_op("dm3d::gaussian_gather_backward", mutates_args=())
def gaussian_gather_backward(
    dy: Tensor, source: Tensor, shift: Tensor, width: Tensor, vectors: Tensor, keeps_own: Tensor | None,
    index: Tensor, edges: Tensor, bounds: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of the source and the shift, and each tile's part of that of the width."""
    dy, weight, (down, dshift, dwidth) = (
        dy.contiguous(),
        shift.new_empty(index.shape),
        _empty_gradients(dy, source, shift),
    )
    inputs, slots = (source, shift, width, vectors, keeps_own, index), triton.next_power_of_2(index.shape[1])
    _launch(_backward, *inputs, dy, weight, down, dshift, dwidth, SLOTS=slots)
    return collect(dy, weight, None if keeps_own is None else down, edges, bounds), dshift, dwidth


def _empty_gradients(dy: Tensor, source: Tensor, shift: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    tiles = whole_rows(source.shape[1]).grid(*source.shape)[0]
    return dy.new_empty(source.shape), shift.new_empty(shift.shape), shift.new_empty(tiles)


def _gradient(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dsource, dshift, dwidth = gaussian_gather_backward(dy, *ctx.saved_tensors)
    return dsource, dshift, dwidth.sum(), None, None, None, None, None


gaussian_gather.register_fake(lambda source, *_: source.new_empty(source.shape))
gaussian_gather_backward.register_fake(_empty_gradients)
gaussian_gather.register_autograd(_gradient, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
