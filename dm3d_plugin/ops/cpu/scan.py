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
from .simd import LANES, add_to, compiled, exp, full, load, scratch, sigmoid, softplus, store, total
from .threads import run_tasks

BLOCK, CHUNK = 256, 16  # channels of a task; rows between kept states
DELTA, DRIVE, Y, DDELTA, DDRIVE, DECAY, KEPT = range(7)  # what is held for each row of a chunk. The drive is delta * u


@compiled
def _forward(
    tasks: ndarray, u: ndarray, raw: ndarray, bc: ndarray, A: ndarray, D: ndarray, bias: ndarray,
    y: ndarray, kept: ndarray,
) -> None:  # fmt: skip
    states = A.shape[1]
    held, carried = scratch(CHUNK, 3), scratch(BLOCK // LANES, states)
    for task in range(len(tasks)):
        path, first, _, start, end, slot = tasks[task]
        for origin in range(start, end, CHUNK):
            rows = min(CHUNK, end - origin)
            for v, e in enumerate(range(first, min(first + BLOCK, A.shape[2]), LANES)):
                d, b = load(D, (path, e)), load(bias, (path, e))
                for k in range(rows):
                    x, delta = load(u, (path, origin + k, e)), softplus(load(raw, (path, origin + k, e)) + b)
                    store(held, (k, DELTA), delta)
                    store(held, (k, DRIVE), delta * x)
                    store(held, (k, Y), d * x)
                for n in range(states):
                    a, state = load(A, (path, n, e)), load(carried, (v, n)) if origin > start else full(0)
                    if len(kept):
                        store(kept, (path, slot, n, e), state)
                    for k in range(rows):
                        t = np.uintp(origin + k)
                        state = load(held, (k, DRIVE)) * bc[path, t, n] + exp(load(held, (k, DELTA)) * a) * state
                        add_to(held, (k, Y), state * bc[path, t, states + n])
                    store(carried, (v, n), state)
                for k in range(rows):
                    store(y, (path, origin + k, e), load(held, (k, Y)))
            slot += 1


@compiled
def _backward(
    tasks: ndarray, u: ndarray, raw: ndarray, bc: ndarray, A: ndarray, D: ndarray, bias: ndarray, kept: ndarray,
    dy: ndarray, du: ndarray, draw: ndarray, dbc: ndarray, dweights: ndarray,
) -> None:  # fmt: skip
    states = A.shape[1]
    held, carried, sums = scratch(CHUNK, 7), scratch(BLOCK // LANES, states), scratch(2 * states, CHUNK)
    for task in range(len(tasks)):
        path, first, sequence, start, end, slot = tasks[task]
        for chunk in range((end - start - 1) // CHUNK, -1, -1):
            origin = start + chunk * CHUNK
            rows = min(CHUNK, end - origin)
            for v, e in enumerate(range(first, min(first + BLOCK, A.shape[2]), LANES)):
                d, b = load(D, (path, e)), load(bias, (path, e))
                for k in range(rows):
                    delta = softplus(load(raw, (path, origin + k, e)) + b)
                    store(held, (k, DELTA), delta)
                    store(held, (k, DRIVE), delta * load(u, (path, origin + k, e)))
                    store(held, (k, Y), load(dy, (path, origin + k, e)))
                    store(held, (k, DDELTA), full(0))
                    store(held, (k, DDRIVE), full(0))
                for n in range(states):
                    a, state = load(A, (path, n, e)), load(kept, (path, slot + chunk, n, e))
                    for k in range(rows):
                        decay = exp(load(held, (k, DELTA)) * a)
                        store(held, (k, DECAY), decay)
                        store(held, (k, KEPT), decay * state)
                        state = decay * state + load(held, (k, DRIVE)) * bc[path, np.uintp(origin + k), n]
                        add_to(sums, (states + n, k), state * load(held, (k, Y)))
                    adjoint, da = load(carried, (v, n)) if origin + rows < end else full(0), full(0)
                    for k in range(rows - 1, -1, -1):
                        t = np.uintp(origin + k)
                        adjoint += load(held, (k, Y)) * bc[path, t, states + n]
                        add_to(sums, (n, k), adjoint * load(held, (k, DRIVE)))
                        add_to(held, (k, DDRIVE), adjoint * bc[path, t, n])
                        dexponent = adjoint * load(held, (k, KEPT))
                        add_to(held, (k, DDELTA), dexponent * a)
                        da += dexponent * load(held, (k, DELTA))
                        adjoint *= load(held, (k, DECAY))
                    store(carried, (v, n), adjoint)
                    add_to(dweights, (sequence, path, n, e), da)
                dd, dbias = full(0), full(0)
                for k in range(rows):
                    at, ddrive, dy_t = (path, origin + k, e), load(held, (k, DDRIVE)), load(held, (k, Y))
                    x = load(u, at)
                    draw_t = (load(held, (k, DDELTA)) + ddrive * x) * sigmoid(load(raw, at) + b)
                    store(draw, at, draw_t)
                    store(du, at, ddrive * load(held, (k, DELTA)) + dy_t * d)
                    dd, dbias = dd + dy_t * x, dbias + draw_t
                add_to(dweights, (sequence, path, states, e), dd)
                add_to(dweights, (sequence, path, states + 1, e), dbias)
            for n in range(2 * states):
                for k in range(rows):
                    dbc[first // BLOCK, path, origin + k, n] = total(load(sums, (n, k)))
                    store(sums, (n, k), full(0))


@lru_cache(maxsize=8)
def _plan(sizes: tuple[int, ...], paths: int, channels: int) -> tuple[ndarray, int]:
    """The tasks, and the number of chunks in a path."""
    bounds, slots = [0, *accumulate(sizes)], [0, *accumulate(-(-size // CHUNK) for size in sizes)]
    work = product(range(0, channels, BLOCK), range(paths), range(len(sizes)))
    return np.array([(path, first, i, bounds[i], bounds[i + 1], slots[i]) for first, path, i in work]), slots[-1]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], keeps_states: bool, *inputs: Tensor) -> Tensor:
        u, A = inputs[0], inputs[3]
        ctx.tasks, chunks = _plan(sizes, len(A), A.shape[2])
        y, kept = u.new_empty(u.shape), A.new_empty(len(A) * keeps_states, chunks, *A.shape[1:])
        run_tasks(_forward, ctx.tasks, u.numel() * A.shape[1], *inputs, y, kept)
        ctx.sequences = len(sizes)
        ctx.save_for_backward(*inputs, kept)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        u, _, bc, A, *_ = saved = ctx.saved_tensors
        paths, states, channels = A.shape
        du, draw, dbc = u.new_empty(u.shape), u.new_empty(u.shape), bc.new_empty(-(-channels // BLOCK), *bc.shape)
        dweights = A.new_zeros(ctx.sequences, paths, states + 2, channels)
        run_tasks(_backward, ctx.tasks, u.numel() * states, *saved, dy, du, draw, dbc, dweights)
        dweights = dweights.sum(0)
        return None, None, du, draw, dbc.sum(0), dweights[:, :-2], dweights[:, -2], dweights[:, -1]


def cpu_scan(inputs: list[Tensor], packing: Packing) -> Tensor:
    """`inputs` are those of `selective_scan`, in float32."""
    u, raw_delta, bc, A, D, delta_bias = inputs
    return _Scan.apply(packing.sizes, torch.is_grad_enabled(), u, raw_delta, bc.contiguous(), A.mT, D, delta_bias)
