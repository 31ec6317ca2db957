"""The weights of the mixer's three paths, and the one scan that runs them all."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import Packing
from ..ops.scan import ScanWeights, projected_scan
from .layers import SequenceFilter


class ScanPath(nn.Module):
    """What every path has. Stored weights fix the names `step_proj`, `step_bias` and `skip`: Mamba's dt_proj and D."""

    conv: SequenceFilter
    step_bias: Tensor
    skip: Tensor

    def __init__(self, inner: int, rank: int, rates: Tensor) -> None:
        super().__init__()
        self.x_proj = nn.Linear(inner, rank + 2 * len(rates), bias=False)
        self.step_proj = nn.Linear(rank, inner, bias=False)
        self.A_log = nn.Parameter(rates.log()[:, None].repeat(1, inner))  # [N, E]

    def weights(self) -> ScanWeights:
        return ScanWeights(self.x_proj.weight, self.step_proj.weight, self.A_log, self.skip, self.step_bias)


class CausalPath(ScanPath):
    """Mamba's own: F-SSM, and C-SSM, whose flip of the channels is only a relabelling of its weights."""

    def __init__(self, inner: int, rank: int, states: int) -> None:
        super().__init__(inner, rank, torch.arange(1.0, states + 1))
        self.conv = SequenceFilter(inner, taps=4, causal=True)
        delta = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.step_bias = nn.Parameter(delta.expm1().log())  # the inverse of softplus
        self.skip = nn.Parameter(torch.ones(inner))


class DeformablePath(ScanPath):
    """D-SSM, which scans the resampled tokens."""

    def __init__(self, inner: int, rank: int, states: int) -> None:
        super().__init__(inner, rank, torch.linspace(0.5, 2, states))
        self.conv = SequenceFilter(inner, taps=3, causal=False)
        self.register_buffer("step_bias", torch.zeros(inner), persistent=False)
        self.register_buffer("skip", torch.ones(inner), persistent=False)


def scan_paths(
    paths: Sequence[ScanPath],
    inputs: Sequence[Tensor],  # [T, E] for each path
    last_gain: Tensor | None,  # [T, 1] CASU's gain on the last path's delta
    packing: Packing,
) -> Tensor:
    """[P, T, E] every path's scan, in two batched products and one launch."""
    u = ops.sequence_conv(inputs, [path.conv() for path in paths], packing, silu=True)
    return projected_scan(u, last_gain, [path.weights() for path in paths], packing)


def is_decayed(name: str, parameter: Tensor) -> bool:
    """Weight decay spares biases, norms, α, β, tokens, σ, D (all vectors or scalars) and A."""
    return parameter.ndim > 1 and not name.endswith("A_log")
