"""Watching a model's blocks during a forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .block import DeformableMambaBlock
from .deformation import Deformation, Deformed
from .geometry import Geometry

SATURATED = 0.95  # of the range of tanh, where its slope is below 0.1


@dataclass
class BlockRecord:
    """One block's tokens, without class tokens. What the block does not use is None."""

    geometry: Geometry
    deformation: Deformation | None
    displacement: Tensor | None = None  # [G, 3] Δp
    shift: Tensor | None = None  # [G] Δt
    gain: Tensor | None = None  # [G] CASU's

    @property
    def is_point(self) -> Tensor:
        return self.geometry.is_point[:, 0]

    def keep(self, deformation: Deformation, inputs: Any, deformed: Deformed) -> None:
        if deformation.resampling or deformation.gain:
            self.displacement = deformed.displacement[self.is_point]
        if deformation.reordering:
            self.shift = deformed.shift[self.is_point]
        if deformed.gain is not None:
            self.gain = deformed.gain[self.is_point, 0]

    @torch.no_grad()
    def interaction(self) -> Tensor | None:
        """[G, G] how much each slot reads of each token: the block's own reordering, applied to the identity."""
        if self.deformation is None or self.shift is None:
            return None
        identity = torch.eye(len(self.is_point), device=self.shift.device)
        shift = self.shift.new_zeros(len(identity)).masked_scatter(self.is_point, self.shift)
        return self.deformation.reordering(identity, shift, self.geometry)[self.is_point][:, self.is_point]

    @torch.no_grad()
    def statistics(self) -> dict[str, float]:
        if self.deformation is None:
            return {}
        parts = {"sigma_s": self.deformation.resampling, "sigma_t": self.deformation.reordering}
        values = {name: part.log_sigma.exp() for name, part in parts.items() if hasattr(part, "log_sigma")}
        if self.displacement is not None:
            values["displacement"] = self.displacement.norm(dim=1).mean()
            values["displacement_saturated"] = (self.displacement.abs() > SATURATED).float().mean()
        if self.shift is not None:
            values["shift"] = self.shift.abs().mean()
            values["shift_spread"] = self.shift.std(correction=0)
            values["shift_saturated"] = (
                (self.shift.abs() > SATURATED * self.deformation.reordering.reach).float().mean()
            )
        if self.gain is not None:
            values["gain"] = self.gain.mean()
        return {name: float(value) for name, value in values.items()}


def blocks_of(model: nn.Module) -> list[DeformableMambaBlock]:
    return [module for module in model.modules() if isinstance(module, DeformableMambaBlock)]


@contextmanager
def recording(model: nn.Module) -> Iterator[list[BlockRecord]]:
    """Yield a list that gains a record whenever one of the model's blocks runs. The hooks go at the end."""
    records: list[BlockRecord] = []

    def begin(mixer: Any, inputs: tuple[Tensor, Geometry]) -> None:
        records.append(BlockRecord(inputs[1], getattr(mixer, "deformation", None)))

    with ExitStack() as hooks:
        for block in blocks_of(model):
            hooks.enter_context(block.mixer.register_forward_pre_hook(begin))
            if (deformation := getattr(block.mixer, "deformation", None)) is not None:
                hooks.enter_context(deformation.register_forward_hook(lambda *call: records[-1].keep(*call)))
        yield records
