"""Transforms of single clouds. None is random: that is left to augment.py, which works on whole batches."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from ..building import choose, require_count
from ..errors import InputError
from ..ops import Packing, evenly_spaced, farthest_points
from .batch import LABEL_KEYS, ORIGIN_KEYS, POINT_KEYS, Batch, Sample, collate, select_points

Configs = Sequence[Mapping[str, Any]]
Fields = dict[str, torch.Tensor]  # one cloud's per-point fields


class Preprocessing:
    """A transform whose result can be cached. Data sets run those that lead their `transform` list only once."""

    def __call__(self, cloud: Sample) -> Sample:
        raise NotImplementedError

    def apply_all(self, clouds: list[Sample], device: torch.device) -> list[Sample]:
        return [self(cloud) for cloud in clouds]


class TensorPreprocessing(Preprocessing):
    """A step that is written on tensors. Training, prediction and an exported graph all run `on_tensors`."""

    def on_tensors(self, cloud: Fields) -> Fields:
        raise NotImplementedError

    def __call__(self, cloud: Sample) -> Sample:
        tensors = {key: torch.from_numpy(cloud[key].copy()) for key in POINT_KEYS if key in cloud}
        return {**cloud, **{key: value.numpy() for key, value in self.on_tensors(tensors).items()}}


class UnitSphere(TensorPreprocessing):
    """Move the centroid to the origin and the farthest point to distance 1.

    A cloud whose largest coordinate lies between the two bounds `unless_within` stays as it is.
    """

    def __init__(self, unless_within: Sequence[float] = ()) -> None:
        self.unless_within = unless_within

    def on_tensors(self, cloud: Fields) -> Fields:
        given = cloud["coord"].double()  # map coordinates lose their detail in float32
        coord = given - given.sum(0) / given.shape[0]
        radius = (coord * coord).sum(1).amax(0).sqrt()
        coord = coord / torch.where(radius > 0, radius, 1.0)
        if self.unless_within:
            (low, high), reach = self.unless_within, given.abs().max()
            coord = torch.where((reach >= low) & (reach <= high), given, coord)
        return {**cloud, "coord": coord.float()}


class FixedCount(TensorPreprocessing):
    """Give exactly `count` points: the farthest of a larger cloud, or a smaller one's, repeated."""

    def __init__(self, count: int) -> None:
        self.count = require_count("DM3DFixedCount's count", count)

    def on_tensors(self, cloud: Fields) -> Fields:
        packing = Packing.uniform(1, cloud["coord"].shape[0], cloud["coord"].device)
        farthest, repeated = farthest_points(cloud["coord"], packing, self.count), evenly_spaced(packing, self.count)
        return select_points(cloud, torch.where(packing.offset > self.count, farthest[0], repeated[0]))


class FarthestPoints(Preprocessing):
    """Keep `count` points, by farthest point sampling from the first. A cloud with no more than that stays whole."""

    def __init__(self, count: int) -> None:
        self.count = require_count("DM3DFarthestPoints' count", count)

    def __call__(self, cloud: Sample) -> Sample:
        return self.apply_all([cloud], torch.device("cpu"))[0]

    def apply_all(self, clouds: list[Sample], device: torch.device) -> list[Sample]:
        large = [index for index, cloud in enumerate(clouds) if len(cloud["coord"]) > self.count]
        if not large:
            return clouds
        coords = [clouds[index]["coord"] for index in large]
        sizes = [len(coord) for coord in coords]
        packed = torch.from_numpy(np.concatenate(coords, dtype=np.float32)).to(device)
        chosen = farthest_points(packed, Packing.from_sizes(sizes, device), self.count).cpu().numpy()
        sampled = list(clouds)
        for index, rows, start in zip(large, chosen, np.cumsum([0, *sizes[:-1]]), strict=True):
            sampled[index] = select_points(clouds[index], rows - start)
        return sampled


class CenterShift(TensorPreprocessing):
    """As Pointcept's: move the middle of the bounds to x = y = 0 and, with `apply_z`, the lowest point to z = 0."""

    def __init__(self, apply_z: bool = True) -> None:
        self.apply_z = apply_z

    def on_tensors(self, cloud: Fields) -> Fields:
        lowest, highest = cloud["coord"].amin(0), cloud["coord"].amax(0)
        origin = torch.cat([(lowest + highest)[:2] / 2, lowest[2:] * float(self.apply_z)])
        return {**cloud, "coord": (cloud["coord"] - origin).float()}


class Height(TensorPreprocessing):
    """Add the feature `height`: z above the level that 1% of the points lie below, which strays hardly move.

    It fails on slopes, so prefer the scene backbone's `heights`.
    """

    def on_tensors(self, cloud: Fields) -> Fields:
        z = cloud["coord"][:, 2]
        rank = torch.full((1,), z.shape[0] - 1).double() / 100
        low, high = z.sort(stable=True).values[torch.cat([rank.floor(), rank.ceil()]).long()].unbind()
        return {**cloud, "height": (z - (low + (high - low) * (rank - rank.floor()).to(z.dtype))).float()[:, None]}


class NormalizeColor(TensorPreprocessing):
    """As Pointcept's: colour from 0..255 to 0..1."""

    def on_tensors(self, cloud: Fields) -> Fields:
        return {**cloud, "color": cloud["color"].float() / 255} if "color" in cloud else cloud


class GridSample(Preprocessing):
    """Keep the first point in each of the cells that Pointcept's GridSample uses; it draws one at random.

    `return_inverse` adds the kept row of each original point, `inverse`, and their labels, `origin_segment`. Use it
    for scoring, so that every original point counts.
    """

    def __init__(self, grid_size: float, return_grid_coord: bool = False, return_inverse: bool = False) -> None:
        if not grid_size > 0:
            raise InputError(f"DM3DGridSample's grid_size must be positive, not {grid_size!r}.")
        self.grid_size, self.return_grid_coord, self.return_inverse = grid_size, return_grid_coord, return_inverse

    def __call__(self, cloud: Sample) -> Sample:
        cells = np.floor(np.ascontiguousarray(cloud["coord"].T, np.float64) / self.grid_size).T  # fast along an axis
        cells -= cells.min(axis=0)
        shape = cells.max(axis=0) + 1
        if np.log2(shape).sum() > 62:
            raise InputError(
                f"{cloud.get('name', 'The scene')} spans {shape.max() * self.grid_size:.3g} units, too many for cells "
                f"of {self.grid_size}. Check its unit and its stray points."
            )
        cells = cells.astype(np.int64)
        keys = np.ravel_multi_index(tuple(cells.T), [int(length) for length in shape])
        rows, inverse = _first_of_each(keys)
        sampled = select_points({**cloud, "grid_coord": cells} if self.return_grid_coord else cloud, rows)
        if self.return_inverse:
            sampled["inverse"] = inverse
            if "segment" in cloud:
                sampled["origin_segment"] = cloud["segment"]
        return sampled


def _first_of_each(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The index and the inverse of `np.unique`, without its stable sort, which is several times slower."""
    distinct, inverse = np.unique(keys, return_inverse=True)
    rows = np.full(len(distinct), len(keys))
    np.minimum.at(rows, inverse, np.arange(len(keys)))
    return rows, inverse


class Collect:
    """Make the model's input: `coord`, `offset`, the labels, the name, other `keys`, and `feat` from `feat_keys`.

    It stands in for Pointcept's ToTensor and Collect, the second of which loops over every point in Python.
    """

    def __init__(self, keys: Sequence[str] = (), feat_keys: Sequence[str] = ()) -> None:
        self.keys = ("coord", *keys)
        self.feat_keys = tuple(feat_keys)

    def __call__(self, cloud: Mapping[str, Any]) -> dict[str, Any]:
        for key in (*self.keys, *self.feat_keys):
            if key not in cloud:
                raise InputError(f"The model needs each point's {key}, but {cloud.get('name', 'the cloud')} has none.")
        sample = {
            key: _to_tensor(cloud[key]) for key in (*self.keys, *LABEL_KEYS, *ORIGIN_KEYS, "name") if key in cloud
        }
        size = len(sample["coord"])
        if self.feat_keys:
            sample["feat"] = torch.cat([_to_tensor(cloud[key]).float().reshape(size, -1) for key in self.feat_keys], 1)
        sample["offset"] = torch.from_numpy(np.array([size], np.int64))
        return sample


def _to_tensor(value: Any) -> Any:
    if isinstance(value, str | torch.Tensor):
        return value
    array = np.atleast_1d(value)
    return torch.from_numpy(np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int64))


PREPROCESSING: dict[str, type[Preprocessing]] = {
    "DM3DUnitSphere": UnitSphere,
    "DM3DFarthestPoints": FarthestPoints,
    "DM3DFixedCount": FixedCount,
    "DM3DCenterShift": CenterShift,
    "DM3DHeight": Height,
    "DM3DNormalizeColor": NormalizeColor,
    "DM3DGridSample": GridSample,
}
TRANSFORMS: dict[str, Callable[..., Callable[[Any], Any]]] = {**PREPROCESSING, "DM3DCollect": Collect}


def split_cacheable(configs: Configs | None) -> tuple[Configs, Configs]:
    """The leading preprocessing steps of a `transform` list, and the steps after them."""
    configs = list(configs or ())
    # The cache holds one row for each point that is kept, and so no `inverse`.
    leading = list(
        takewhile(lambda step: step.get("type") in PREPROCESSING and not step.get("return_inverse"), configs)
    )
    return leading, configs[len(leading) :]


def feature_keys(configs: Configs | None) -> Sequence[str]:
    """The fields that a `transform` list joins into `feat`."""
    return next((config["feat_keys"] for config in configs or () if "feat_keys" in config), ())


def preprocess(clouds: list[Sample], configs: Configs, device: torch.device) -> list[Sample]:
    """Apply preprocessing steps to many clouds at once. `device` does the heavy ones; the results are NumPy's."""
    for config in configs:
        clouds = choose(PREPROCESSING, config, "transform").apply_all(clouds, device)
    return clouds


def prepare_batch(clouds: list[Sample], preprocessing: Configs, device: torch.device) -> Batch:
    """Turn raw, finite clouds into a host batch, by the `preprocessing` stored with a model's weights."""
    leading, rest = split_cacheable(preprocessing)
    clouds = preprocess(clouds, leading, device)
    for config in rest or [{"type": "DM3DCollect"}]:
        clouds = list(map(choose(TRANSFORMS, config, "transform"), clouds))
    return collate(clouds)
