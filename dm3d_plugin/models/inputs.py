"""Reading and checking a batch in Pointcept's format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..ops import Packing
from ..ops.backend import at_least_float32

InputDict = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Clouds:
    coord: Tensor  # [N, 3]
    extra: Tensor  # [N, in_channels - 3] normals, colour, ...
    packing: Packing

    @staticmethod
    def from_batch(batch: InputDict, in_channels: int) -> "Clouds":
        """`feat` is the coordinates followed by the extra features, or the extra features alone."""
        coord, packing = read_coord(batch)
        wanted = in_channels - 3
        if not wanted:
            return Clouds(coord, coord[:, :0], packing)
        feat = require(batch, "feat", f"This model reads {wanted} features beside xyz")
        if feat.ndim != 2 or feat.shape[1] not in (wanted, in_channels):
            raise InputError(f"`feat` is {tuple(feat.shape)}, but this model reads xyz and {wanted} more features.")
        packing.check("feat", feat.shape[0])
        if not is_validated(batch):
            check_finite(feat, "features", packing)
        return Clouds(coord, feat[:, -wanted:].to(coord.dtype), packing)

    def take(self, rows: Tensor) -> "Clouds":
        """The points at `rows` [B, n]."""
        count, size = rows.shape
        coord, extra = (each.index_select(0, rows.flatten()) for each in (self.coord, self.extra))
        return Clouds(coord, extra, Packing.uniform(count, size, rows.device))


def require(batch: InputDict, key: str, reason: str) -> Tensor:
    if not isinstance(batch.get(key), Tensor):
        raise InputError(f"{reason}, so the batch needs a tensor `{key}`; it has {', '.join(batch) or 'nothing'}.")
    return batch[key]


def is_validated(batch: InputDict) -> bool:
    """`points_per_cloud` promises valid clouds of that size. Nothing is then read back from the device."""
    return isinstance(batch.get("points_per_cloud"), int | torch.SymInt)


def read_coord(batch: InputDict) -> tuple[Tensor, Packing]:
    coord, offset = (require(batch, key, "Clouds come concatenated, with their ends") for key in ("coord", "offset"))
    if coord.ndim != 2 or coord.shape[1] != 3 or offset.ndim != 1 or offset.is_floating_point():
        shapes = f"{tuple(coord.shape)} and {offset.dtype} {tuple(offset.shape)}"
        raise InputError(f"`coord` must be [N, 3] and `offset` integers [B], not {shapes}.")
    if is_validated(batch):
        packing = Packing.uniform(len(offset), batch["points_per_cloud"], coord.device)
        packing.check("coord", coord.shape[0])
    else:
        packing = Packing.from_offset(offset.to(coord.device))
        packing.check("coord", coord.shape[0])
        check_finite(coord, "coordinates", packing)
    return at_least_float32(coord), packing


def check_finite(rows: Tensor, name: str, packing: Packing) -> None:
    finite = torch.isfinite(rows).all(1)
    if not finite.all():
        cloud = int((packing.offset <= (~finite).nonzero()[0]).sum())
        raise InputError(f"{int((~finite).sum())} points have NaN or infinite {name}, the first in cloud {cloud}.")
