"""What a model does to one object, as arrays that are ready to draw."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.samples import turned
from ..errors import InputError
from ..models.recording import BlockRecord, blocks_of, recording
from ..prediction import Classification, Predictor
from ..prediction.categories import find_category
from ..prediction.inputs import Source, card_of, model_input, object_points, open_cloud

MOST_POINTS = 4096  # that are drawn behind the tokens
MOST_TOKENS = 2048

LABELS = {
    "sigma_s": "σ_s {:.3g}",
    "sigma_t": "σ_t {:.3g}",
    "displacement": "mean |Δp| {:.2f}",
    "displacement_saturated": "Δp saturated {:.0%}",
    "shift": "mean |Δt| {:.2f}",
    "shift_saturated": "Δt saturated {:.0%}",
    "gain": "mean gain {:.2f}",
}


@dataclass
class BlockReport:
    """G tokens in scan order, with y up. What the block does not use is None."""

    centres: np.ndarray  # [G, 3] p
    path: np.ndarray  # [G, 3] where each slot reads after the reordering: `interaction` @ p
    displacement: np.ndarray | None  # [G, 3] Δp
    shift: np.ndarray | None  # [G] Δt
    reach: float  # the largest possible |Δt|
    interaction: np.ndarray | None  # [G, G]
    gain: np.ndarray | None  # [G]
    statistics: dict[str, float]

    @property
    def summary(self) -> str:
        parts = [text.format(self.statistics[name]) for name, text in LABELS.items() if name in self.statistics]
        return ", ".join(parts) or "no deformation"


@dataclass
class Report:
    title: str
    points: np.ndarray  # [n, 3] of the model's input, with y up
    blocks: list[BlockReport]


@torch.no_grad()
def inspect(model: Any, source: Source, up: str | None = None, category: str | None = None) -> Report:
    """Run `model`, from `load`, on a file or an array. The options are those of `predict`."""
    _check_model(model)
    cloud = open_cloud(source)
    points = object_points(cloud)
    result = next(Predictor(model, up, category).each([points]))
    if isinstance(result, InputError):
        raise result
    batch = model_input(model, points, up)
    if isinstance(result, Classification):
        best = int(result.probabilities.argmax())
        verdict = f": {result.names[best]} ({result.probabilities[best]:.0%})"
    elif (named := getattr(result, "category", None)) is not None:
        batch["cls_token"] = batch["offset"].new_tensor([find_category(model, named)])
        verdict = f": {named}{' (inferred)' if category is None else ''}"
    else:
        verdict = ""
    with recording(model) as records:
        model(batch)
    model_up = card_of(model).up
    drawn = turned(batch["coord"].cpu().numpy(), model_up, "y")
    drawn = drawn[np.random.default_rng(0).permutation(len(drawn))[:MOST_POINTS]]
    name = cloud.source.name.encode(errors="replace").decode() if cloud.source else "The cloud"
    return Report(name + verdict, drawn, [_block_report(record, model_up) for record in records])


def _check_model(model: Any) -> None:
    if model.training:
        raise InputError("The model is in training mode. Call model.eval() first.")
    if not blocks_of(model):
        raise InputError("This model has no Deformable Mamba Block, so there is nothing to inspect.")
    if not card_of(model).is_for_objects:
        raise InputError(
            "Only models for objects can be inspected: a scene has too many tokens to draw. "
            "Its training run logs each block's σs and offsets to TensorBoard."
        )
    if (tokens := getattr(model.backbone, "num_patches", 0)) > MOST_TOKENS:
        raise InputError(f"This model has {tokens:,} tokens, and at most {MOST_TOKENS:,} can be drawn.")


def _block_report(record: BlockRecord, up: str | None) -> BlockReport:
    def array(values: Tensor | None) -> Any:
        return None if values is None else values.float().cpu().numpy()

    centres, interaction = turned(array(record.geometry.coord[record.is_point]), up, "y"), array(record.interaction())
    return BlockReport(
        centres=centres,
        path=centres if interaction is None else interaction @ centres,
        displacement=None if record.displacement is None else turned(array(record.displacement), up, "y"),
        shift=array(record.shift),
        reach=getattr(record.deformation and record.deformation.reordering, "reach", 1),
        interaction=interaction,
        gain=array(record.gain),
        statistics=record.statistics(),
    )
