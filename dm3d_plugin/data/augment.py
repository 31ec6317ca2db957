"""Random resampling and augmentation of whole batches, on their device and without waiting for it."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from ..building import choose, require_count
from ..errors import InputError
from .batch import Batch, cloud_sizes, feature_width, per_point, select_points
from .scene_augment import SCENE_AUGMENTATIONS
from .transforms import Configs

VECTOR_KEYS = ("coord", "normal", "color")


def _uniform(batch: Batch, columns: int, low: float, high: float) -> torch.Tensor:
    """Random numbers for each cloud: [B, columns]."""
    return batch["coord"].new_empty(len(batch["offset"]), columns).uniform_(low, high)


class Resample:
    """Draw `count` points from each cloud. Without `replace`, points repeat only in a cloud with fewer."""

    def __init__(self, count: int, replace: bool = False) -> None:
        self.count = require_count("DM3DResample's count", count)
        self.replace = replace

    def __call__(self, batch: Batch) -> Batch:
        clouds, device = len(batch["offset"]), batch["offset"].device
        sizes = cloud_sizes(batch)[:, None]  # [B, 1]
        if self.replace:
            drawn = torch.randint(2**62, (clouds, self.count), device=device) % sizes
        else:
            longest = max(batch["sizes"])
            padding = torch.arange(longest, device=device) >= sizes
            shuffled = torch.rand(clouds, longest, device=device).masked_fill_(padding, 2).argsort(dim=1)
            drawn = shuffled.gather(1, torch.arange(self.count, device=device) % sizes)
        rows = (drawn + (batch["offset"][:, None] - sizes)).flatten()
        return {
            **select_points(batch, rows),
            "offset": torch.arange(self.count, clouds * self.count + 1, self.count, device=device),
            "sizes": (self.count,) * clouds,
            "points_per_cloud": self.count,
        }


class Scale:
    """Scale each cloud about the origin by a factor between `low` and `high`, or by one for each axis."""

    def __init__(self, low: float, high: float, per_axis: bool = False) -> None:
        if not 0 < low <= high:
            raise InputError(f"DM3DScale needs 0 < low <= high, not {low} and {high}.")
        self.low, self.high, self.per_axis = low, high, per_axis

    def __call__(self, batch: Batch) -> Batch:
        factor = per_point(_uniform(batch, 3 if self.per_axis else 1, self.low, self.high), batch)
        scaled = {**batch, "coord": batch["coord"] * factor}
        if self.per_axis and "normal" in batch:
            scaled["normal"] = F.normalize(batch["normal"] / factor, dim=1)
        return scaled


class Shift:
    """Move each cloud by up to `limit` along each axis."""

    def __init__(self, limit: float) -> None:
        self.limit = abs(limit)

    def __call__(self, batch: Batch) -> Batch:
        return {**batch, "coord": batch["coord"] + per_point(_uniform(batch, 3, -self.limit, self.limit), batch)}


def rotated(batch: Batch, matrices: torch.Tensor) -> Batch:
    """Each cloud times its matrix [B, 3, 3]. It is no matrix product, which a GPU may round to fewer bits."""
    matrices = per_point(matrices, batch)
    return {**batch, **{key: (matrices * batch[key][:, None]).sum(2) for key in ("coord", "normal") if key in batch}}


class Rotate:
    """Turn each cloud about `axis`, by up to `degrees` either way. With `step`, only by multiples of it.

    Of several axes, such as "yz", each cloud takes one at random. `probability` is the fraction that is turned.
    """

    def __init__(self, axis: str = "y", degrees: float = 180.0, step: float = 0.0, probability: float = 1.0) -> None:
        if not (isinstance(axis, str) and axis and set(axis) <= set("xyz")):
            raise InputError(f"DM3DRotate's axis is x, y or z, or several of them as in 'yz', not {axis!r}.")
        if not 0 <= probability <= 1:
            raise InputError(f"DM3DRotate's probability lies between 0 and 1, not {probability!r}.")
        self.probability = probability
        self.axes = ["xyz".index(name) for name in axis]
        self.limit, self.step = abs(math.radians(degrees)), abs(math.radians(step))

    def __call__(self, batch: Batch) -> Batch:
        angle = _uniform(batch, 1, -self.limit, self.limit)[:, 0]
        angle = (angle / self.step).round() * self.step if self.step else angle
        if self.probability < 1:
            angle = angle * (_uniform(batch, 1, 0, 1)[:, 0] < self.probability)
        matrices, *others = (self._matrices(angle, axis) for axis in self.axes)
        for count, other in enumerate(others, 2):
            matrices = other.where(_uniform(batch, 1, 0, count)[..., None] < 1, matrices)
        return rotated(batch, matrices)

    @staticmethod
    def _matrices(angle: torch.Tensor, axis: int) -> torch.Tensor:
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        about_x = torch.stack([zero + 1, zero, zero, zero, cos, -sin, zero, sin, cos], 1).unflatten(1, (3, 3))
        return about_x.roll((axis, axis), (1, 2))


class RandomOrientation:
    """Give each cloud a random orientation, with all equally likely."""

    def __call__(self, batch: Batch) -> Batch:
        first, second = batch["coord"].new_empty(2, len(batch["offset"]), 3).normal_()
        first, third = F.normalize(first), F.normalize(torch.linalg.cross(first, second))
        return rotated(batch, torch.stack([first, torch.linalg.cross(third, first), third], 1))


class Flip:
    """Mirror half of the clouds along x."""

    def __call__(self, batch: Batch) -> Batch:
        signs = per_point(F.pad(_uniform(batch, 1, 0, 1).round() * 2 - 1, (0, 2), value=1.0), batch)
        return {**batch, **{key: batch[key] * signs for key in ("coord", "normal") if key in batch}}


class ColorJitter:
    """Change each cloud's brightness by a share of up to `brightness`, and add up to `tint` to each channel (0..1)."""

    def __init__(self, brightness: float = 0.3, tint: float = 0.1) -> None:
        self.brightness, self.tint = abs(brightness), abs(tint)

    def __call__(self, batch: Batch) -> Batch:
        if "color" not in batch:
            return batch
        gain = per_point(_uniform(batch, 1, 1 - self.brightness, 1 + self.brightness), batch)
        tint = per_point(_uniform(batch, 3, -self.tint, self.tint), batch)
        return {**batch, "color": (batch["color"] * gain + tint).clamp(0, 1)}


class Crop:
    """Keep the `count` points of each cloud that lie nearest to a random one, if possible one with a label."""

    def __init__(self, count: int) -> None:
        self.count = require_count("DM3DCrop's count", count)

    def __call__(self, batch: Batch) -> Batch:
        if max(batch["sizes"]) <= self.count:
            return batch
        coord, rows, first = batch["coord"], [], 0
        merit = torch.rand(len(coord), device=coord.device) + (batch["segment"] >= 0 if "segment" in batch else 0)
        for cloud, merits in zip(coord.split(batch["sizes"]), merit.split(batch["sizes"]), strict=True):
            squared = (cloud - cloud[merits.argmax()[None]]).square().sum(1)
            rows.append(first + squared.topk(min(self.count, len(cloud)), largest=False, sorted=False).indices)
            first += len(cloud)
        cropped = select_points(batch, torch.cat(rows))
        cropped.pop("points_per_cloud", None)
        offset = cloud_sizes(batch).clamp(max=self.count).cumsum(0)
        return {**cropped, "offset": offset, "sizes": tuple(map(len, rows))}


AUGMENTATIONS: dict[str, Callable[..., Callable[[Batch], Batch]]] = {
    "DM3DResample": Resample,
    "DM3DScale": Scale,
    "DM3DShift": Shift,
    "DM3DRotate": Rotate,
    "DM3DRandomOrientation": RandomOrientation,
    "DM3DFlip": Flip,
    "DM3DColorJitter": ColorJitter,
    "DM3DCrop": Crop,
    **SCENE_AUGMENTATIONS,
}


class Augmentation:
    """A config's `augment` list, for batches from `to_device`. The vectors inside `feat` follow suit."""

    def __init__(self, configs: Configs, feat_keys: Sequence[str] = ()) -> None:
        self.steps = [choose(AUGMENTATIONS, config, "augmentation") for config in configs]
        self.feat_keys = feat_keys

    def __call__(self, batch: Batch) -> Batch:
        return apply_steps(self.steps, batch, self.feat_keys) if self.steps else batch


def apply_steps(steps: Sequence[Callable[[Batch], Batch]], batch: Batch, feat_keys: Sequence[str]) -> Batch:
    """`feat_keys` names the fields that `feat` is made of."""

    def fields_of(batch: Batch) -> list[tuple[str, torch.Tensor]]:
        widths = list(map(feature_width, feat_keys))
        return list(zip(feat_keys, batch["feat"].split(widths, dim=1), strict=True)) if feat_keys else []

    batch = {**batch, **{key: old for key, old in fields_of(batch) if key in ("normal", "color")}}
    for step in steps:
        batch = step(batch)
    if feat_keys:
        batch["feat"] = torch.cat([batch[key] if key in VECTOR_KEYS else old for key, old in fields_of(batch)], 1)
    return batch
