"""The gates between the scans and Tri-Path Fusion's projection."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import at_least_float32, use_cpu_loops, use_kernels


def gated_projection(scanned: Tensor, gates: Sequence[Tensor], mix: Tensor, weight: Tensor) -> Tensor:
    """[T, C] `cross_gate`, a grouped 1×1 convolution, a channel shuffle, and a product with `weight` [C, E].

    `mix` [groups, E / groups, P * E / groups] is the convolution's weight.
    """
    weight = weight.unflatten(1, (mix.shape[1], -1))  # the shuffle makes output k of group q channel k * groups + q
    if len(gates) == 2 and len(scanned) == 3 and not use_kernels(scanned) and use_cpu_loops(at_least_float32(scanned)):
        from .cpu.gating import GatedMix

        mixed = GatedMix.apply(*(each.float() for each in (scanned, *gates, mix)))
        return project(mixed.to(scanned.dtype), weight.mT.flatten(1))
    # The three linear steps fold into one matrix: more arithmetic, but one launch.
    return project(cross_gate(scanned, gates), (weight.mT[..., None] * mix).sum(2).flatten(1))


def project(x: Tensor, weight: Tensor) -> Tensor:
    """A product in the type of `x`: under float16 autocast the scans stay float32, since they can exceed its range."""
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x, weight.to(x.dtype))


def gate_paths(scanned: Tensor, gates: Sequence[Tensor]) -> list[Tensor]:
    """Each path's output [T, E], from `scanned` [P, T, E]. The first paths are multiplied by SiLU of their gates."""
    return [y * F.silu(gates[path]) if path < len(gates) else y for path, y in enumerate(scanned.unbind())]


def cross_gate(scanned: Tensor, gates: Sequence[Tensor]) -> Tensor:
    """[T, P * E] the paths' outputs side by side, each multiplied by the mean of the others' sigmoids."""
    if len(scanned) == 3 and len(gates) == 2 and use_kernels(scanned):
        return torch.ops.dm3d.cross_gate(scanned, gates[0], gates[1])
    return cross_gate_reference(scanned, gates)


def cross_gate_reference(scanned: Tensor, gates: Sequence[Tensor]) -> Tensor:
    outputs = gate_paths(scanned, gates)
    if len(outputs) == 1:
        return outputs[0]
    votes = [output.sigmoid() / (len(outputs) - 1) for output in outputs]
    others = [votes[:path] + votes[path + 1 :] for path in range(len(outputs))]
    return torch.cat([output * sum(rest[1:], rest[0]) for output, rest in zip(outputs, others, strict=True)], 1)
