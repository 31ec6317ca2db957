"""From the points of a user's file to the arrays that transforms take, in the same way for training and prediction."""

from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from . import batch, files
from .files.surface import surface_area

AXES = ("x", "y", "z")
OBJECT_POINTS = 16_384  # The most that a model sees of one object. Its tokens are made from far fewer.
SAMPLES_PER_CELL, MOST_SAMPLES = 2, 20_000_000  # of a scene that is a mesh
FEATURES = {
    "color": "colour (red, green and blue)",
    "normal": "normal (nx, ny and nz)",
    "strength": "intensity (a field `intensity` or `strength`)",
}


def object_points(cloud: files.Cloud) -> files.Cloud:
    """The finite points or a mesh's samples, at most `OBJECT_POINTS` and in order.

    They are drawn with a fixed seed: even steps would echo a scanner's rows.
    """
    points = files.model_points(cloud)
    if len(points) <= OBJECT_POINTS:
        return points
    return points.take(np.sort(np.random.default_rng(0).choice(len(points), OBJECT_POINTS, replace=False)))


def scene_points(cloud: files.Cloud, grid_size: float) -> files.Cloud:
    """The finite points, or samples of a mesh that leave few of the grid's cells on its surface empty."""
    if cloud.faces is None:
        return files.model_points(cloud)
    samples = SAMPLES_PER_CELL * surface_area(cloud) / grid_size**2
    if samples > MOST_SAMPLES:
        raise InputError(
            f"{cloud.source or 'The mesh'}: its surface takes {samples:,.0f} samples at the model's grid of "
            f"{grid_size:g}, and the limit is {MOST_SAMPLES:,}. Is it in metres? If so, split it."
        )
    return files.model_points(cloud, max(len(cloud), int(samples)))


def feature(points: files.Cloud, key: str) -> np.ndarray | None:
    """One of `FEATURES` as Pointcept's data sets hold it: colour from 0 to 255, and strength [N, 1] from 0 to 1."""
    if key != "strength":
        values = getattr(points, key)
        return None if values is None else values.astype(np.float32)
    for name in ("strength", "intensity", "reflectance", "remission"):
        if points.has_field(name) and points.field(name).dtype.kind in "iuf":
            values = np.nan_to_num(points.field(name).astype(np.float32), posinf=0, neginf=0)
            full_scale = next((scale for scale in (1, 255) if values.max() <= scale), 65_535)
            return values[:, None] / np.float32(full_scale)
    return None


def as_sample(points: files.Cloud, keys: Sequence[str]) -> batch.Sample:
    """The coordinates, still in float64, and those of `keys` that are `FEATURES`."""
    found = {key: feature(points, key) for key in keys if key in FEATURES}
    if missing := [FEATURES[key] for key, values in found.items() if values is None]:
        raise InputError(
            f"{points.source or 'The cloud'}: the model needs each point's {' and '.join(missing)}, which it lacks. "
            f"Its fields: {', '.join(points.fields) or 'x, y, z'}"
        )
    return {"coord": points.coord, **{key: values for key, values in found.items() if values is not None}}


def turned(vectors: np.ndarray, up: str | None, new_up: str | None) -> np.ndarray:
    """[N, 3] after the quarter turn that takes the axis `up` to `new_up`. It neither mirrors nor rounds."""
    if up is None or new_up is None or up == new_up:
        return vectors
    old, new = AXES.index(up), AXES.index(new_up)
    result = vectors.copy()
    result[:, new], result[:, old] = vectors[:, old], -vectors[:, new]
    return result


def turned_sample(sample: batch.Sample, up: str | None, new_up: str | None) -> batch.Sample:
    return {key: turned(value, up, new_up) if key in ("coord", "normal") else value for key, value in sample.items()}
