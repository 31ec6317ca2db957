"""Ways to merge the paths. Each maps the scans [P, T, E] and the first paths' gates [T, E] to [T, C]."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ..errors import InputError
from ..ops import Packing
from ..ops.backend import at_least_float32
from ..ops.gating import gated_projection, project


def grouped_weight(groups: int, outputs: int, inputs: int) -> nn.Parameter:
    """[groups, outputs, inputs] for a grouped 1×1 convolution, drawn as PyTorch would."""
    return nn.Parameter(torch.empty(groups, outputs, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))


class SumFusion(nn.Module):
    def __init__(self, channels: int, inner: int) -> None:
        super().__init__()
        self.out_proj = nn.Linear(inner, channels, bias=False)

    def forward(self, scanned: Tensor, gates: Sequence[Tensor], packing: Packing) -> Tensor:
        first, *others = ops.gate_paths(scanned, gates)
        return project(sum(others, first), self.out_proj.weight)


class GatedFusion(nn.Module):
    """Tri-Path Fusion: cross gates, a grouped 1×1 convolution, a channel shuffle and the output projection."""

    def __init__(self, channels: int, inner: int, paths: int, group_size: int = 6) -> None:
        super().__init__()
        if inner % group_size:
            raise InputError(
                f"The fusion's group_size, {group_size}, must divide the inner width, {inner}. "
                "Set the block's fusion=dict(type=..., group_size=4), or another divisor."
            )
        self.mix = grouped_weight(inner // group_size, group_size, paths * group_size)
        self.out_proj = nn.Linear(inner, channels, bias=False)

    def forward(self, scanned: Tensor, gates: Sequence[Tensor], packing: Packing) -> Tensor:
        return gated_projection(scanned, gates, self.mix, self.out_proj.weight)


class FrequencyFusion(GatedFusion):
    """TPFF, Tri-Path Frequency Fusion: after the shuffle, a second grouped convolution on the tokens' spectrum."""

    def __init__(self, channels: int, inner: int, paths: int, group_size: int = 6) -> None:
        super().__init__(channels, inner, paths, group_size)
        self.spectral_mix = grouped_weight(inner // group_size, 2 * group_size, 2 * group_size)

    def forward(self, scanned: Tensor, gates: Sequence[Tensor], packing: Packing) -> Tensor:
        groups = len(self.mix)

        def filter_spectrum(sequences: Tensor) -> Tensor:
            spectrum = torch.fft.fft(sequences, dim=1)
            parts = torch.cat([spectrum.real, spectrum.imag], 2).unflatten(2, (groups, -1))
            real, imaginary = torch.einsum("btqi,qki->btqk", parts, self.spectral_mix).flatten(2).chunk(2, 2)
            return torch.fft.ifft(torch.complex(real, imaginary), dim=1).real

        gated = at_least_float32(ops.cross_gate(scanned, gates)).unflatten(1, (groups, -1))
        with torch.autocast(gated.device.type, enabled=False):
            shuffled = torch.einsum("tqi,qki->tkq", gated, self.mix).flatten(1)
            return project(packing.map(filter_spectrum, shuffled), self.out_proj.weight)


FUSIONS = {"gated": GatedFusion, "sum": SumFusion, "frequency": FrequencyFusion}
