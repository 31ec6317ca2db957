"""The scan in PyTorch, fast enough to train on a CPU.

It works on blocks of time steps that fit the cache. Only the recurrence itself loops over the steps, in place, and the
backward pass recomputes a block's states from the one state that was kept at its start.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .packing import Packing

STATES_A_BLOCK = {"cpu": 1 << 18, "cuda": 1 << 26}
FEWEST_STEPS, MOST_STEPS = 10, 256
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
    y = _Recurrence.apply(*sequences, A.mT.contiguous().repeat_interleave(lanes, 0))
    return torch.addcmul(y.view(paths, rows, channels), skip[:, None], u)


class _Blocks:
    """Cuts S lanes into groups of G and their time into blocks of K steps, and holds the buffers that all reuse."""

    def __init__(self, A: Tensor, length: int) -> None:
        lane_steps = STATES_A_BLOCK.get(A.device.type, 1 << 22) // A[0].numel()
        self.lanes = max(size for size in range(1, max(1, lane_steps // FEWEST_STEPS) + 1) if len(A) % size == 0)
        most_steps = min(max(lane_steps // self.lanes, FEWEST_STEPS), MOST_STEPS)
        self.length, self.count = length, -(-length // most_steps)
        self.steps = -(-length // self.count)
        self.decay, self.adjoint = A.new_empty(2, self.steps, self.lanes, *A.shape[1:])
        history = A.new_empty(self.steps + 1, self.lanes, *A.shape[1:])
        self.before, self.state = history[:-1], history[1:]  # [K, G, N, E] the states before and after each step
        self.decays, self.adjoints, self.states = self.decay.unbind(), self.adjoint.unbind(), history.unbind()

    def cut(self, x: Tensor) -> Tensor:
        """[blocks, K, G, 1, width] from a group's `x` [G, length, width]. Steps of zero pad the end."""
        padded = F.pad(x.transpose(0, 1), (0, 0, 0, 0, 0, self.count * self.steps - self.length))
        return padded.contiguous().view(self.count, self.steps, self.lanes, 1, -1)

    def join(self, x: Tensor) -> Tensor:
        return x.view(-1, self.lanes, x.shape[-1])[: self.length].transpose(0, 1)

    def advance(self, first: Tensor, A: Tensor, step: Tensor, drive: Tensor, b: Tensor) -> None:
        self.states[0].copy_(first)
        torch.mul(step, A, out=self.decay).exp_()
        torch.mul(drive, b.mT, out=self.state)
        for decay, before, state in zip(self.decays, self.states, self.states[1:], strict=False):
            state.addcmul_(decay, before)

    def retreat(self, later: Tensor, dy: Tensor, c: Tensor) -> None:
        """The gradients of the states of the last `advance`; `later` is what the next block sends back."""
        torch.mul(dy, c.mT, out=self.adjoint)
        self.adjoints[-1].add_(later)
        for t in range(self.steps - 1, 0, -1):
            self.adjoints[t - 1].addcmul_(self.decays[t], self.adjoints[t])


class _Recurrence(torch.autograd.Function):
    """y_t = c_t s_t, s_t = exp(step_t A) s_{t-1} + b_t drive_t. A is [S, N, E], and the others [S, length, width]."""

    @staticmethod
    def forward(ctx: Any, step: Tensor, drive: Tensor, b: Tensor, c: Tensor, A: Tensor) -> Tensor:
        blocks, y = _Blocks(A, step.shape[1]), torch.empty_like(drive)
        firsts = A.new_empty(blocks.count if any(ctx.needs_input_grad) else 1, *A.shape)
        for start in range(0, len(A), blocks.lanes):
            group = slice(start, start + blocks.lanes)
            inputs = [blocks.cut(each[group]) for each in (step, drive, b, c)]
            outputs, rates, state = torch.empty_like(inputs[0]), A[group], torch.zeros_like(A[group])
            for number, (step_k, drive_k, b_k, c_k, y_k) in enumerate(zip(*inputs, outputs, strict=True)):
                blocks.advance(firsts[number % len(firsts), group].copy_(state), rates, step_k, drive_k, b_k)
                torch.matmul(c_k, blocks.state, out=y_k)
                state = blocks.states[-1]
            y[group] = blocks.join(outputs)
        ctx.save_for_backward(step, drive, b, c, A, firsts)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        *sequences, A, firsts = ctx.saved_tensors
        blocks, gradients, dA = _Blocks(A, dy.shape[1]), [torch.empty_like(x) for x in sequences], torch.empty_like(A)
        for start in range(0, len(A), blocks.lanes):
            group = slice(start, start + blocks.lanes)
            inputs = [blocks.cut(each[group]) for each in (*sequences, dy)]
            outputs, rates = [torch.empty_like(each) for each in inputs[:4]], A[group]
            later, drates = torch.zeros_like(rates), torch.zeros_like(blocks.decay)
            for first, step, drive, b, c, dy_k, dstep, ddrive, db, dc in reversed(
                list(zip(firsts[:, group], *inputs, *outputs, strict=True))
            ):
                blocks.advance(first, rates, step, drive, b)
                torch.matmul(dy_k, blocks.state.mT, out=dc)
                blocks.retreat(later, dy_k, c)
                torch.matmul(drive, blocks.adjoint.mT, out=db)
                torch.matmul(b, blocks.adjoint, out=ddrive)
                later.copy_(blocks.adjoint.mul_(blocks.decay)[0])
                dexponent = blocks.adjoint.mul_(blocks.before)
                drates.addcmul_(dexponent, step)
                torch.sum(dexponent.mul_(rates), 2, keepdim=True, out=dstep)
            for gradient, output in zip(gradients, outputs, strict=True):
                gradient[group] = blocks.join(output)
            dA[group] = drates.sum(0)
        return *gradients, dA
