"""The category of a shape whose parts are to be labelled."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.batch import Batch, select_points
from ..errors import InputError
from ..models.backbone import ObjectBackbone

VIEWS = 4


def category_names(model: Any) -> list[str]:
    """Empty unless the model must be told each shape's category."""
    count = len(getattr(model, "category_parts", ())) or getattr(model.backbone, "num_categories", 0)
    return model.card.category_names or [str(index) for index in range(count)] if count else []


def find_category(model: Any, name: str) -> int:
    names = category_names(model)
    if not names:
        raise InputError("This model has no categories of shapes, so none can be named.")
    folded = [known.casefold() for known in names]
    if name.casefold() not in folded:
        raise InputError(f"The model has no category {name!r}. It knows {', '.join(names)}.")
    return folded.index(name.casefold())


@torch.no_grad()
def infer_categories(model: Any, batch: Batch) -> Tensor:
    """[B, categories] probabilities, from the probe that training stores with the weights."""
    if not model.card.category_probe:
        return _guess_categories(model, batch)
    views = range(1 if model.backbone.is_pyramid else VIEWS)  # The pyramid does not mind the points' order.
    summary = torch.stack([model.backbone(_rolled(batch, view), summary=True).float() for view in views]).mean(0)
    probe = summary.new_tensor(model.card.category_probe)
    return F.linear(summary, probe[:, :-1], probe[:, -1]).softmax(1)


def _rolled(batch: Batch, steps: int) -> Batch:
    """Each cloud from a later point on, so that the backbone makes its tokens from other points."""
    rows = torch.arange(len(batch["coord"]), device=batch["coord"].device)
    return select_points(batch, torch.cat([cloud.roll(steps) for cloud in rows.split(list(batch["sizes"]))]))


def _guess_categories(model: Any, batch: Batch) -> Tensor:
    """By the probability that each category's parts get while the decoder is told of none. It is often wrong."""
    told = getattr(model.backbone, "num_categories", 0)
    if not getattr(model, "category_parts", None) or (told and not isinstance(model.backbone, ObjectBackbone)):
        raise InputError(f"These weights cannot infer a category. Name one of {', '.join(category_names(model))}.")

    def untold(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        *others, skip = inputs
        return *others, F.pad(skip[:, told:], (told, 0))

    with model.backbone.decoder.register_forward_pre_hook(untold) if told else nullcontext():
        features = model.features({**batch, "cls_token": torch.zeros_like(batch["offset"])})
    shares = model.head(features).float().softmax(1) @ model.owns_part.T.float()  # [N, categories]
    return torch.stack([cloud.mean(0) for cloud in shares.clamp(min=1e-12).log().split(list(batch["sizes"]))]).softmax(
        1
    )
