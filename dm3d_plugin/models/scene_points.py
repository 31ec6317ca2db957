"""The scene backbone's output as Pointcept's `Point`, a dict whose keys are attributes too."""

from collections.abc import Sequence
from typing import Any

import torch
from addict import Dict
from torch import Tensor

from ..ops import Packing
from ..ops.grid import cell_mean
from .inputs import InputDict
from .scene_layers import Level

AVERAGED_KEYS = ("coord", "origin_coord", "color")
SHARED_KEYS = ("condition", "context", "name", "split")
point_classes: list[type] = [Dict]  # The last makes a Point of a plain dict. The host adds Pointcept's.


def is_point(batch: InputDict) -> bool:
    """By name, since Pointcept need not be imported, and Sonata's package has a `Point` of its own."""
    return any(kind.__name__ == "Point" for kind in type(batch).__mro__)


def as_point(batch: InputDict, feat: Tensor, packing: Packing) -> Any:
    """A `Point` with the batch's keys, and `feat` [N, C] as its features."""
    fields: dict[str, Any] = {**batch, "feat": feat}
    fields.setdefault("batch", _cloud_numbers(packing))
    return (type(batch) if is_point(batch) else point_classes[-1])(fields)


def as_hierarchy(
    batch: InputDict, packing: Packing, feats: Sequence[Tensor], levels: Sequence[Level], doublings: Sequence[int]
) -> Any:
    """The coarsest level's `Point`, linked to the finer by `pooling_parent` and `pooling_inverse`, as PTv3's is.

    The finest has a row for each of the batch's points, which holds the features of its cell.
    """
    inverse = levels[0].owner
    point = as_point(batch, feats[0].index_select(0, inverse), packing)
    for number, (feat, level) in enumerate(zip(feats[1:], levels[1:], strict=True), 1):
        inverse = level.owner[inverse] if number == 1 else level.owner
        fields = {key: cell_mean(point[key].float(), inverse, len(feat)) for key in AVERAGED_KEYS if key in point}
        fields |= {key: batch[key] for key in SHARED_KEYS if key in batch}
        if "grid_size" in batch:
            fields["grid_size"] = batch["grid_size"] * 2 ** doublings[number]
        fields |= {"feat": feat, "grid_coord": level.tables["cells"], "pooling_inverse": inverse}
        fields |= {"offset": level.packing.offset, "batch": _cloud_numbers(level.packing)}
        parent, point = point, type(point)(fields)
        point["pooling_parent"] = parent  # only now, since the constructor would copy it
    return point


def joined_features(point: Any) -> Tensor:
    """[N, sum of the widths] each point's features on every level of a hierarchy, from fine to coarse."""
    feat = point["feat"]
    while "pooling_parent" in point:
        feat = torch.cat([point["pooling_parent"]["feat"], feat[point["pooling_inverse"]]], 1)
        point = point["pooling_parent"]
    return feat


def _cloud_numbers(packing: Packing) -> Tensor:
    return torch.searchsorted(packing.offset, torch.arange(packing.rows, device=packing.offset.device), right=True)
