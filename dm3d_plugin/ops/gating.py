"""The gates between the scans and Tri-Path Fusion's projection."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import at_least_float32, use_cpu_loops, use_kernels


def gate_paths(scanned: Tensor, gates: Sequence[Tensor]) -> list[Tensor]:
    """Each path's output [T, E], from `scanned` [P, T, E]. The first paths are multiplied by SiLU of their gates."""
    return [y * F.silu(gates[path]) if path < len(gates) else y for path, y in enumerate(scanned.unbind())]


def cross_gate(scanned: Tensor, gates: Sequence[Tensor]) -> Tensor:
    """[T, P * E] the paths' outputs side by side, each multiplied by the mean of the others' sigmoids."""
    if len(scanned) == 3 and len(gates) == 2:
        if use_kernels(scanned):
            return torch.ops.dm3d.cross_gate(scanned, gates[0], gates[1])
        inputs = [at_least_float32(each) for each in (scanned, *gates)]
        if all(map(use_cpu_loops, inputs)):
            from .cpu.gating import CrossGate

            return CrossGate.apply(*inputs).flatten(1).to(scanned.dtype)
    return cross_gate_reference(scanned, gates)


def cross_gate_reference(scanned: Tensor, gates: Sequence[Tensor]) -> Tensor:
    outputs = gate_paths(scanned, gates)
    if len(outputs) == 1:
        return outputs[0]
    votes = [output.sigmoid() / (len(outputs) - 1) for output in outputs]
    others = [votes[:path] + votes[path + 1 :] for path in range(len(outputs))]
    return torch.cat([output * sum(rest[1:], rest[0]) for output, rest in zip(outputs, others, strict=True)], 1)
