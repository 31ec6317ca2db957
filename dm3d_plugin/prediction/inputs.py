"""From a file or an array to a model's input, by the preprocessing that its weights record."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..data import batch, files, samples
from ..data.batch import Batch, to_device
from ..data.samples import as_sample, feature_scales, object_points, rotate_sample_up
from ..data.transforms import Configs, feature_keys, prepare_batch, split_cacheable
from ..errors import InputError
from ..models.weights import ModelCard

Source = str | os.PathLike[str] | np.ndarray | torch.Tensor | files.Cloud

UNIT_SPHERE = {"type": "DM3DUnitSphere"}
USUAL_POINTS = 1024
SCANOBJECTNN_CLASSES, SCANOBJECTNN_POINTS = 15, 2048
USUAL_REACH = (0.3, 3.0)  # of an object's farthest coordinate, in data sets that come normalised


def card_of(model: nn.Module) -> ModelCard:
    card = getattr(model, "card", None)
    if not isinstance(card, ModelCard):
        raise InputError("The model does not say how its input is prepared. Open it with dm3d_plugin.load.")
    return card


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def finite(logits: Tensor) -> Tensor:
    if not logits.isfinite().all():
        raise InputError("The model's predictions are not finite. Its weights have diverged, or are damaged.")
    return logits.float()


def open_cloud(source: Source) -> files.Cloud:
    if isinstance(source, files.Cloud):
        return source
    if isinstance(source, str | os.PathLike):
        return files.read_cloud(source)
    try:
        cloud = files.cloud_from_array(source.numpy(force=True) if isinstance(source, torch.Tensor) else source)
    except (TypeError, ValueError) as error:
        raise InputError(f"This is not a cloud: {error}.") from error
    if not cloud.finite.any():
        raise InputError(f"None of the array's {len(cloud):,} points has finite coordinates.")
    return cloud


def check_up(card: ModelCard, up: str | None) -> None:
    samples.check_up(up, card.up)


def preprocessing_of(model: nn.Module) -> Configs:
    """The card's steps. Weights that record none, as the authors' do not, get those of the usual benchmarks."""
    card = card_of(model)
    if card.preprocessing:
        return card.preprocessing
    if not card.is_for_objects or card.model["backbone"].get("in_channels", 3) != 3:
        raise InputError("These weights do not say which features they read. Give the config they were trained with.")
    if not card.kind.labels_clouds:
        return [UNIT_SPHERE]
    is_scanobjectnn = card.model.get("head", card.model).get("num_classes") == SCANOBJECTNN_CLASSES
    count = SCANOBJECTNN_POINTS if is_scanobjectnn else USUAL_POINTS
    return [UNIT_SPHERE, {"type": "DM3DFarthestPoints", "count": count}]


def object_steps(model: nn.Module) -> Configs:
    """The preprocessing of an object of any size and density, for prediction and for export.

    A model that was trained on clouds as they were stored, about the unit sphere, can take no other size. A
    classifier's sparse cloud has its points repeated, as in training.
    """
    leading, rest = map(list, split_cacheable(preprocessing_of(model)))
    if UNIT_SPHERE not in leading:
        leading.insert(0, {**UNIT_SPHERE, "unless_within": USUAL_REACH})
    samplings = [index for index, step in enumerate(leading) if step["type"] == "DM3DFarthestPoints"]
    if samplings and card_of(model).kind.labels_clouds:
        leading[samplings[-1]] = {**leading[samplings[-1]], "type": "DM3DFixedCount"}
    return leading + rest


def upright_sample(
    model: nn.Module, points: files.Cloud, up: str | None, scales: Mapping[str, float] | None = None
) -> batch.Sample:
    """The arrays that the model needs of finite points whose axis `up` points up, rotated as in training.

    For a part of a file, `scales` gives the whole file's `feature_scales`.
    """
    card = card_of(model)
    check_up(card, up)
    scales = scales or feature_scales(points, card.feature_scales)
    sample = as_sample(points, feature_keys(preprocessing_of(model)), scales)
    return rotate_sample_up(sample, up or card.up, card.up if card.is_for_objects else "z")


def object_batch(model: nn.Module, objects: Sequence[batch.Sample]) -> tuple[Batch, list[np.ndarray]]:
    """A batch on the model's device, and for each of its clouds the rows of the sample that it holds."""
    device = device_of(model)
    # The rows ride along as labels, which every transform keeps beside their points.
    clouds = [{**sample, "segment": np.arange(len(sample["coord"]))} for sample in objects]
    joined = prepare_batch(clouds, object_steps(model), device)
    rows = np.split(joined.pop("segment").numpy(), joined["offset"][:-1].numpy())
    return to_device(joined, device), rows


def model_input(model: nn.Module, source: Source, up: str | None = None) -> Batch:
    """One object as a batch on the model's device, without the `cls_token` that a part segmenter also needs.

    `up` names the source's up axis, where it is not the model's. For a segmenter, the batch may hold up to
    `OBJECT_POINTS` points.
    """
    return object_batch(model, [upright_sample(model, object_points(open_cloud(source)), up)])[0]
