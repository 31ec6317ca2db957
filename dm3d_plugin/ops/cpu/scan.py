"""The scan on a CPU.

A task takes a block of channels through one sequence, a chunk of rows at a time. Within a chunk, one state of a vector
of channels stays in a register. The backward pass recomputes a chunk's states from those that were kept at its start.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from ..packing import Packing
from .checks import check_shapes
from .compiling import compiled, inlined
from .simd import LANES, LOG2E, add_to, exp2, full, load, scratch, softplus, store, total
from .threads import add_up, run_tasks, thread_count

BLOCK, CHUNK = 256, 16  # channels of a task; rows between kept states
# What is held for each row of a chunk. The drive is delta * u.
RAW, DELTA, DRIVE, Y, DECAY, KEPT, DDELTA, DDRIVE = range(8)


@inlined
def _low_rank(bc: ndarray, gain: ndarray, path: int, origin: int, rows: int, low: ndarray) -> None:
    for k in range(rows):
        factor = gain[origin + k, 0] if len(gain) and path == len(bc) - 1 else np.float32(1)
        for r in range(len(low)):
            low[r, k] = bc[path, origin + k, r] * factor


@inlined
def _deltas(
    u: ndarray, bias: ndarray, raw: ndarray, proj: ndarray, low: ndarray, path: int, origin: int, rows: int, e: int,
    held: ndarray, with_slope: bool,
) -> None:  # fmt: skip
    """Fills in DELTA and DRIVE for the channels from `e` on; and, if asked, puts the slope of softplus in RAW."""
    b = load(bias, (path, e))
    for k in range(rows):
        store(held, (k, RAW), b + load(raw, (path, origin + k, e)) if len(raw) else b)
        store(held, (k, DRIVE), load(u, (path, origin + k, e)))
    for k in range(0, rows, 2):
        even, odd = load(held, (k, RAW)), load(held, (k + 1, RAW))
        for r in range(len(low)):
            w = load(proj, (path, r, e))
            even, odd = even + w * low[r, k], odd + w * low[r, k + 1]
        store(held, (k, RAW), even)
        store(held, (k + 1, RAW), odd)
    for k in range(rows):
        delta, slope = softplus(load(held, (k, RAW)))
        if with_slope:
            store(held, (k, RAW), slope)
        store(held, (k, DELTA), delta)
        store(held, (k, DRIVE), delta * load(held, (k, DRIVE)))


@compiled
def _forward(
    tasks: ndarray, u: ndarray, bc: ndarray, A: ndarray, D: ndarray, bias: ndarray, raw: ndarray, proj: ndarray,
    gain: ndarray, kept: ndarray, y: ndarray,
) -> None:  # fmt: skip
    states, rank = A.shape[1], proj.shape[1]
    held, carried, low = scratch(CHUNK, 5), scratch(BLOCK // LANES, states), np.zeros((rank, CHUNK), np.float32)
    for task in range(len(tasks)):
        _, path, first, start, end, slot = tasks[task]
        for origin in range(start, end, CHUNK):
            rows = min(CHUNK, end - origin)
            _low_rank(bc, gain, path, origin, rows, low)
            for v, e in enumerate(range(first, min(first + BLOCK, A.shape[2]), LANES)):
                _deltas(u, bias, raw, proj, low, path, origin, rows, e, held, False)
                for k in range(rows):
                    store(held, (k, Y), load(D, (path, e)) * load(u, (path, origin + k, e)))
                for n in range(states):
                    binary_a = load(A, (path, n, e)) * LOG2E
                    state = load(carried, (v, n)) if origin > start else full(0)
                    if len(kept) and origin > start:
                        store(kept, (path, slot + (origin - start) // CHUNK - 1, n, e), state)
                    for k in range(rows):
                        store(held, (k, DECAY), exp2(load(held, (k, DELTA)) * binary_a))
                    for k in range(rows):
                        t = np.uintp(origin + k)
                        state = load(held, (k, DECAY)) * state + load(held, (k, DRIVE)) * bc[path, t, rank + n]
                        add_to(held, (k, Y), state * bc[path, t, rank + states + n])
                    store(carried, (v, n), state)
                for k in range(rows):
                    store(y, (path, origin + k, e), load(held, (k, Y)))


@compiled
def _backward(
    tasks: ndarray, u: ndarray, bc: ndarray, A: ndarray, D: ndarray, bias: ndarray, raw: ndarray, proj: ndarray,
    gain: ndarray, kept: ndarray, dy: ndarray, du: ndarray, draw: ndarray, dbc: ndarray, dgain: ndarray,
    dweights: ndarray,
) -> None:  # fmt: skip
    states, rank = A.shape[1], proj.shape[1]
    held, carried, low = scratch(CHUNK, 8), scratch(BLOCK // LANES, states), np.zeros((rank, CHUNK), np.float32)
    sums = scratch(bc.shape[2], CHUNK)  # the gradient of bc, before the sum over the lanes
    thread = tasks[0, 0]
    for task in range(len(tasks)):
        _, path, first, start, end, slot = tasks[task]
        for chunk in range((end - start - 1) // CHUNK, -1, -1):
            origin = start + chunk * CHUNK
            rows = min(CHUNK, end - origin)
            _low_rank(bc, gain, path, origin, rows, low)
            for v, e in enumerate(range(first, min(first + BLOCK, A.shape[2]), LANES)):
                _deltas(u, bias, raw, proj, low, path, origin, rows, e, held, True)
                for k in range(rows):
                    store(held, (k, Y), load(dy, (path, origin + k, e)))
                    store(held, (k, DDELTA), full(0))
                    store(held, (k, DDRIVE), full(0))
                for n in range(states):
                    a, state = load(A, (path, n, e)), load(kept, (path, slot + chunk - 1, n, e)) if chunk else full(0)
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
                    add_to(dweights, (thread, path, n, e), da)
                d, dd, dbias = load(D, (path, e)), full(0), full(0)
                for k in range(rows):
                    at, ddrive, dy_t = (path, origin + k, e), load(held, (k, DDRIVE)), load(held, (k, Y))
                    x = load(u, at)
                    draw_t = (load(held, (k, DDELTA)) + ddrive * x) * load(held, (k, RAW))
                    store(held, (k, DDELTA), draw_t)
                    if len(draw):
                        store(draw, at, draw_t)
                    store(du, at, ddrive * load(held, (k, DELTA)) + dy_t * d)
                    dd, dbias = dd + dy_t * x, dbias + draw_t
                add_to(dweights, (thread, path, states, e), dd)
                add_to(dweights, (thread, path, states + 1, e), dbias)
                for r in range(rank):
                    w, dw = load(proj, (path, r, e)), full(0)
                    for k in range(rows):
                        add_to(sums, (r, k), load(held, (k, DDELTA)) * w)
                        dw += load(held, (k, DDELTA)) * low[r, k]
                    add_to(dweights, (thread, path, states + 2 + r, e), dw)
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
    """The tasks, and the number of states that a path keeps: one for each chunk but the first of a sequence."""
    bounds, slots = [0, *accumulate(sizes)], [0, *accumulate((size - 1) // CHUNK for size in sizes)]
    work = enumerate(product(range(0, channels, BLOCK), range(paths), range(len(sizes))))
    return np.array([(n, path, first, *bounds[i : i + 2], slots[i]) for n, (first, path, i) in work]), slots[-1]


def _run_forward(ctx: Any, sizes: tuple[int, ...], keeps_states: bool, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """y and the kept states. `inputs` are the loops' from `u` to `gain`. An absent `raw`, `proj` or `gain` is empty."""
    u, (paths, states, channels) = inputs[0], inputs[2].shape
    ctx.tasks, chunks = _plan(sizes, paths, channels)
    y, kept = u.new_empty(u.shape), u.new_empty(paths * keeps_states, chunks, states, channels)
    run_tasks(_forward, ctx.tasks, u.numel() * states, *inputs, kept, y)
    return y, kept


def _run_backward(ctx: Any, saved: Sequence[Tensor], dy: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `u` to `gain`, which `saved` holds, with the kept states."""
    u, bc, A, _, _, raw, proj, gain, _ = saved
    (paths, states, channels), blocks = A.shape, -(-A.shape[2] // BLOCK)
    du, draw = u.new_empty(u.shape), u.new_empty(raw.shape)
    dbc, dgain = u.new_empty(blocks, *bc.shape), u.new_zeros(blocks, *gain.shape)
    work = u.numel() * states
    parts = u.new_zeros(thread_count(len(ctx.tasks), work), paths, states + 2 + proj.shape[1], channels)
    run_tasks(_backward, ctx.tasks, work, *saved, dy, du, draw, dbc, dgain, parts)
    da, dvectors, dproj = add_up(parts).split_with_sizes([states, 2, proj.shape[1]], 1)
    return du, add_up(dbc), da, *dvectors.unbind(1), draw, dproj, add_up(dgain)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], keeps_states: bool, *inputs: Tensor) -> Tensor:
        y, kept = _run_forward(ctx, sizes, keeps_states, *inputs)
        ctx.save_for_backward(*inputs, kept)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_run_backward(ctx, ctx.saved_tensors, dy)


class _ProjectedScan(torch.autograd.Function):
    """`weights` are all paths' `x_proj`, then all their `delta_proj`, and so on."""

    @staticmethod
    def forward(
        ctx: Any, sizes: tuple[int, ...], keeps_states: bool, u: Tensor, gain: Tensor, *weights: Tensor
    ) -> Tensor:
        paths, rows, channels = u.shape
        x_proj, proj, A, D, bias = (torch.stack(weights[i : i + paths]).float() for i in range(0, 5 * paths, paths))
        states, rank = A.shape[1], proj.shape[2]
        check_shapes((x_proj, (paths, rank + 2 * states, channels)), (proj, (paths, channels, rank)))
        check_shapes((A, (paths, states, channels)), (D, (paths, channels)), (bias, D.shape))
        check_shapes((gain, (gain.shape[0] and rows, 1)))
        # A product with `out` stays in float32 under autocast.
        bc = torch.bmm(u, x_proj.mT, out=u.new_empty(paths, rows, rank + 2 * states))
        inputs = u, bc, A.exp_().neg_(), D, bias, u.new_empty(0, 0, 0), proj.mT.contiguous(), gain
        y, kept = _run_forward(ctx, sizes, keeps_states, *inputs)
        ctx.save_for_backward(x_proj, *inputs, kept)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x_proj, *saved = ctx.saved_tensors
        du, dbc, da, dd, dbias, _, dproj, dgain = _run_backward(ctx, saved, dy)
        stacks = (
            torch.bmm(dbc.mT, saved[0], out=torch.empty_like(x_proj)),
            dproj.mT.contiguous(),
            da * saved[2],
            dd,
            dbias,
        )
        return None, None, du.baddbmm_(dbc, x_proj), dgain, *(each for stack in stacks for each in stack.unbind())


def cpu_scan(inputs: list[Tensor], packing: Packing) -> Tensor:
    """`inputs` are those of `selective_scan`, in float32."""
    u, raw_delta, bc, A, D, delta_bias = inputs
    absent = u.new_empty(len(u), 0, u.shape[2]), u.new_empty(0, 1)
    return _Scan.apply(packing.sizes, torch.is_grad_enabled(), u, bc, A.mT, D, delta_bias, raw_delta, *absent)


def cpu_projected_scan(
    u: Tensor, last_gain: Tensor | None, weights: Sequence[Sequence[Tensor]], packing: Packing
) -> Tensor:
    check_shapes((u, (len(weights), packing.rows, u.shape[2])))
    gain = u.new_empty(0, 1) if last_gain is None else last_gain.float()
    flat = (each for kind in zip(*weights, strict=True) for each in kind)
    return _ProjectedScan.apply(packing.sizes, torch.is_grad_enabled(), u, gain, *flat)
