"""From the points of a user's file to the arrays that transforms take, in the same way for training and prediction."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..errors import InputError
from . import batch, files
from .files.surface import surface_area
from .strays import find_strays

AXES = ("x", "y", "z")
OBJECT_POINTS = 16_384  # The most that a model sees of one object. Its tokens are made from far fewer.
SAMPLES_PER_CELL, MOST_SAMPLES = 2, 20_000_000  # of a scene that is a mesh
FEATURES = {
    "color": "colour (red, green and blue)",
    "normal": "normal (nx, ny and nz)",
    "strength": "intensity (a field `intensity` or `strength`)",
    "returns": "return numbers (the fields `return_number` and `number_of_returns`)",
}
STRENGTH_NAMES = ("strength", "intensity", "reflectance", "remission")
RETURN_NAMES = ("return_number", "number_of_returns")
BRIGHTEST = 2.0  # in full scales; a stronger intensity is cut off there


def object_points(cloud: files.Cloud) -> files.Cloud:
    """The finite points or a mesh's samples, without strays: at most `OBJECT_POINTS` and in order.

    They are drawn with a fixed seed: even steps would echo a scanner's rows.
    """
    points = files.model_points(cloud)
    if (strays := find_strays(torch.tensor(points.coord)).numpy()).any():
        points = points.take(~strays)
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


def raw_strength(points: files.Cloud) -> np.ndarray | None:
    """[N] float32 intensities, as the file holds them."""
    for name in STRENGTH_NAMES:
        if points.has_field(name) and points.field(name).dtype.kind in "iuf":
            return np.nan_to_num(points.field(name).astype(np.float32), posinf=0, neginf=0)
    return None


def typical_maximum(values: np.ndarray) -> float:
    """The largest value, once the highest thousandth is left out."""
    rank = max(0, len(values) - 2 - len(values) // 1000)
    return float(np.partition(values, rank)[rank])


def feature_scales(cloud: files.Cloud, recorded: Mapping[str, float]) -> dict[str, float]:
    """The scales for one whole file: those that training `recorded`, unless the file plainly has another range.

    Without a record, an intensity runs to 1, 255 or 65,535, by the bulk of the file's values.
    """
    values = raw_strength(cloud)
    if values is None:
        return {}
    top, scale = typical_maximum(values), recorded.get("strength")
    is_fraction = top <= 1 and bool((values % 1).any())
    if scale is None or is_fraction or np.median(values) > BRIGHTEST * scale:
        scale = next((full for full in (1, 255) if top <= full), 65_535)
    return {"strength": scale}


def feature(points: files.Cloud, key: str, scales: Mapping[str, float] | None = None) -> np.ndarray | None:
    """One of `FEATURES` as Pointcept's data sets hold it: colour from 0 to 255, and strength [N, 1] from 0 to 1."""
    if key == "strength":
        if (values := raw_strength(points)) is None:
            return None
        return np.minimum(values[:, None] / np.float32((scales or feature_scales(points, {}))[key]), BRIGHTEST)
    if key == "returns":
        if not all(map(points.has_field, RETURN_NAMES)):
            return None
        return (np.stack([points.field(name) for name in RETURN_NAMES], 1).astype(np.float32).clip(1, 5) - 1) / 2
    values = getattr(points, key)
    return None if values is None else values.astype(np.float32)


def as_sample(points: files.Cloud, keys: Sequence[str], scales: Mapping[str, float] | None = None) -> batch.Sample:
    """The coordinates, still in float64, and those of `keys` that are `FEATURES`. `scales` is from `feature_scales`."""
    found = {key: feature(points, key, scales) for key in keys if key in FEATURES}
    if missing := [FEATURES[key] for key, values in found.items() if values is None]:
        doubt = f"{points.color_doubt.rstrip('.')}. " if "color" in keys and points.color_doubt else ""
        raise InputError(
            f"{points.source or 'The cloud'}: the model needs each point's {' and '.join(missing)}, which it lacks. "
            f"{doubt}Its fields: {', '.join(points.fields) or 'x, y, z'}"
        )
    return {"coord": points.coord, **{key: values for key, values in found.items() if values is not None}}


def check_up(up: str | None, model_up: str | None) -> str | None:
    """Return `up`, if files with that up axis can be rotated to the model's."""
    if up is not None and up not in AXES:
        raise InputError(f"The up axis is x, y or z, not {up!r}.")
    if up is not None and model_up is None:
        raise InputError(
            "These weights do not record which axis was up in their training files, so nothing can be rotated to match."
            " Leave the up axis out and give files that stand as those did, or train with --options folder.up=AXIS."
        )
    return up


def rotate_up(vectors: np.ndarray, up: str | None, new_up: str | None) -> np.ndarray:
    """[N, 3] after the quarter turn that takes the axis `up` to `new_up`. It neither mirrors nor rounds."""
    if up is None or new_up is None or up == new_up:
        return vectors
    old, new = AXES.index(up), AXES.index(new_up)
    result = vectors.copy()
    result[:, new], result[:, old] = vectors[:, old], -vectors[:, new]
    return result


def rotate_sample_up(sample: batch.Sample, up: str | None, new_up: str | None) -> batch.Sample:
    return {key: rotate_up(value, up, new_up) if key in ("coord", "normal") else value for key, value in sample.items()}
