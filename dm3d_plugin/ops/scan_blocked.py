"""The scan in PyTorch, fast enough to train on a CPU.

It works on blocks of time steps that fit the cache. Only the recurrence itself loops over the steps, in place, and the
backward pass recomputes a block's states from the one state that was kept at its start.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .packing import Packing

STATES_A_BLOCK = {"cpu": 1 << 19, "cuda": 1 << 26}
FEWEST_STEPS, MOST_STEPS = 16, 256
FORGET = 1e30  # a step so long that nothing of the state is left


def blocked_scan(
    u: Tensor, raw_step: Tensor, bc: Tensor, A: Tensor, skip: Tensor, step_bias: Tensor, packing: Packing
) -> Tensor:
    """As `selective_scan`, with all inputs of one type."""
    step = F.softplus(raw_step + step_bias[:, None])
    drive = step * u
    # Sequences of equal length are lanes of their own; others share one lane, and forget at each start.
    lanes = packing.count if packing.common_size else 1
    if not packing.common_size:
        step = step.index_fill(1, packing.starts, FORGET)
    paths, rows, channels = u.shape
    sequences = [each.reshape(paths * lanes, rows // lanes, -1) for each in (step, drive, *bc.chunk(2, 2))]
    y = _Recurrence.apply(*sequences, A.mT.repeat_interleave(lanes, 0))
    return torch.addcmul(y.view(paths, rows, channels), skip[:, None], u)


class _Workspace:
    """The buffers that all blocks of a group of lanes reuse, with time first."""

    def __init__(self, A: Tensor, steps: int) -> None:
        self.A = A  # [S, N, E]
        self.decay, self.adjoint = A.new_empty(2, steps, *A.shape)
        self.state = A.new_empty(steps + 1, *A.shape)
        self.decays, self.adjoints, self.states = self.decay.unbind(), self.adjoint.unbind(), self.state.unbind()

    def advance(self, first: Tensor, step: Tensor, drive: Tensor, b: Tensor) -> Tensor:
        """[K, S, N, E] the states after each of K steps from the state `first`."""
        steps = len(step)
        self.states[0].copy_(first)
        torch.mul(step[:, :, None], self.A, out=self.decay[:steps]).exp_()
        state = torch.mul(drive[:, :, None], b[..., None], out=self.state[1 : steps + 1])
        for t in range(steps):
            self.states[t + 1].addcmul_(self.decays[t], self.states[t])
        return state

    def retreat(self, later: Tensor, dy: Tensor, c: Tensor) -> Tensor:
        """[K, S, N, E] the gradients of the states of the last `advance`; `later` is what the next block sends."""
        steps = len(dy)
        adjoint = torch.mul(dy[:, :, None], c[..., None], out=self.adjoint[:steps])
        self.adjoints[steps - 1].add_(later)
        for t in range(steps - 1, 0, -1):
            self.adjoints[t - 1].addcmul_(self.decays[t], self.adjoints[t])
        return adjoint


def _plan(A: Tensor, length: int) -> tuple[list[slice], list[slice], int]:
    """Groups of lanes, blocks of time, and the steps in a block."""
    lane_steps = STATES_A_BLOCK.get(A.device.type, 1 << 22) // A[0].numel()
    groups = -(-len(A) // max(1, lane_steps // FEWEST_STEPS))
    lanes = -(-len(A) // groups)
    steps = min(max(lane_steps // lanes, FEWEST_STEPS), MOST_STEPS)
    steps = -(-length // max(1, length // steps))
    return (
        [slice(first, first + lanes) for first in range(0, len(A), lanes)],
        [slice(first, first + steps) for first in range(0, length, steps)],
        steps,
    )


def _time_first(tensors: tuple[Tensor, ...], lanes: slice, block: slice) -> list[Tensor]:
    return [each[lanes, block].transpose(0, 1).contiguous() for each in tensors]


def _over_states(weights: Tensor, states: Tensor) -> Tensor:
    """[S, K, E] from `weights` [K, S, N] and `states` [K, S, N, E]."""
    return (weights[:, :, None] @ states)[:, :, 0].transpose(0, 1)


def _over_channels(weights: Tensor, states: Tensor) -> Tensor:
    """[S, K, N] from `weights` [K, S, E] and `states` [K, S, N, E]."""
    return (weights[:, :, None] @ states.mT)[:, :, 0].transpose(0, 1)


class _Recurrence(torch.autograd.Function):
    """y_t = c_t s_t, s_t = exp(step_t A) s_{t-1} + b_t drive_t. A is [S, N, E], and the others [S, length, width]."""

    @staticmethod
    def forward(ctx: Any, step: Tensor, drive: Tensor, b: Tensor, c: Tensor, A: Tensor) -> Tensor:
        groups, blocks, steps = _plan(A, step.shape[1])
        y = torch.empty_like(drive)
        firsts = A.new_empty(len(blocks) if any(ctx.needs_input_grad) else 0, *A.shape)
        for lanes in groups:
            work, first = _Workspace(A[lanes], steps), torch.zeros_like(A[lanes])
            for number, block in enumerate(blocks):
                if len(firsts):
                    firsts[number, lanes] = first
                step_k, drive_k, b_k, c_k = _time_first((step, drive, b, c), lanes, block)
                states = work.advance(first, step_k, drive_k, b_k)
                y[lanes, block], first = _over_states(c_k, states), states[-1]
        ctx.save_for_backward(step, drive, b, c, A, firsts)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        step, drive, b, c, A, firsts = ctx.saved_tensors
        groups, blocks, steps = _plan(A, step.shape[1])
        dstep, ddrive, db, dc = (torch.empty_like(each) for each in (step, drive, b, c))
        dA = torch.zeros_like(A)
        for lanes in groups:
            work, later = _Workspace(A[lanes], steps), torch.zeros_like(A[lanes])
            for number, block in reversed(list(enumerate(blocks))):
                step_k, drive_k, b_k, c_k, dy_k = _time_first((step, drive, b, c, dy), lanes, block)
                dc[lanes, block] = _over_channels(dy_k, work.advance(firsts[number, lanes], step_k, drive_k, b_k))
                adjoint = work.retreat(later, dy_k, c_k)
                db[lanes, block], ddrive[lanes, block] = _over_channels(drive_k, adjoint), _over_states(b_k, adjoint)
                adjoint.mul_(work.decay[: len(adjoint)])
                later.copy_(adjoint[0])
                dexponent = adjoint.mul_(work.state[: len(adjoint)])
                scratch = work.decay[: len(adjoint)]
                dA[lanes] += torch.mul(dexponent, step_k[:, :, None], out=scratch).sum(0)
                dstep[lanes, block] = dexponent.mul_(work.A).sum(2).transpose(0, 1)
        return dstep, ddrive, db, dc, dA
