"""Transforms of single clouds. None is random: that is left to augment.py, which works on whole batches."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..ops import Packing, farthest_points
from .batch import LABEL_KEYS, Batch, Cloud, collate, select_points
from .builder import build_from, require_count

Configs = Sequence[Mapping[str, Any]]


class Preprocessing:
    """A transform whose result can be cached. Data sets run those that lead their `transform` list only once."""

    def __call__(self, cloud: Cloud) -> Cloud:
        raise NotImplementedError

    def apply_all(self, clouds: list[Cloud], device: torch.device) -> list[Cloud]:
        return [self(cloud) for cloud in clouds]


class UnitSphere(Preprocessing):
    """Move the centroid to the origin and the farthest point to distance 1."""

    def __call__(self, cloud: Cloud) -> Cloud:
        coord = cloud["coord"].astype(np.float64)  # map coordinates lose their detail in float32
        coord -= coord.mean(axis=0)
        radius = np.sqrt(np.einsum("nd,nd->n", coord, coord).max())
        return {**cloud, "coord": (coord / (radius or 1.0)).astype(np.float32)}


class FarthestPoints(Preprocessing):
    """Keep `count` points, by farthest point sampling from the first. A cloud with no more than that stays whole."""

    def __init__(self, count: int) -> None:
        self.count = require_count("DM3DFarthestPoints' count", count)

    def __call__(self, cloud: Cloud) -> Cloud:
        return self.apply_all([cloud], torch.device("cpu"))[0]

    def apply_all(self, clouds: list[Cloud], device: torch.device) -> list[Cloud]:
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
        sample = {key: _to_tensor(cloud[key]) for key in (*self.keys, *LABEL_KEYS, "name") if key in cloud}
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


PREPROCESSING: dict[str, type[Preprocessing]] = {"DM3DUnitSphere": UnitSphere, "DM3DFarthestPoints": FarthestPoints}
TRANSFORMS: dict[str, Callable[..., Callable[[Any], Any]]] = {**PREPROCESSING, "DM3DCollect": Collect}


def split_cacheable(configs: Configs | None) -> tuple[Configs, Configs]:
    """The leading preprocessing steps of a `transform` list, and the steps after them."""
    configs = list(configs or ())
    leading = list(takewhile(lambda config: config.get("type") in PREPROCESSING, configs))
    return leading, configs[len(leading) :]


def feature_keys(configs: Configs | None) -> Sequence[str]:
    """The fields that a `transform` list joins into `feat`."""
    return next((config["feat_keys"] for config in configs or () if "feat_keys" in config), ())


def preprocess(clouds: list[Cloud], configs: Configs, device: torch.device) -> list[Cloud]:
    """Apply preprocessing steps to many clouds at once. `device` does the heavy ones; the results are NumPy's."""
    for config in configs:
        clouds = build_from(PREPROCESSING, config, "transform").apply_all(clouds, device)
    return clouds


def prepare_batch(clouds: list[Cloud], preprocessing: Configs, device: torch.device) -> Batch:
    """Turn raw, finite clouds into a host batch, by the `preprocessing` stored with a model's weights."""
    leading, rest = split_cacheable(preprocessing)
    clouds = preprocess(clouds, leading, device)
    for config in rest or [{"type": "DM3DCollect"}]:
        clouds = list(map(build_from(TRANSFORMS, config, "transform"), clouds))
    return collate(clouds)
