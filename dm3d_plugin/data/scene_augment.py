"""Augmentation of scenes whose z points up. Each takes a batch from `to_device`, and never waits for the device."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..building import require_count
from ..errors import InputError
from .batch import Batch, cloud_sizes, per_point, select_points

ROOM_WIDTH, STOREY_HEIGHTS, LARGEST_STEP = 12.0, (2.4, 4.0), 2.5  # in metres


def _require_fraction(name: str, value: float) -> float:
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise InputError(f"{name} must be from 0 to 1, not {value!r}.")
    return value


def _uniform(low: float, high: float) -> float:
    """A number on the host, for choices that decide a shape."""
    return low + (high - low) * torch.rand(()).item()


def _resized(batch: Batch, sizes: Sequence[int], offset: Tensor) -> Batch:
    kept = {key: value for key, value in batch.items() if key != "points_per_cloud"}
    return {**kept, "offset": offset, "sizes": tuple(sizes)}


class SceneCrop:
    """Keep an upright cylinder of each scene, and move its centre to the origin.

    Args:
        count: the most points to keep.
        balance: the centre is a labelled point, drawn with its class's size to the power `-balance` as its weight.
        thinning: up to this fraction of the points is first dropped at random, as by a sparser scanner.
    """

    def __init__(self, count: int, balance: float = 0.5, thinning: float = 0.6) -> None:
        self.count = require_count("DM3DSceneCrop's count", count)
        self.balance = _require_fraction("DM3DSceneCrop's balance", balance)
        self.thinning = _require_fraction("DM3DSceneCrop's thinning", thinning)

    def __call__(self, batch: Batch) -> Batch:
        labels = batch["segment"] if "segment" in batch else batch["offset"].new_zeros(len(batch["coord"]))
        rows, centres, first = [], [], 0
        for coord, segment in zip(batch["coord"].split(batch["sizes"]), labels.split(batch["sizes"]), strict=True):
            centre = self._draw_centre(segment)
            centres.append(coord[centre])
            rows.append(first + self._rows_around(coord, centre))
            first += len(coord)
        sizes = [len(each) for each in rows]
        offset = torch.tensor(sizes).cumsum(0).to(labels.device, non_blocking=True)
        cropped = _resized(select_points(batch, torch.cat(rows)), sizes, offset)
        return {**cropped, "coord": cropped["coord"] - per_point(torch.cat(centres), cropped)}

    def _draw_centre(self, labels: Tensor) -> Tensor:
        """[1] a row. The classes' sizes are estimated from at most some thousands of points."""
        rows = torch.randint(len(labels), (min(len(labels), 8192),), device=labels.device)
        drawn, order = labels[rows].sort()
        sizes = torch.searchsorted(drawn, drawn, right=True) - torch.searchsorted(drawn, drawn)
        weights = torch.where(drawn >= 0, sizes.float() ** -self.balance, 1e-20)
        return rows[order[(weights / torch.empty_like(weights).exponential_()).argmax()[None]]]

    def _rows_around(self, coord: Tensor, centre: Tensor) -> Tensor:
        kept = 1 - _uniform(0, self.thinning)
        x, y, _ = (coord - coord[centre]).unbind(1)
        reach = min(len(coord), math.ceil(self.count / kept))
        near = (x * x + y * y).topk(reach, largest=False, sorted=False).indices
        return near[torch.randperm(reach, device=coord.device)[: min(self.count, math.ceil(reach * kept))]]


class Terrain:
    """Tilt and bend the ground under each scene, so that walls and trees stay upright. It works at any scale.

    Args:
        slope: the standard deviation of the gradient along x and along y.
        bend: that of a wave's height, as a fraction of the scene's radius.
        probability: the fraction of the scenes that are changed.
    """

    def __init__(self, slope: float = 0.15, bend: float = 0.06, probability: float = 1.0) -> None:
        self.slope, self.bend = abs(slope), abs(bend)
        self.probability = _require_fraction("DM3DTerrain's probability", probability)

    def __call__(self, batch: Batch) -> Batch:
        coords, gradients = zip(*map(self._deform, batch["coord"].split(batch["sizes"])), strict=True)
        deformed = {**batch, "coord": torch.cat(coords)}
        if "normal" in batch:
            normal = batch["normal"]
            deformed["normal"] = F.normalize(normal - F.pad(torch.cat(gradients) * normal[:, 2:], (0, 1)), dim=1)
        return deformed

    def _deform(self, coord: Tensor) -> tuple[Tensor, Tensor]:
        """The new points [n, 3], and the gradient [n, 2] of what was added to their z."""
        strength = float(_uniform(0, 1) < self.probability)
        xy = coord[:, :2] - coord[:, :2].mean(0)
        radius = (2 * xy.square().sum(1).mean()).sqrt().clamp(min=1e-12)
        slope, frequency, (height, phase) = coord.new_empty(3, 2).normal_()
        slope, frequency = strength * self.slope * slope, 1.6 * frequency / radius
        height, angle = strength * self.bend * radius * height, (xy * frequency).sum(1) + math.pi * phase
        rise = (xy * slope).sum(1) + height * angle.sin()
        return coord + F.pad(rise[:, None], (2, 0)), slope + height * angle.cos()[:, None] * frequency


class Storeys:
    """Join pairs of rooms into one scene: the second goes a storey above the first, or beside it on another level.

    The levels differ by up to 2.5 m. A pair that is wider than 12 m is only set far apart, so outdoor scenes keep their
    one ground.

    Args:
        probability: the fraction of the pairs that are joined.
    """

    def __init__(self, probability: float = 0.3) -> None:
        self.probability = _require_fraction("DM3DStoreys' probability", probability)

    def __call__(self, batch: Batch) -> Batch:
        clouds, ends = list(batch["coord"].split(batch["sizes"])), list(range(len(batch["sizes"])))
        for second in range(1, len(clouds), 2):
            if _uniform(0, 1) < self.probability:
                clouds[second] = clouds[second] + self._shift(clouds[second - 1], clouds[second])
                ends.remove(second - 1)
        sizes = [sum(batch["sizes"][start + 1 : end + 1]) for start, end in zip([-1, *ends], ends, strict=False)]
        offset = torch.stack([batch["offset"][end] for end in ends])
        return _resized({**batch, "coord": torch.cat(clouds)}, sizes, offset)

    def _shift(self, first: Tensor, second: Tensor) -> Tensor:
        (low, high), (its_low, its_high) = first.aminmax(dim=0), second.aminmax(dim=0)
        extent = torch.maximum(high - low, its_high - its_low)
        aligned = torch.cat([(low + high - its_low - its_high)[:2] / 2, (low - its_low)[2:]])
        x, _, z = torch.eye(3, device=first.device)
        beside = x * (high - its_low - aligned)
        if _uniform(0, 1) < 0.5:
            indoors = z * ((high - low)[2] + 0.1).clamp(min=_uniform(*STOREY_HEIGHTS))
        else:
            indoors = beside * _uniform(0.8, 1) + z * _uniform(-LARGEST_STEP, LARGEST_STEP)
        is_room = (extent[:2].max() < ROOM_WIDTH) & (extent[2] < 1.5 * STOREY_HEIGHTS[1])
        return aligned + torch.where(is_room, indoors, beside + x * extent.max())


class ColorDrop:
    """Turn the fraction `probability` of the scenes grey, so that the model also learns from shape alone."""

    def __init__(self, probability: float = 0.2) -> None:
        self.probability = _require_fraction("DM3DColorDrop's probability", probability)

    def __call__(self, batch: Batch) -> Batch:
        if "color" not in batch:
            return batch
        is_dropped = torch.rand_like(cloud_sizes(batch)[:, None], dtype=torch.float32) < self.probability
        return {**batch, "color": batch["color"].masked_fill(per_point(is_dropped, batch), 0.5)}


SCENE_AUGMENTATIONS: dict[str, Callable[..., Callable[[Batch], Batch]]] = {
    "DM3DSceneCrop": SceneCrop,
    "DM3DTerrain": Terrain,
    "DM3DStoreys": Storeys,
    "DM3DColorDrop": ColorDrop,
}
