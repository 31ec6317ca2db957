"""Seeded corruptions of objects, after ModelNet-C (Ren et al. 2022), to measure how robust a model is."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from ..data.batch import feature_width, select_points

CLUSTERS, CLUSTER_WIDTH = 4, 0.1

Fields = dict[str, Tensor]  # a cloud's coord, features and labels; its points fill about the unit sphere
Random = np.random.Generator


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).float()


def _transformed(cloud: Fields, matrix: Tensor) -> Fields:
    normal = {"normal": F.normalize(cloud["normal"] @ matrix.inverse().T)} if "normal" in cloud else {}
    return {**cloud, "coord": cloud["coord"] @ matrix, **normal}


def rotate(cloud: Fields, degrees: float, random: Random) -> Fields:
    """About a random axis."""
    axis = F.normalize(_tensor(random.normal(size=3)), dim=0) * math.radians(degrees)
    return _transformed(cloud, torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3), axis.expand(3, 3))))


def jitter(cloud: Fields, deviation: float, random: Random) -> Fields:
    return {**cloud, "coord": cloud["coord"] + _tensor(random.normal(0, deviation, cloud["coord"].shape))}


def scale(cloud: Fields, most: float, random: Random) -> Fields:
    """Each axis by a factor between 1 / `most` and `most`. The cloud keeps its radius."""
    factors, coord = _tensor(most ** random.uniform(-1, 1, 3)), cloud["coord"]
    kept = coord.norm(dim=1).max() / (coord * factors).norm(dim=1).max()
    return _transformed(cloud, torch.diag(factors * kept.nan_to_num(1.0)))


def _without_lowest(cloud: Fields, merit: Tensor, fraction: float) -> Fields:
    return select_points(cloud, merit.argsort()[int(fraction * len(merit)) :].sort().values)


def drop_scattered(cloud: Fields, fraction: float, random: Random) -> Fields:
    return _without_lowest(cloud, _tensor(random.random(len(cloud["coord"]))), fraction)


def drop_clusters(cloud: Fields, fraction: float, random: Random) -> Fields:
    centres = cloud["coord"][random.integers(len(cloud["coord"]), size=CLUSTERS)]
    return _without_lowest(cloud, torch.cdist(cloud["coord"], centres).amin(1), fraction)


def _with_points(cloud: Fields, coord: Tensor, random: Random) -> Fields:
    """The new points lie at random places in the order, have the features of random others, and have no label."""
    added = {**select_points(cloud, random.integers(len(cloud["coord"]), size=len(coord))), "coord": coord}
    if "segment" in added:
        added["segment"] = torch.full_like(added["segment"], -1)
    places = np.r_[np.arange(len(cloud["coord"])), random.uniform(0, len(cloud["coord"]), len(coord))].argsort()
    return {key: torch.cat([cloud[key], added[key]])[places] for key in cloud}


def add_scattered(cloud: Fields, fraction: float, random: Random) -> Fields:
    """Evenly over the unit ball."""
    count = round(fraction * len(cloud["coord"]))
    directions = F.normalize(_tensor(random.normal(size=(count, 3))))
    return _with_points(cloud, directions * _tensor(random.random((count, 1)) ** (1 / 3)), random)


def add_clusters(cloud: Fields, fraction: float, random: Random) -> Fields:
    """Around some of the cloud's points."""
    count, centres = round(fraction * len(cloud["coord"])), random.integers(len(cloud["coord"]), size=CLUSTERS)
    around = cloud["coord"][random.choice(centres, count)]
    return _with_points(cloud, around + _tensor(random.normal(0, CLUSTER_WIDTH, (count, 3))), random)


def shuffle(cloud: Fields, _: float, random: Random) -> Fields:
    return select_points(cloud, random.permutation(len(cloud["coord"])))


# Each corruption, and its strengths.
CORRUPTIONS: dict[str, tuple[Callable[[Fields, float, Random], Fields], tuple[float, ...]]] = {
    "rotate": (rotate, (10, 20, 30)),
    "jitter": (jitter, (0.01, 0.03, 0.05)),
    "scale": (scale, (1.3, 1.6, 2)),
    "drop_scattered": (drop_scattered, (0.25, 0.5, 0.75)),
    "drop_clusters": (drop_clusters, (0.1, 0.3, 0.5)),
    "add_scattered": (add_scattered, (0.01, 0.03, 0.05)),
    "add_clusters": (add_clusters, (0.1, 0.3, 0.5)),
    "shuffle": (shuffle, (1,)),
}


class Corrupted(Dataset):
    """A data set's samples after one corruption. Each depends only on the seed and its index.

    Args:
        name: a key of `CORRUPTIONS`.
        feat_keys: the fields inside `feat`, whose coordinates and normals change too.
    """

    def __init__(self, dataset: Any, name: str, strength: float, seed: int, feat_keys: Sequence[str]) -> None:
        self.dataset, self.name, self.strength, self.seed, self.feat_keys = dataset, name, strength, seed, feat_keys

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.dataset[index]
        features = sample["feat"].split(list(map(feature_width, self.feat_keys)), 1) if self.feat_keys else ()
        cloud = dict(zip(self.feat_keys, features, strict=True))
        cloud |= {key: sample[key] for key in ("coord", "segment") if key in sample}
        cloud = CORRUPTIONS[self.name][0](cloud, self.strength, np.random.default_rng([self.seed, index]))
        feat = {"feat": torch.cat([cloud[key] for key in self.feat_keys], 1)} if self.feat_keys else {}
        return {**sample, **{key: cloud[key] for key in ("coord", "segment") if key in cloud}, **feat}
