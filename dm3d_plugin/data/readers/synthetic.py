"""Generated shapes with labelled parts, for the demo and the tests. Scores on them say nothing about real data."""

import zlib
from pathlib import Path

import numpy as np

from ...building import require_count
from ..batch import Sample
from .base import Reader

CATEGORY_PARTS = {"Table": range(0, 2), "Lamp": range(2, 5), "Rocket": range(5, 8), "Mug": range(8, 10)}


class SyntheticParts(Reader):
    """`count` tables, lamps, rockets and mugs of about `points` points, with y up. Each split has its own shapes."""

    def __init__(self, split: str = "train", count: int = 64, points: int = 1024) -> None:
        self.split = split
        self.points = require_count("points", points, least=32)
        self.names = [f"synthetic_{split}_{index}" for index in range(require_count("count", count))]
        self.settings = {"split": split, "count": count, "points": points}

    def files(self) -> list[Path]:
        return [Path(__file__)]

    def read(self, index: int) -> Sample:
        rng = np.random.default_rng([zlib.crc32(self.split.encode()), index])
        token = index % len(CATEGORY_PARTS)
        parts = (_table, _lamp, _rocket, _mug)[token](rng, int(self.points * rng.uniform(0.9, 1.1)))
        segment = np.repeat(list(CATEGORY_PARTS.values())[token], [len(part) for part in parts])
        order = rng.permutation(len(segment))
        coord = np.concatenate(parts)[order] + rng.normal(0, 0.005, (len(order), 3))
        return {"coord": coord, "segment": segment[order], "cls_token": np.array([token])}


def _tube(rng: np.random.Generator, n: int, heights: tuple[float, float], radii: tuple[float, float]) -> np.ndarray:
    """A cylinder, cone or disc about the y axis."""
    along, angle = rng.random(n), rng.uniform(0, 2 * np.pi, n)
    radius = np.interp(along, (0, 1), radii)
    return np.stack([radius * np.cos(angle), np.interp(along, (0, 1), heights), radius * np.sin(angle)], axis=1)


def _table(rng: np.random.Generator, n: int) -> list[np.ndarray]:
    width, height, depth = rng.uniform((0.6, 0.6, 0.4), (1.0, 1.1, 0.7))
    top = rng.uniform((-width, height, -depth), (width, height + 0.05, depth), (n * 3 // 5, 3))
    legs = _tube(rng, n - len(top), (0, height), (0.04, 0.04))
    return [top, legs + rng.choice((-0.85, 0.85), legs.shape) * (width, 0, depth)]


def _lamp(rng: np.random.Generator, n: int) -> list[np.ndarray]:
    foot, height, shade, radius = rng.uniform((0.25, 0.7, 0.3, 0.35), (0.45, 1.4, 0.6, 0.6))
    return [
        _tube(rng, n // 4, (0, 0.06), (foot, 0.03)),
        _tube(rng, n // 5, (0.06, height), (0.03, 0.03)),
        _tube(rng, n * 11 // 20, (height, height + shade), (radius, radius / 2)),
    ]


def _rocket(rng: np.random.Generator, n: int) -> list[np.ndarray]:
    radius, length, nose, span = rng.uniform((0.13, 1.0, 0.35, 0.25), (0.22, 1.7, 0.6, 0.45))
    outward, upward = np.sort(rng.random((2, n // 4)), axis=0)
    angle = rng.integers(4, size=n // 4) * np.pi / 2
    reach = radius + span * outward
    return [
        _tube(rng, n * 11 // 20, (0, length), (radius, radius)),
        _tube(rng, n // 5, (length, length + nose), (radius, 0)),
        np.stack([reach * np.cos(angle), 0.5 * (1 - upward), reach * np.sin(angle)], axis=1),
    ]


def _mug(rng: np.random.Generator, n: int) -> list[np.ndarray]:
    radius, height, grip = rng.uniform((0.35, 0.8, 0.25), (0.55, 1.2, 0.35))
    wall, bottom = _tube(rng, n * 7 // 10, (0, height), (radius, radius)), _tube(rng, n // 8, (0, 0), (radius, 0))
    angle = rng.uniform(-np.pi / 2, np.pi / 2, n // 6)
    handle = np.stack([radius + grip * np.cos(angle), height / 2 + grip * np.sin(angle), 0 * angle], axis=1)
    return [np.concatenate([wall, bottom]), handle + rng.normal(0, 0.02, handle.shape)]
