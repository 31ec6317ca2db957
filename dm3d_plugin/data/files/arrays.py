"""NPY, NPZ and arrays in memory. Nothing is ever unpickled."""

import dataclasses
import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from dm3d_plugin.data.files.checks import check_complete, check_limit, decoding
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.columns import (
    COORD,
    as_color,
    as_normal,
    find_triple,
    named_cloud,
    numbered_fields,
    record_fields,
    unnamed_cloud,
)
from dm3d_plugin.errors import InputError

COORD_KEYS = ("coord", "coords", "points", "xyz", "pos", "positions", "vertices", "pc", "point_cloud", "pointcloud")
COLOR_KEYS = ("color", "colors", "colour", "colours", "rgb")
NORMAL_KEYS = ("normal", "normals")
MAX_COLUMNS = 32  # An array with more, and with fewer rows than this, holds a point in each column.
PICKLED = "holds pickled Python objects, which are never loaded. Save an array of numbers"


def cloud_from_array(array: np.ndarray) -> Cloud:
    """A cloud from an [N, C] or [C, N] array that starts with x, y and z, or from records with named fields."""
    array = np.asarray(array)
    if array.dtype.names:
        return named_cloud(record_fields(array.ravel()))
    if array.dtype.kind not in "iuf":
        raise InputError(f"the array holds {array.dtype}, not real numbers")
    table = array[0] if array.ndim == 3 and len(array) == 1 else array
    if table.ndim == 2 and 3 <= len(table) <= MAX_COLUMNS < table.shape[1]:
        table = table.T
    if table.ndim != 2 or not 3 <= table.shape[1] <= max(len(table), MAX_COLUMNS):
        raise InputError(f"the array has shape {list(array.shape)}, but one cloud is [points, 3 or more]")
    check_limit(len(table))
    return unnamed_cloud(numbered_fields(table.astype(table.dtype.newbyteorder("="), copy=False)), ["1", "2", "3"])


def read_npy(path: Path) -> Cloud:
    return cloud_from_array(load_npy(path))


def load_npy(path: Path) -> np.ndarray:
    with path.open("rb") as stream, decoding("NPY"):
        array = _read_array(stream, path.stat().st_size)
    if array is None:
        raise InputError(f"it {PICKLED}")
    return array


def read_npz(path: Path) -> Cloud:
    loaded = {}
    with decoding("NPZ"), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as stream:
                    loaded[member.filename.removesuffix(".npy")] = _read_array(stream, member.file_size)
    arrays = {name: array for name, array in loaded.items() if array is not None}
    keys = {name.lower(): name for name in arrays}
    tables = [name for name, array in arrays.items() if array.dtype.names or array.ndim > 1 and min(array.shape) >= 3]
    key = next((keys[key] for key in COORD_KEYS if key in keys), None)
    axes = find_triple(arrays, COORD)
    if key is None and axes and len({arrays[axis].shape for axis in axes}) == 1:
        cloud = named_cloud({axis: arrays[axis].ravel() for axis in axes})
    elif key is not None or len(tables) == 1:
        cloud = cloud_from_array(arrays.pop(key or tables[0]))
    elif len(arrays) < len(loaded):
        raise InputError(f"it {PICKLED}")
    else:
        raise InputError(f"it is unclear which array holds the points ({', '.join(arrays) or 'none'}). Name it coord")
    return with_attributes(cloud, arrays)


def with_attributes(cloud: Cloud, arrays: dict[str, np.ndarray]) -> Cloud:
    """The cloud, with those of the arrays that have a row for each of its points."""
    fields, color, normal = dict(cloud.fields), cloud.color, cloud.normal
    for name, array in arrays.items():
        rows = array.shape[:1] == (len(cloud),) and array.ndim == 2 and array.dtype.kind in "iuf"
        if array.size == len(cloud) and not array.dtype.names:
            fields[name] = array.ravel()
        elif rows and name.lower() in COLOR_KEYS and array.shape[1] in (3, 4):
            color = as_color(list(array.T[:3]))
        elif rows and name.lower() in NORMAL_KEYS and array.shape[1] == 3:
            normal = as_normal(list(array.T))
    if find_triple(fields, COORD):  # Colours and normals may be separate arrays too.
        named = named_cloud(fields)
        color, normal = named.color if color is None else color, named.normal if normal is None else normal
    return dataclasses.replace(cloud, fields=fields, color=color, normal=normal)


def _read_array(stream: IO[bytes], size: int) -> np.ndarray | None:
    """The array in a stream of `size` bytes, or None if it is pickled."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        return None
    check_limit(max(shape, default=0))
    check_complete(size - stream.tell(), math.prod(shape) * dtype.itemsize, "bytes of values")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)
