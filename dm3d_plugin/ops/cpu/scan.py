"""The scan on a CPU.

A task takes a block of channels through one sequence, a chunk of rows at a time. Within a chunk, one state of a vector
of channels stays in a register. The backward pass recomputes a chunk's states from those that were kept at its start.
"""

from functools import lru_cache
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..packing import Packing
from .checks import check_shapes
from .simd import LANES, LOG2E, add_to, compiled, exp2, full, inlined, load, scratch, sigmoid, softplus, store, total
from .threads import run_tasks

BLOCK, CHUNK = 256, 16  # channels of a task; rows between kept states
# What is held for each row of a chunk. The drive is delta * u.
RAW, DELTA, DRIVE, Y, DDELTA, DDRIVE, DECAY, KEPT = range(8)


@inlined
def _low_rank(bc: ndarray, gain: ndarray, path: int, origin: int, rows: int, low: ndarray) -> None:
    for k in range(rows):
        factor = gain[origin + k, 0] if len(gain) and path == len(bc) - 1 else np.float32(1)
        for r in range(len(low)):
            low[r, k] = bc[path, origin + k, r] * factor


@inlined
def _deltas(
    u: ndarray, bias: ndarray, raw: ndarray, proj: ndarray, low: ndarray, path: int, origin: int, rows: int, e: int,
    held: ndarray,
) -> None:  # fmt: skip
    """Fills in RAW, DELTA and DRIVE for the channels from `e` on."""
    b = load(bias, (path, e))
    for k in range(rows):
        store(held, (k, RAW), b + load(raw, (path, origin + k, e)) if len(raw) else b)
        store(held, (k, DRIVE), load(u, (path, origin + k, e)))
    for r in range(len(low)):
        w = load(proj, (path, r, e))
        for k in range(rows):
            add_to(held, (k, RAW), w * low[r, k])
    for k in range(rows):
        delta = softplus(load(held, (k, RAW)))
        store(held, (k, DELTA), delta)
        store(held, (k, DRIVE), delta * load(held, (k, DRIVE)))


@compiled
def _forward(
    tasks: ndarray, u: ndarray, bc: ndarray, A: ndarray, D: ndarray, bias: ndarray, raw: ndarray, proj: ndarray,
    gain: ndarray, kept: ndarray, y: ndarray,
) -> None:  # fmt: skip
    states, rank = A.shape[1], proj.shape[1]
    held, carried, low = scratch(CHUNK, 4), scratch(BLOCK // LANES, states), np.empty((rank, CHUNK), np.float32)
    for task in range(len(tasks)):
        path, first, _, start, end, slot = tasks[task]
        for origin in range(start, end, CHUNK):
            rows = min(CHUNK, end - origin)
            _low_rank(bc, gain, path, origin, rows, low)
            for v, e in enumerate(range(first, min(first + BLOCK, A.shape[2]), LANES)):
                _deltas(u, bias, raw, proj, low, path, origin, rows, e, held)
                for k in range(rows):
                    store(held, (k, Y), load(D, (path, e)) * load(u, (path, origin + k, e)))
                for n in range(states):
                    binary_a = load(A, (path, n, e)) * LOG2E
                    state = load(carried, (v, n)) if origin > start else full(0)
                    if len(kept):
                        store(kept, (path, slot, n, e), state)
                    for k in range(rows):
                        t = np.uintp(origin + k)
                        decay = exp2(load(held, (k, DELTA)) * binary_a)
                        state = decay * state + load(held, (k, DRIVE)) * bc[path, t, rank + n]
                        add_to(held, (k, Y), state * bc[path, t, rank + states + n])
                    store(carried, (v, n), state)
                for k in range(rows):
                    store(y, (path, origin + k, e), load(held, (k, Y)))
            slot += 1


@compiled
def _backward(
    tasks: ndarray, u: ndarray, bc: ndarray, A: ndarray, D: ndarray, bias: ndarray, raw: ndarray, proj: ndarray,
    gain: ndarray, kept: ndarray, dy: ndarray, du: ndarray, draw: ndarray, dbc: ndarray, dgain: ndarray,
    dweights: ndarray,
) -> None:  # fmt: skip
    states, rank = A.shape[1], proj.shape[1]
    held, carried, low = scratch(CHUNK, 8), scratch(BLOCK // LANES, states), np.empty((rank, CHUNK), np.float32)
    sums = scratch(bc.shape[2], CHUNK)  # the gradient of bc, before the sum over the lanes
    for task in range(len(tasks)):
        path, first, sequence, start, end, slot = tasks[task]
        for chunk in range((end - start - 1) // CHUNK, -1, -1):
            origin = start + chunk * CHUNK
            rows = min(CHUNK, end - origin)
            _low_rank(bc, gain, path, origin, rows, low)
            for v, e in enumerate(range(first, min(first + BLOCK, A.shape[2]), LANES)):
                _deltas(u, bias, raw, proj, low, path, origin, rows, e, held)
                for k in range(rows):
                    store(held, (k, Y), load(dy, (path, origin + k, e)))
                    store(held, (k, DDELTA), full(0))
                    store(held, (k, DDRIVE), full(0))
                for n in range(states):
                    a, state = load(A, (path, n, e)), load(kept, (path, slot + chunk, n, e))
                    binary_a = a * LOG2E
                    for k in range(rows):
                        decay = exp2(load(held, (k, DELTA)) * binary_a)
                        store(held, (k, DECAY), decay)
                        store(held, (k, KEPT), decay * state)
                        state = decay * state + load(held, (k, DRIVE)) * bc[path, np.uintp(origin + k), rank + n]
                        add_to(sums, (rank + states + n, k), state * load(held, (k, Y)))
                    adjoint, da = load(carried, (v, n)) if origin + rows < end else full(0), full(0)
                    for k in range(rows - 1, -1, -1):
                        t = np.uintp(origin + k)
                        adjoint += load(held, (k, Y)) * bc[path, t, rank + states + n]
                        add_to(sums, (rank + n, k), adjoint * load(held, (k, DRIVE)))
                        add_to(held, (k, DDRIVE), adjoint * bc[path, t, rank + n])
                        dexponent = adjoint * load(held, (k, KEPT))
                        add_to(held, (k, DDELTA), dexponent * a)
                        da += dexponent * load(held, (k, DELTA))
                        adjoint *= load(held, (k, DECAY))
                    store(carried, (v, n), adjoint)
                    add_to(dweights, (sequence, path, n, e), da)
                d, dd, dbias = load(D, (path, e)), full(0), full(0)
                for k in range(rows):
                    at, ddrive, dy_t = (path, origin + k, e), load(held, (k, DDRIVE)), load(held, (k, Y))
                    x = load(u, at)
                    draw_t = (load(held, (k, DDELTA)) + ddrive * x) * sigmoid(load(held, (k, RAW)))
                    store(held, (k, DDELTA), draw_t)
                    if len(draw):
                        store(draw, at, draw_t)
                    store(du, at, ddrive * load(held, (k, DELTA)) + dy_t * d)
                    dd, dbias = dd + dy_t * x, dbias + draw_t
                add_to(dweights, (sequence, path, states, e), dd)
                add_to(dweights, (sequence, path, states + 1, e), dbias)
                for r in range(rank):
                    w, dw = load(proj, (path, r, e)), full(0)
                    for k in range(rows):
                        add_to(sums, (r, k), load(held, (k, DDELTA)) * w)
                        dw += load(held, (k, DDELTA)) * low[r, k]
                    add_to(dweights, (sequence, path, states + 2 + r, e), dw)
            for k in range(rows):
                t = np.uintp(origin + k)
                for n in range(len(sums)):
                    dbc[first // BLOCK, path, t, n] = total(load(sums, (n, k)))
                    store(sums, (n, k), full(0))
                if len(gain) and path == len(bc) - 1:
                    for r in range(rank):
                        dgain[first // BLOCK, t, 0] += dbc[first // BLOCK, path, t, r] * bc[path, t, r]
                        dbc[first // BLOCK, path, t, r] *= gain[t, 0]


@lru_cache(maxsize=8)
def _plan(sizes: tuple[int, ...], paths: int, channels: int) -> tuple[ndarray, int]:
    """The tasks, and the number of chunks in a path."""
    bounds, slots = [0, *accumulate(sizes)], [0, *accumulate(-(-size // CHUNK) for size in sizes)]
    work = product(range(0, channels, BLOCK), range(paths), range(len(sizes)))
    return np.array([(path, first, i, bounds[i], bounds[i + 1], slots[i]) for first, path, i in work]), slots[-1]


class _Scan(torch.autograd.Function):
    """The inputs are those of the loops. An absent `raw`, `proj` or `gain` is empty."""

    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], keeps_states: bool, *inputs: Tensor) -> Tensor:
        u, (paths, states, channels) = inputs[0], inputs[2].shape
        ctx.tasks, chunks = _plan(sizes, paths, channels)
        y, kept = u.new_empty(u.shape), u.new_empty(paths * keeps_states, chunks, states, channels)
        run_tasks(_forward, ctx.tasks, u.numel() * states, *inputs, kept, y)
        ctx.sequences = len(sizes)
        ctx.save_for_backward(*inputs, kept)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        u, bc, A, _, _, raw, proj, gain, _ = saved = ctx.saved_tensors
        (paths, states, channels), rank = A.shape, proj.shape[1]
        du, draw, blocks = u.new_empty(u.shape), u.new_empty(raw.shape), -(-channels // BLOCK)
        dbc, dgain = u.new_empty(blocks, *bc.shape), u.new_zeros(blocks, *gain.shape)
        dweights = A.new_zeros(ctx.sequences, paths, states + 2 + rank, channels)
        run_tasks(_backward, ctx.tasks, u.numel() * states, *saved, dy, du, draw, dbc, dgain, dweights)
        da, dvectors, dproj = dweights.sum(0).split_with_sizes([states, 2, rank], 1)
        return None, None, du, dbc.sum(0), da, *dvectors.unbind(1), draw, dproj, dgain.sum(0)


def cpu_scan(
    u: Tensor, bc: Tensor, A: Tensor, D: Tensor, delta_bias: Tensor, packing: Packing, raw_delta: Tensor | None,
    delta_proj: Tensor | None = None, last_gain: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`selective_scan` in float32; or, with a `delta_proj` and its factor at the front of `bc`, `projected_scan`."""
    (paths, channels, states), rows = A.shape, packing.rows
    raw = u.new_empty(0, 0, 0) if raw_delta is None else raw_delta
    proj = u.new_empty(paths, 0, channels) if delta_proj is None else delta_proj.mT
    gain = u.new_empty(0, 1) if last_gain is None else last_gain
    check_shapes((u, (paths, rows, channels)), (bc, (paths, rows, proj.shape[1] + 2 * states)))
    check_shapes((proj, (paths, proj.shape[1], channels)), (D, (paths, channels)), (delta_bias, D.shape))
    check_shapes((gain, (gain.shape[0] and rows, 1)))
    inputs = [each.float().contiguous() for each in (u, bc, A.mT, D, delta_bias, raw, proj, gain)]
    return _Scan.apply(packing.sizes, torch.is_grad_enabled(), *inputs)
