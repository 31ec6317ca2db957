"""The category of a shape whose parts are to be labelled."""

from typing import Any

import torch
from torch import Tensor

from ..data.batch import Batch
from ..errors import InputError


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
    """[B, categories] probabilities."""
    return torch.ones(len(batch["offset"]), len(category_names(model)), device=batch["offset"].device).softmax(1)
