"""Lets a part segmenter recognise a shape's category, which in training it is told and so never learns to give."""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.batch import collate, to_device
from ..models.backbone import ObjectBackbone

SHAPES_PER_CATEGORY = 800
SHAPES_AT_ONCE = 16
RIDGE = 1.0  # on standardised features, against the summed loss


def fit_category_probe(model: Any, dataset: Any) -> list[list[float]]:
    """[categories, 2C + 1] a logistic regression on the backbone's summary of training shapes, with its bias last.

    The model is not changed. The result is empty for a model that has no categories, or no such summary.
    """
    categories = len(getattr(model, "category_parts", ()))
    if not categories or not isinstance(model.backbone, ObjectBackbone):
        return []
    samples, seen = [], Counter[int]()
    for index in range(len(dataset)):
        sample = dataset[index]
        seen[category := int(sample["cls_token"])] += 1
        if seen[category] <= SHAPES_PER_CATEGORY:
            samples.append(sample)
    device = next(model.parameters()).device
    model.eval()
    with torch.no_grad():
        batches = (collate(samples[start : start + SHAPES_AT_ONCE]) for start in range(0, len(samples), SHAPES_AT_ONCE))
        summaries = torch.cat([model.backbone(to_device(batch, device), summary=True) for batch in batches])
    labels = torch.tensor([int(sample["cls_token"]) for sample in samples])
    return _regress(summaries.cpu().double(), labels, categories).tolist()


def _regress(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    mean, spread = features.mean(0), features.std(0, correction=0) + 1e-6
    inputs = F.pad((features - mean) / spread, (0, 1), value=1.0)
    fitted = inputs.new_zeros(classes, inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([fitted], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.cross_entropy(inputs @ fitted.T, labels, reduction="sum") + RIDGE / 2 * fitted.square().sum()
        total.backward()
        return total.detach()

    optimizer.step(loss)
    weight, bias = fitted.detach()[:, :-1] / spread, fitted.detach()[:, -1]
    return torch.cat([weight, (bias - weight @ mean)[:, None]], 1)
