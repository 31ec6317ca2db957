"""Seeded synthetic batches. They are surfaces, as real scans are, since pooling and sparse layers depend on that."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ..data.batch import Batch, collate
from ..data.readers.synthetic import SyntheticParts

# Rooms are drawn in units of their voxels. At 2 cm, walls are at most 2 m high and furniture 40 to 120 cm across.
WALL_HEIGHT, FURNITURE, ROUGHNESS = 100, (20, 60), 0.2
SAMPLES_PER_VOXEL = 2.0
ROOM_POINTS = {"cuda": 100_000, "cpu": 10_000}  # unless others are asked for


@dataclass(frozen=True)
class Inputs:
    """What a model reads."""

    kind: str  # "objects" or "rooms"
    grid_size: float
    features: int  # the width of `feat`
    classes: int

    def batch(self, points: int, size: int, labelled: bool) -> Batch:
        """`size` clouds of `points` points, each point in a voxel of its own, on the host."""
        return collate([self._sample(points, index, labelled) for index in range(size)])

    def _sample(self, points: int, index: int, labelled: bool) -> dict[str, torch.Tensor]:
        rng = np.random.default_rng(index)
        if self.kind == "rooms":
            coord, grid_size = _room(points, rng) * self.grid_size, self.grid_size
        else:
            coord, grid_size = _object(points, index, self.grid_size)
        cells = np.floor(coord / grid_size).astype(np.int64)
        sample = {
            "coord": coord.astype(np.float32),
            "grid_coord": cells - cells.min(0),
            "feat": rng.uniform(-1, 1, (points, self.features)).astype(np.float32),
            "cls_token": np.zeros(1, np.int64),
        }
        if labelled:
            sample |= {
                "category": rng.integers(self.classes, size=1),
                "segment": rng.integers(self.classes, size=points),
            }
        return {key: torch.from_numpy(value) for key, value in sample.items()}


def _one_per_voxel(coord: np.ndarray, grid_size: float) -> np.ndarray:
    """The first point of each voxel, in their given order."""
    cells = np.floor(coord / grid_size).astype(np.int64)
    cells -= cells.min(0)
    first = np.unique(np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1), return_index=True)[1]
    return coord[np.sort(first)]


def _object(points: int, index: int, grid_size: float) -> tuple[np.ndarray, float]:
    """A shape in the unit sphere, and its grid: finer than asked for if that has too few voxels."""
    coord = SyntheticParts(points=max(3 * points, 32)).read(index)["coord"]
    coord -= coord.mean(0)
    coord /= np.linalg.norm(coord, axis=1).max()
    while len(kept := _one_per_voxel(coord, grid_size)) < points:
        grid_size /= 2
    return kept[:points], grid_size


def _room(points: int, rng: np.random.Generator) -> np.ndarray:
    """[points, 3] in voxels, shuffled: a furnished room, cropped about its middle as Pointcept's SphereCrop does."""
    side = np.sqrt(points / 3) + 2
    while True:
        coord = np.concatenate(list(_furnished_room(side, rng)))
        angle = rng.uniform(0, np.pi)
        coord = coord @ np.array([[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
        coord = _one_per_voxel(coord + rng.normal(0, ROUGHNESS, coord.shape), 1)
        if len(coord) >= points:
            return coord[rng.permutation(np.linalg.norm(coord, axis=1).argsort()[:points])]
        side *= 1.05 * np.sqrt(points / len(coord))


def _furnished_room(side: float, rng: np.random.Generator) -> Iterator[np.ndarray]:
    yield from _open_box(np.array([side, side, min(WALL_HEIGHT, side / 2)]), 0, rng)
    for _ in range(int(side**2 / FURNITURE[1] ** 2 / 2)):
        size = rng.uniform(*FURNITURE, 3)
        place = np.append(rng.uniform(-0.5, 0.5, 2) * (side - size[:2]), 0)
        yield from (face + place for face in _open_box(size, 1, rng))


def _open_box(size: np.ndarray, level: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Points on the four sides of a box that stands on the origin, and on its bottom (`level` 0) or top (1)."""
    for axis, end in (0, 0), (0, 1), (1, 0), (1, 1), (2, level):
        face = rng.random((int(SAMPLES_PER_VOXEL * size.prod() / size[axis]), 3))
        face[:, axis] = end
        yield (face - (0.5, 0.5, 0)) * size
