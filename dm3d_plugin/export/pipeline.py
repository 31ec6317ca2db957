"""The module that is exported: a model behind its preprocessing, for one cloud."""

from typing import Any

import torch
from torch import Tensor, nn

from ..building import choose
from ..data.batch import select_points
from ..data.strays import find_strays
from ..data.transforms import PREPROCESSING, TensorPreprocessing, feature_keys
from ..errors import InputError
from ..models.backbone import ObjectBackbone
from ..models.tasks import DM3DClassifier, DM3DPartSegmentor
from ..prediction.categories import category_names
from ..prediction.inputs import card_of, object_steps, preprocessing_of

RESOLUTION = 2**-8  # The steps between float32 coordinates may be this fraction of the cloud's radius.


class Pipeline(nn.Module):
    """From one raw cloud to its logits. A graph cannot raise, so they are NaN for input that the model refuses."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        _check_model(model)
        self.model, self.steps, self.task = model, _steps(model), card_of(model).kind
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
        for rows in cloud.values():
            torch._check(rows.shape[0] == coord.shape[0])
        valid = [(rows.abs() < torch.inf).all() for rows in cloud.values()]
        is_stray = find_strays(coord) & valid[0]
        kept = _rows(~is_stray)
        cloud = select_points(cloud, kept)
        if coord.dtype == torch.float32:
            valid.append(_is_resolved(cloud["coord"]))
        for step in self.steps:
            cloud = step.on_tensors(cloud)
        size = cloud["coord"].shape[0]
        batch = {**cloud, "coord": cloud["coord"].float(), "offset": torch.full((1,), size), "points_per_cloud": size}
        if cls_token is not None:
            batch["cls_token"] = known = cls_token.clamp(0, self.categories - 1)
            valid.append((known == cls_token).all())
        logits = self.model(batch)[self.task.logits_key]
        if not self.task.labels_clouds:
            logits = logits[_nearest_kept(coord, is_stray, kept)]
        return torch.where(torch.stack(valid).all(), logits, torch.nan)


def _rows(mask: Tensor) -> Tensor:
    """The rows of a mask that holds at least one."""
    rows = mask.nonzero()[:, 0]
    torch._check(rows.shape[0] > 0)
    return rows


def _is_resolved(coord: Tensor) -> Tensor:
    """Whether float32 holds the shape, which far from the origin it does not."""
    step = coord.abs().max() * torch.finfo(torch.float32).eps
    radius = (coord.amax(0) - coord.amin(0)).max() / 2
    return (step <= RESOLUTION * radius) | (torch.full((), coord.shape[0]) == 1)


def _nearest_kept(coord: Tensor, is_stray: Tensor, kept: Tensor) -> Tensor:
    """[N] each point's place among the `kept` rows, or for a stray the nearest of those."""
    places = (~is_stray).long().cumsum(0) - 1
    asked = _rows(is_stray | (places == 0))
    coord = coord.double() - coord[kept[:1]].double()
    others = coord[kept]
    return places.scatter(0, asked, ((others * others).sum(1) - 2 * coord[asked] @ others.T).argmin(1))


def _check_model(model: Any) -> None:
    for part, known in (model, DM3DClassifier | DM3DPartSegmentor), (getattr(model, "backbone", None), ObjectBackbone):
        if not isinstance(part, known):
            raise InputError(
                f"Cannot export a {type(part).__name__}: only DM3DClassifier and DM3DPartSegmentor, on DM3D-v1m1."
            )
    if "coord" in feature_keys(preprocessing_of(model))[1:]:
        raise InputError("Cannot export a model whose feat_keys list coord behind other features.")


def _steps(model: Any) -> list[TensorPreprocessing]:
    configs = [config for config in object_steps(model) if config["type"] != "DM3DCollect"]
    for config in configs:
        if not issubclass(PREPROCESSING.get(config["type"], object), TensorPreprocessing):
            raise InputError(
                f"Cannot export the preprocessing step {config['type']}: only DM3DUnitSphere and, as a classifier's "
                "last step, DM3DFarthestPoints."
            )
    return [choose(PREPROCESSING, config, "transform") for config in configs]
