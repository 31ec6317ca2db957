"""The module that is exported: a model behind its preprocessing, for one cloud."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..data.batch import select_points
from ..data.transforms import feature_keys
from ..errors import InputError
from ..models.backbone import ObjectBackbone
from ..models.tasks import DM3DClassifier, DM3DPartSegmentor
from ..ops import Packing
from ..prediction.categories import category_names
from ..prediction.inputs import UNIT_SPHERE, USUAL_REACH, preprocessing_of

Fields = dict[str, Tensor]


def unit_sphere(cloud: Fields) -> Fields:
    coord = cloud["coord"].double()
    coord = coord - coord.sum(0) / coord.shape[0]
    radius = (coord * coord).sum(1).amax(0).sqrt()
    return {**cloud, "coord": (coord / torch.where(radius > 0, radius, 1.0)).float()}


def within_reach(cloud: Fields) -> Fields:
    """For a model that does not normalise: only a cloud far from the training data's size is scaled."""
    reach = cloud["coord"].abs().max()
    is_usual = (reach >= USUAL_REACH[0]) & (reach <= USUAL_REACH[1])
    return {**cloud, "coord": torch.where(is_usual, cloud["coord"].float(), unit_sphere(cloud)["coord"])}


def resampled(cloud: Fields, count: int) -> Fields:
    """`count` points: the farthest of a larger cloud, or a smaller one's, repeated."""
    packing = Packing.uniform(1, cloud["coord"].shape[0], "cpu")
    farthest, repeated = ops.farthest_points(cloud["coord"], packing, count), ops.evenly_spaced(packing, count)
    return select_points(cloud, torch.where(packing.offset > count, farthest[0], repeated[0]))


class Pipeline(nn.Module):
    """From one raw cloud to its logits. A graph cannot raise, so they are NaN for input that the model refuses."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        _check_model(model)
        self.model, self.steps = model, _steps(model)
        self.feature_keys = [key for key in feature_keys(preprocessing_of(model)) if key != "coord"]
        self.categories = len(category_names(model))
        self.eval()

    def forward(
        self,
        coord: Tensor,  # [N, 3]
        feat: Tensor | None = None,  # [N, width] the `feature_keys`, side by side
        cls_token: Tensor | None = None,  # [1]
    ) -> Tensor:
        cloud = {"coord": coord} if feat is None else {"coord": coord, "feat": feat}
        valid = [(rows.abs() < torch.inf).all() for rows in cloud.values()]
        for step in self.steps:
            cloud = step(cloud)
        size = cloud["coord"].shape[0]
        batch = {**cloud, "coord": cloud["coord"].float(), "offset": torch.full((1,), size), "points_per_cloud": size}
        if cls_token is not None:
            batch["cls_token"] = known = cls_token.clamp(0, self.categories - 1)
            valid.append((known == cls_token).all())
        return torch.where(torch.stack(valid).all(), self.model(batch)[self.model.logits_key], torch.nan)


def _check_model(model: Any) -> None:
    for part, known in (model, DM3DClassifier | DM3DPartSegmentor), (getattr(model, "backbone", None), ObjectBackbone):
        if not isinstance(part, known):
            raise InputError(
                f"Cannot export a {type(part).__name__}: only DM3DClassifier and DM3DPartSegmentor, on DM3D-v1m1."
            )
    if "coord" in feature_keys(preprocessing_of(model))[1:]:
        raise InputError("Cannot export a model whose feat_keys list coord behind other features.")


def _steps(model: Any) -> list[Callable[[Fields], Fields]]:
    """What `prediction.model_input` does in NumPy, on tensors."""
    configs = [config for config in preprocessing_of(model) if config["type"] != "DM3DCollect"]
    steps: list[Callable[[Fields], Fields]] = [] if UNIT_SPHERE in configs else [within_reach]
    for config in configs:
        if config == UNIT_SPHERE:
            steps.append(unit_sphere)
        elif config["type"] == "DM3DFarthestPoints" and config is configs[-1] and isinstance(model, DM3DClassifier):
            steps.append(partial(resampled, count=config["count"]))
        else:
            raise InputError(
                f"Cannot export the preprocessing step {config['type']}: only DM3DUnitSphere and, as a classifier's "
                "last step, DM3DFarthestPoints."
            )
    return steps
