"""The selective scan of Mamba, for several paths at once over packed sequences."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .backend import at_least_float32, use_cpu_loops, use_kernels
from .contract import MOST_PATHS, scan_dtype
from .packing import Packing
from .substitution import substitutable


class ScanWeights(NamedTuple):
    x_proj: Tensor  # [R + 2N, E] to the raw delta's low-rank factor, then B and C
    delta_proj: Tensor  # [E, R]
    A_log: Tensor  # [N, E] log(-A)
    D: Tensor  # [E]
    delta_bias: Tensor  # [E]


@substitutable
def selective_scan(
    u: Tensor,  # [P, T, E] P paths, T rows, E channels
    raw_delta: Tensor,  # [P, T, E]
    bc: Tensor,  # [P, T, 2N] B, then C
    A: Tensor,  # [P, E, N], negative
    D: Tensor,  # [P, E]
    delta_bias: Tensor,  # [P, E]
    packing: Packing,
) -> Tensor:
    """[P, T, E] y_t = s_t C_t + D * u_t, where s_t = exp(delta_t A) * s_{t-1} + delta_t u_t B_t.

    delta = softplus(raw_delta + delta_bias), and the float32 state starts from zero in each sequence. The result has
    the type of `u`, except that float16, whose range it can exceed, gives float32.
    """
    paths, channels, states = A.shape
    expected = {
        "u": (u, (paths, packing.rows, channels)),
        "raw_delta": (raw_delta, (paths, packing.rows, channels)),
        "bc": (bc, (paths, packing.rows, 2 * states)),
        "D": (D, (paths, channels)),
        "delta_bias": (delta_bias, (paths, channels)),
    }
    for name, (tensor, shape) in expected.items():
        if tensor.shape != shape:
            raise ValueError(f"{name} is {tuple(tensor.shape)}, but A and the packing call for {shape}")
    if use_kernels(u):
        weights = A.float().mT.contiguous(), D.float(), delta_bias.float()
        return torch.ops.dm3d.selective_scan(
            u, raw_delta, bc.float().contiguous(), *weights, packing.position_ids, packing.common_size
        )[0]
    inputs = [at_least_float32(each) for each in (u, raw_delta, bc, A, D, delta_bias)]
    if all(map(use_cpu_loops, inputs)):
        from .cpu.scan import cpu_scan

        y = cpu_scan(inputs, packing)
    else:  # recomputed in the backward pass, so that a network never holds every step's state for all its layers
        y = checkpoint(selective_scan_reference, *inputs, packing, use_reentrant=False)
    return y.to(scan_dtype(u))


def projected_scan(
    u: Tensor,  # [P, T, E]
    last_gain: Tensor | None,  # [T, 1] on the last path's raw delta
    weights: Sequence[ScanWeights],  # of each path
    packing: Packing,
) -> Tensor:
    """`selective_scan`, with delta, B and C projected from `u`. The loop on a CPU never writes the raw delta."""
    if not use_kernels(u) and use_cpu_loops(wide := at_least_float32(u)):
        from .cpu.scan import cpu_projected_scan

        return cpu_projected_scan(wide, last_gain, weights, packing).to(scan_dtype(u))
    x_proj, delta_proj, A, D, delta_bias = _stack_weights(weights, u)
    low_rank, bc = (u @ x_proj.mT).split([delta_proj.shape[2], 2 * A.shape[1]], 2)
    if last_gain is not None:
        is_last = torch.arange(len(weights), device=u.device)[:, None, None] == len(weights) - 1
        low_rank = low_rank * last_gain.where(is_last, 1)
    return selective_scan(u, low_rank @ delta_proj.mT, bc, A.mT, D, delta_bias, packing)


def _stack_weights(weights: Sequence[ScanWeights], u: Tensor) -> Sequence[Tensor]:
    """Each weight of all paths, with A in the place of A_log."""
    if use_kernels(u) and len(weights) <= MOST_PATHS:
        return torch.ops.dm3d.stack_scan_weights([each.float() for path in weights for each in path], u.dtype)
    x_proj, delta_proj, A_log, D, delta_bias = (torch.stack(each) for each in zip(*weights, strict=True))
    return x_proj, delta_proj, -A_log.exp(), D, delta_bias


def selective_scan_reference(
    u: Tensor, raw_delta: Tensor, bc: Tensor, A: Tensor, D: Tensor, delta_bias: Tensor, packing: Packing
) -> Tensor:
    """The definition, one step at a time under autograd."""

    def scan(*sequences: Tensor) -> Tensor:  # each [b, length, P, width]
        state, outputs = u.new_zeros(()), []
        for u_t, delta_t, b_t, c_t in zip(*(each.unbind(1) for each in sequences), strict=True):
            state = torch.exp(delta_t[..., None] * A) * state + (delta_t * u_t)[..., None] * b_t[:, :, None]
            outputs.append((state * c_t[:, :, None]).sum(3) + D * u_t)
        return torch.stack(outputs, 1)

    delta = F.softplus(raw_delta + delta_bias[:, None])
    return packing.map(scan, *(each.transpose(0, 1) for each in (u, delta, *bc.chunk(2, 2)))).transpose(0, 1)
