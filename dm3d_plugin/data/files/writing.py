"""Writing a cloud with one label for each of its points."""

import os
from pathlib import Path

import numpy as np

from dm3d_plugin.atomic import atomic_path
from dm3d_plugin.data.files.cloud import UNLABELLED, Cloud
from dm3d_plugin.data.files.las import LAS_SUFFIXES, write_las
from dm3d_plugin.data.files.ply import write_ply
from dm3d_plugin.errors import InputError


def labelled_suffix(cloud: Cloud) -> str:
    """The extension that keeps most of the cloud's file: its own for LAS and LAZ, otherwise `.ply`."""
    suffix = cloud.source.suffix.lower() if cloud.source else ""
    return suffix if suffix in LAS_SUFFIXES else ".ply"


def write_labelled(
    path: str | os.PathLike[str],
    cloud: Cloud,
    labels: np.ndarray,  # [N] integers, one for every row of the cloud
    colors: np.ndarray,  # [N, 3] uint8
) -> str:
    """Write the labels, in the format that the extension names, and return the name of the field that holds them.

    PLY holds the coordinates, `colors`, the labels and a mesh's faces. LAS and LAZ hold all that the cloud's own file
    does, its colours included, and the labels. Rows without a position get `UNLABELLED`.
    """
    path = Path(path)
    if labels.shape != (len(cloud),) or labels.dtype.kind not in "iu":
        raise ValueError(f"labels must be {len(cloud)} integers, not {labels.dtype} of shape {labels.shape}")
    if colors.shape != (len(cloud), 3) or colors.dtype != np.uint8:
        raise ValueError(f"colors must be uint8 of shape ({len(cloud)}, 3), not {colors.dtype} of shape {colors.shape}")
    allowed = (".ply", *LAS_SUFFIXES) if labelled_suffix(cloud) in LAS_SUFFIXES else (".ply",)
    if path.suffix.lower() not in allowed:
        raise InputError(f"{path}: this cloud's labels can be written as {', '.join(allowed)}")
    if cloud.source and cloud.source.exists() and path.exists() and path.samefile(cloud.source):
        raise InputError(f"{path}: this is the input file, which is never overwritten")
    labels = np.where(cloud.finite, labels.astype(np.int32), np.int32(UNLABELLED))
    try:
        with atomic_path(path) as temporary:
            if cloud.source and path.suffix.lower() in LAS_SUFFIXES:
                return write_las(temporary, cloud.source, labels)
            names = ["x", "y", "z", "red", "green", "blue", "label"]
            write_ply(
                temporary, dict(zip(names, [*_narrowed(cloud.coord).T, *colors.T, labels], strict=True)), cloud.faces
            )
            return "label"
    except OSError as error:
        raise InputError(f"{path}: it cannot be written: {error.strerror or error}") from error


def _narrowed(coord: np.ndarray) -> np.ndarray:
    """float32, which every viewer reads, where that loses nothing."""
    with np.errstate(over="ignore"):
        single = coord.astype(np.float32)
    return single if np.array_equal(single, coord, equal_nan=True) else coord.astype(np.float64, copy=False)
