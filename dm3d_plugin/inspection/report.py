"""What a model does to one object, as arrays that are ready to draw."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.samples import rotate_up
from ..errors import InputError
from ..models.recording import BlockRecord, blocks_of, recording
from ..prediction import Classification, Predictor
from ..prediction.categories import find_category
from ..prediction.inputs import Source, card_of, model_input, open_cloud
from ..text import printable
from ..viz.deformation import BlockReport, Report

MOST_POINTS = 4096  # that are drawn behind the tokens
MOST_TOKENS = 2048


@torch.no_grad()
def inspect(model: Any, source: Source, up: str | None = None, category: str | None = None) -> Report:
    """Run `model`, from `load`, on a file or an array. The options are those of `predict`."""
    _check_model(model)
    cloud = open_cloud(source)
    predictor = Predictor(model, up, category)
    result = next(predictor.each([cloud]))
    if isinstance(result, InputError):
        raise result
    batch = predictor.find_poses(model_input(model, cloud, up))[0]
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
    drawn = rotate_up(batch["coord"].cpu().numpy(), model_up, "y")
    drawn = drawn[np.random.default_rng(0).permutation(len(drawn))[:MOST_POINTS]]
    name = printable(cloud.source.name) if cloud.source else "The cloud"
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

    centres, interaction = (
        rotate_up(array(record.geometry.coord[record.is_point]), up, "y"),
        array(record.interaction()),
    )
    return BlockReport(
        centres=centres,
        path=centres if interaction is None else interaction @ centres,
        displacement=None if record.displacement is None else rotate_up(array(record.displacement), up, "y"),
        shift=array(record.shift),
        reach=getattr(record.deformation and record.deformation.reordering, "reach", 1),
        interaction=interaction,
        gain=array(record.gain),
        statistics=record.statistics(),
    )
