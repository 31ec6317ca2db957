"""The scan on a CPU.

A task takes a block of channels through one sequence. The backward pass recomputes the states of a few steps at a time,
in the cache, from one state that was kept at their start.
"""

from itertools import accumulate, product
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray
from torch import Tensor

from ..packing import Packing
from .threads import run_tasks

BLOCK, STEPS = 128, 16  # channels of a task; steps between kept states

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_compiled: Any = numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


@numba.njit(cache=True, fastmath={"contract"})
def _exp(x: f32) -> f32:
    """For x <= 0, to 2e-7. Unlike the library's, it vectorises. It is 0 below e^-60, since denormals are slow."""
    # Adding 1.5 * 2^23 + 127 rounds the power of two, and leaves its exponent's bits at the low end.
    shifted = x * f32(1.4426950408889634) + f32(12583039)
    z = x - (shifted - f32(12583039)) * f32(0.6931471805599453)
    series = f32(1) + z * (
        f32(1) + z * (f32(0.49999142) + z * (f32(0.16666886) + z * (f32(0.041898618) + z * f32(0.0083338472))))
    )
    return f32(0) if x < f32(-60) else series * np.int32(f32(shifted).view(np.int32) << 23).view(f32)


@_compiled
def _softplus(x: f32) -> f32:
    e = _exp(-abs(x))
    s = e / (f32(2) + e)  # log(1 + e) = 2 atanh(s)
    z = s * s
    series = f32(2 / 7) + z * (f32(2 / 9) + z * (f32(2 / 11) + z * f32(2 / 13)))
    return max(x, f32(0)) + s * (f32(2) + z * (f32(2 / 3) + z * (f32(2 / 5) + z * series)))


@_compiled
def _forward(
    tasks: ndarray, u: ndarray, raw: ndarray, bc: ndarray, A: ndarray, skip: ndarray, bias: ndarray,
    y: ndarray, kept: ndarray,
) -> None:  # fmt: skip
    states = A.shape[1]
    for task in tasks:
        path, first, _, start, end, slot = task
        block = slice(first, min(first + BLOCK, A.shape[2]))
        rates, width = A[path, :, block].copy(), block.stop - first
        state, step, drive = np.zeros_like(rates), np.empty(width, f32), np.empty(width, f32)
        skips, biases = skip[path, block], bias[path, block]
        for t in range(start, end):
            if len(kept) and (t - start) % STEPS == 0:
                for n in range(states):
                    _copy(kept[slot + (t - start) // STEPS, path, n, block], state[n])
            u_t, raw_t, y_t = u[path, t, block], raw[path, t, block], y[path, t, block]
            for e in range(width):
                step[e] = _softplus(raw_t[e] + biases[e])
                drive[e], y_t[e] = step[e] * u_t[e], skips[e] * u_t[e]
            for n in range(states):
                b, c = bc[path, t, n], bc[path, t, states + n]
                for e in range(width):
                    state[n, e] = _exp(step[e] * rates[n, e]) * state[n, e] + drive[e] * b
                    y_t[e] += state[n, e] * c


@_compiled
def _copy(target: ndarray, source: ndarray) -> None:
    for e in range(len(target)):
        target[e] = source[e]


@_compiled
def _backward(
    tasks: ndarray, u: ndarray, raw: ndarray, bc: ndarray, A: ndarray, skip: ndarray, bias: ndarray, kept: ndarray,
    dy: ndarray, du: ndarray, draw: ndarray, dbc: ndarray, dweights: ndarray,
) -> None:  # fmt: skip
    states = A.shape[1]
    for task in tasks:
        path, first, sequence, start, end, slot = task
        block = slice(first, min(first + BLOCK, A.shape[2]))
        rates, width = A[path, :, block].copy(), block.stop - first
        state, decay = np.empty((STEPS + 1, states, width), f32), np.empty((STEPS, states, width), f32)
        step, drive = np.empty((STEPS, width), f32), np.empty((STEPS, width), f32)
        adjoint, sums = np.zeros_like(rates), np.zeros((states + 2, width), f32)
        dstep, ddrive, skips, biases = np.empty(width, f32), np.empty(width, f32), skip[path, block], bias[path, block]
        for origin in range(start + (end - start - 1) // STEPS * STEPS, start - 1, -STEPS):
            for n in range(states):
                _copy(state[0, n], kept[slot + (origin - start) // STEPS, path, n, block])
            for k in range(min(STEPS, end - origin)):
                u_t, raw_t = u[path, origin + k, block], raw[path, origin + k, block]
                for e in range(width):
                    step[k, e] = _softplus(raw_t[e] + biases[e])
                    drive[k, e] = step[k, e] * u_t[e]
                for n in range(states):
                    b = bc[path, origin + k, n]
                    for e in range(width):
                        decay[k, n, e] = _exp(step[k, e] * rates[n, e])
                    for e in range(width):
                        state[k + 1, n, e] = decay[k, n, e] * state[k, n, e] + drive[k, e] * b
            for k in range(min(STEPS, end - origin) - 1, -1, -1):
                t = origin + k
                dy_t, u_t, raw_t = dy[path, t, block], u[path, t, block], raw[path, t, block]
                dstep[:], ddrive[:] = 0, 0
                for n in range(states):
                    b, c, db, dc = bc[path, t, n], bc[path, t, states + n], f32(0), f32(0)
                    for e in range(width):
                        gradient = adjoint[n, e] + dy_t[e] * c
                        dc += dy_t[e] * state[k + 1, n, e]
                        db += gradient * drive[k, e]
                        ddrive[e] += gradient * b
                        adjoint[n, e] = gradient * decay[k, n, e]
                    for e in range(width):
                        dexponent = adjoint[n, e] * state[k, n, e]
                        dstep[e] += dexponent * rates[n, e]
                        sums[n, e] += dexponent * step[k, e]
                    dbc[first // BLOCK, path, t, n], dbc[first // BLOCK, path, t, states + n] = db, dc
                du_t, draw_t = du[path, t, block], draw[path, t, block]
                for e in range(width):
                    sigmoid = _exp(min(raw_t[e] + biases[e] - step[k, e], f32(0)))
                    draw_t[e] = (dstep[e] + ddrive[e] * u_t[e]) * sigmoid
                for e in range(width):
                    du_t[e] = ddrive[e] * step[k, e] + dy_t[e] * skips[e]
                    sums[states, e] += dy_t[e] * u_t[e]
                    sums[states + 1, e] += draw_t[e]
        for n in range(states + 2):
            _copy(dweights[sequence, path, n, block], sums[n])


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: tuple[int, ...], keeps_states: bool, *inputs: Tensor) -> Tensor:
        u, A = inputs[0], inputs[3]
        bounds, slots = [0, *accumulate(sizes)], [0, *accumulate(-(-size // STEPS) for size in sizes)]
        work = product(range(0, A.shape[2], BLOCK), range(len(sizes)), range(len(A)))
        ctx.tasks = np.array([(path, first, i, bounds[i], bounds[i + 1], slots[i]) for first, i, path in work])
        y, kept = u.new_empty(u.shape), A.new_empty(slots[-1] if keeps_states else 0, *A.shape)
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
        dweights = A.new_empty(ctx.sequences, paths, states + 2, channels)
        run_tasks(_backward, ctx.tasks, u.numel() * states, *saved, dy, du, draw, dbc, dweights)
        dweights = dweights.sum(0)
        return None, None, du, draw, dbc.sum(0), dweights[:, :-2], dweights[:, -2], dweights[:, -1]


def cpu_scan(inputs: list[Tensor], packing: Packing) -> Tensor:
    """`inputs` are those of `selective_scan`, in float32."""
    u, raw_step, bc, A, skip, step_bias = inputs
    return _Scan.apply(packing.sizes, torch.is_grad_enabled(), u, raw_step, bc.contiguous(), A.mT, skip, step_bias)
