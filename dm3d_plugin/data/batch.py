"""Clouds, and batches of them in Pointcept's layout."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

# One cloud: arrays with a row a point (POINT_KEYS), and labels of shape [1] (`category`, `cls_token`).
Sample = dict[str, np.ndarray]
# Clouds end to end as tensors, with their cumulative ends in `offset` and their names in `name`.
Batch = dict[str, Any]

POINT_KEYS = ("coord", "grid_coord", "normal", "color", "strength", "returns", "height", "feat", "segment")
LABEL_KEYS = ("category", "cls_token", "segment")
ORIGIN_KEYS = ("inverse", "origin_segment")  # a row for each point that there was before grid sampling


def feature_width(key: str) -> int:
    """The columns that a per-point field takes in `feat`."""
    return {"coord": 3, "normal": 3, "color": 3, "returns": 2}.get(key, 1)


def select_points(cloud: Mapping[str, Any], rows: Any) -> dict[str, Any]:
    """The given rows of every per-point field of a cloud or batch, and its other fields unchanged."""
    return {key: value[rows] if key in POINT_KEYS else value for key, value in cloud.items()}


def collate(samples: Sequence[Mapping[str, Any]]) -> Batch:
    """Join the outputs of DM3DCollect, or of Pointcept's Collect, into one batch."""
    batch: Batch = {}
    for key, first in samples[0].items():
        values = [sample[key] for sample in samples]
        batch[key] = torch.cat(values) if isinstance(first, torch.Tensor) else values
    batch["offset"] = torch.tensor(list(accumulate(len(sample["coord"]) for sample in samples)))
    if "inverse" in batch:  # each cloud's counts from its own first row
        starts = [0, *batch["offset"][:-1].tolist()]
        batch["inverse"] = torch.cat([sample["inverse"] + start for sample, start in zip(samples, starts, strict=True)])
    return batch


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Start copying a host batch, and note its clouds' `sizes`, so that nobody has to read them back."""
    sizes = tuple(np.diff(batch["offset"].numpy(), prepend=0).tolist())
    moved = {
        key: value.to(device, non_blocking=True) if isinstance(value, torch.Tensor) else value
        for key, value in batch.items()
    }
    moved["sizes"] = sizes
    if len(set(sizes)) == 1:
        moved["points_per_cloud"] = sizes[0]
    return moved


def per_point(values: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Repeat each cloud's row of `values` [B, ...] for its points: [N, ...]. Never waits for the device."""
    if "points_per_cloud" in batch:
        return values[:, None].expand(-1, batch["points_per_cloud"], *values.shape[1:]).flatten(0, 1)
    return values.repeat_interleave(cloud_sizes(batch), dim=0, output_size=len(batch["coord"]))


def cloud_sizes(batch: Batch) -> torch.Tensor:
    """The number of points in each cloud: [B], on the batch's device."""
    return batch["offset"].diff(prepend=batch["offset"].new_zeros(1))
