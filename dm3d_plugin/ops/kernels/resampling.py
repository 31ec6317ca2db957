"""Weighted sums of neighbours' rows, and their transpose, which gathers along the reversed edges."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from .launch import Tiling, launch, load_rows, store_rows, this_tile

TILE, PRODUCTS_TILE = Tiling(elements=1024), Tiling(elements=1024, widest=64)


@triton.jit(do_not_specialize=["rows"])
def _weighted_gather(
    SOURCE: tensor, WEIGHT: tensor, INDEX: tensor, Y: tensor, rows: tensor, C: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    y = tl.zeros((ROWS, CHANNELS), tl.float32)
    for j in tl.static_range(K):
        index, weight = tl.load(INDEX + row * K + j, row < rows, 0), tl.load(WEIGHT + row * K + j, row < rows, 0.0)
        y += weight * load_rows(SOURCE, index, C, channel, live)
    store_rows(Y, row, C, channel, y, live)


@triton.jit(do_not_specialize=["rows"])
def _collect(
    X: tensor, WEIGHT: tensor, BASE: tensor, EDGES: tensor, BOUNDS: tensor, Y: tensor, rows: tensor, C: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live = this_tile(rows, C, ROWS, CHANNELS)
    first, end = (
        tl.load(BOUNDS + row, row < rows, 0).to(tl.int32),
        tl.load(BOUNDS + row + 1, row < rows, 0).to(tl.int32),
    )
    y = tl.zeros((ROWS, CHANNELS), tl.float32)
    if BASE is not None:
        y = load_rows(BASE, row, C, channel, live)
    done, most = 0, tl.max(end - first)
    while done < most:
        for _ in tl.static_range(4):
            has_edge = first + done < end
            edge = tl.load(EDGES + first + done, has_edge, 0).to(tl.int32)
            x = load_rows(X, edge // K, C, channel, live & has_edge)
            if WEIGHT is not None:
                x *= tl.load(WEIGHT + edge, has_edge, 0.0)
            y += x
            done += 1
    store_rows(Y, row, C, channel, y, live)


@triton.jit(do_not_specialize=["edges"])
def _edge_products(
    SOURCE: tensor, DY: tensor, INDEX: tensor, PRODUCTS: tensor, edges: tensor, C: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    edge = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    index, products = tl.load(INDEX + edge, edge < edges, 0), tl.zeros((ROWS, CHANNELS), tl.float32)
    for first in tl.static_range(0, C, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        live = (edge < edges) & (channel < C)
        products += load_rows(SOURCE, index, C, channel, live) * load_rows(DY, edge // K, C, channel, live)
    tl.store(PRODUCTS + edge, tl.sum(products, 1, keep_dims=True), edge < edges)


@torch.library.custom_op("dm3d::collect", mutates_args=())
def collect(x: Tensor, weight: Tensor | None, base: Tensor | None, edges: Tensor, bounds: Tensor) -> Tensor:
    """[S, C] `base` plus what each source row's edges carry: rows of x [T * k, C], or of x [T, C] under `weight`."""
    y = x.new_empty(len(bounds) - 1, x.shape[1])
    weight, base = (each if each is None else each.contiguous() for each in (weight, base))
    TILE.launch(_collect, y.shape, x.contiguous(), weight, base, edges, bounds, y, K=len(edges) // len(x))
    return y


collect.register_fake(lambda x, weight, base, edges, bounds: x.new_empty(bounds.shape[0] - 1, x.shape[1]))


@torch.library.custom_op("dm3d::weighted_gather", mutates_args=())
def weighted_gather(
    source: Tensor, weight: Tensor, index: Tensor, edges: Tensor | None, bounds: Tensor | None
) -> Tensor:
    y = source.new_empty(len(index), source.shape[1])
    TILE.launch(
        _weighted_gather, y.shape, source.contiguous(), weight.contiguous(), index.contiguous(), y, K=index.shape[1]
    )
    return y


weighted_gather.register_fake(lambda source, weight, *_: source.new_empty(weight.shape[0], source.shape[1]))


@torch.library.custom_op("dm3d::edge_products", mutates_args=())
def edge_products(source: Tensor, dy: Tensor, index: Tensor) -> Tensor:
    """[T, k] the dot product of each row of dy with each source row that it reads."""
    products = index.new_empty(index.shape, dtype=torch.float32)
    shape = index.numel(), dy.shape[1]
    tensors = source.contiguous(), dy.contiguous(), index.contiguous(), products
    launch(
        _edge_products, PRODUCTS_TILE.grid(*shape)[:1], *tensors, *shape, *PRODUCTS_TILE.shape(shape[1]), index.shape[1]
    )
    return products


edge_products.register_fake(lambda source, dy, index: index.new_empty(index.shape, dtype=torch.float32))


def _gradient(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    source, weight, index, edges, bounds = ctx.saved_tensors
    dweight = edge_products(source, dy, index) if ctx.needs_input_grad[1] else None
    return collect(dy, weight, None, edges, bounds), dweight, None, None, None


weighted_gather.register_autograd(_gradient, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
