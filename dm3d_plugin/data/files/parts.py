"""Scenes that are stored as several files: Pointcept's folders, KITTI's sweeps and Semantic3D's scans."""

import dataclasses
from pathlib import Path

import numpy as np

from dm3d_plugin.data.files.arrays import load_npy, read_npy, with_attributes
from dm3d_plugin.data.files.checks import check_limit
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.columns import named_cloud
from dm3d_plugin.data.files.lines import blocks, open_lines, parse_numbers
from dm3d_plugin.data.files.text import TEXT_SUFFIXES, read_text
from dm3d_plugin.errors import InputError

COORD_FILE, SWEEP_FOLDER = "coord.npy", "velodyne"
POINTCEPT_ARRAYS = ("color", "normal", "strength", "segment", "segment20", "segment200", "instance")
SENSOR_RANGE = 1e5


def source_files(path: Path) -> list[Path]:
    """`path`, and the other files that `read_cloud` reads with it."""
    if path.is_dir():
        path = path / COORD_FILE
    if path.name == COORD_FILE:
        return [path, *sorted(each for each in path.parent.glob("[!.]*.npy") if each != path)]
    beside = []
    if path.suffix.lower() == ".bin":
        beside = [path.with_suffix(".label"), path.absolute().parent.parent / "labels" / f"{path.stem}.label"]
    elif path.suffix.lower() in TEXT_SUFFIXES:
        beside = [path.with_suffix(".labels")]
    return [path, *[each for each in beside if each.is_file()][:1]]


def read_arrays(path: Path) -> Cloud:
    """An NPY file. If it is a Pointcept scene's coord.npy, the arrays beside it are its points' attributes."""
    cloud, arrays = read_npy(path), {}
    for part in source_files(path)[1:]:
        try:
            arrays[part.stem] = load_npy(part)
        except InputError as error:
            if part.stem in POINTCEPT_ARRAYS:
                raise InputError(f"{part.name} beside it cannot be used: {error}") from error
        if part.stem in POINTCEPT_ARRAYS:
            _check_count(part, len(np.atleast_1d(arrays[part.stem])), cloud)
    return with_attributes(cloud, arrays) if arrays else cloud


def read_table(path: Path) -> Cloud:
    """A text table. If it has Semantic3D's file of labels beside it, it has that set's columns too."""
    beside = source_files(path)[1:]
    cloud = read_text(path, intensity_first=bool(beside) or path.suffix.lower() == ".pts")
    if not beside:
        return cloud
    try:
        with open_lines(beside[0]) as lines:
            labels = np.concatenate([np.empty((0, 1)), *(parse_numbers(block, 1) for block in blocks(lines))])[:, 0]
    except InputError as error:
        raise InputError(f"{beside[0].name} beside it cannot be used: {error}") from error
    _check_count(beside[0], len(labels), cloud)
    return dataclasses.replace(cloud, fields=cloud.fields | {"label": labels})


def read_sweep(path: Path) -> Cloud:
    """KITTI's float32 rows, or nuScenes' in a .pcd.bin, with SemanticKITTI's labels if they are there."""
    names = _sweep_columns(path)
    count, rest = divmod(path.stat().st_size, 4 * len(names))
    check_limit(count)
    if rest or not is_sweep(path):
        raise InputError(f"it is truncated, or not a LiDAR sweep with rows of float32 {', '.join(names)}")
    cloud = named_cloud(dict(zip(names, np.fromfile(path, "<f4").reshape(count, -1).T, strict=True)))
    for part in source_files(path)[1:]:
        _check_count(part, part.stat().st_size / 4, cloud)
        label, instance = np.fromfile(part, "<u2").reshape(count, 2).T
        cloud.fields.update(label=label, instance=instance)
    return cloud


def is_sweep(path: Path) -> bool:
    """Whether a .bin file starts as a sweep does. It has no header, and many other programs use the extension."""
    width = len(_sweep_columns(path))
    values = np.fromfile(path, "<f4", 1024 * width)
    rows = values[: len(values) // width * width].reshape(-1, width)
    rows = rows[np.isfinite(rows).all(axis=1)]
    in_range = (abs(rows) < SENSOR_RANGE) & ((rows == 0) | (abs(rows) > 1e-20))
    return bool(in_range.all() and (rows[:, 3] >= 0).all() and len(values) >= width)


def _sweep_columns(path: Path) -> list[str]:
    return ["x", "y", "z", "intensity", *(["ring"] if path.name.lower().endswith(".pcd.bin") else [])]


def _check_count(part: Path, count: float, cloud: Cloud) -> None:
    if count != len(cloud):
        raise InputError(f"it has {len(cloud):,} points, but {part.name} has values for {count:,.10g}")
