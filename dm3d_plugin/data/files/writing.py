"""Writing a cloud with one label for each of its points."""

import os
import re
from collections.abc import Callable, Collection
from itertools import chain, count
from pathlib import Path

import numpy as np

from dm3d_plugin.atomic import atomic_path
from dm3d_plugin.data.files.cloud import UNLABELLED, Cloud
from dm3d_plugin.data.files.columns import COLOR, COORD, NORMAL, find_triple
from dm3d_plugin.data.files.las import LAS_SUFFIXES, RGB, extend_las, las_names
from dm3d_plugin.data.files.parts import source_files
from dm3d_plugin.data.files.pcd import extend_pcd, pcd_names
from dm3d_plugin.data.files.ply import TYPE_NAMES, extend_ply, ply_names, write_ply
from dm3d_plugin.errors import InputError

# For the formats that a result keeps: the names of a file's fields, and how to copy it with more.
KEPT_FORMATS: dict[str, tuple[Callable[[Path], list[str]], Callable[..., None]]] = {
    ".ply": (ply_names, extend_ply),
    ".pcd": (pcd_names, extend_pcd),
    **dict.fromkeys(LAS_SUFFIXES, (las_names, extend_las)),
}


def labelled_suffix(cloud: Cloud) -> str:
    """The extension that keeps most of the cloud's file: its own for PLY, PCD, LAS and LAZ, otherwise `.ply`."""
    suffix = cloud.source.suffix.lower() if cloud.source else ""
    return suffix if suffix in KEPT_FORMATS else ".ply"


def check_field_name(field: str | None) -> None:
    if field is not None and not re.fullmatch(r"[A-Za-z]\w{0,30}", field, re.ASCII):
        raise InputError(f"A field's name is a letter and up to 30 letters, digits and underscores, not {field!r}.")


def write_labelled(
    path: str | os.PathLike[str],
    cloud: Cloud,
    labels: np.ndarray,
    colors: np.ndarray | None = None,
    confidence: np.ndarray | None = None,
    field: str | None = None,
) -> str:
    """Write all that the cloud's file holds, and the labels, marked as predicted. Returns their field's name.

    Args:
        path: the file to write. Its extension is `labelled_suffix(cloud)` or `.ply`.
        cloud: all the points of a file, or a cloud without one.
        labels: [N] integers. Rows without a position get `UNLABELLED`.
        colors: [N, 3] uint8 that show the labels. Only a PLY file without colours of its own gets them.
        confidence: [N] from 0 to 1.
        field: the labels' field; by default `label`, or `predicted_label` if that is taken. Only LAS's `classification`
            may exist already. Points without a label, or with a confidence of 0, keep their code in it.
    """
    path, suffix, source = Path(path), Path(path).suffix.lower(), cloud.source
    check_field_name(field)
    if labels.shape != (len(cloud),) or labels.dtype.kind not in "iu":
        raise ValueError(f"labels must be {len(cloud)} integers, not {labels.dtype} of shape {labels.shape}")
    if colors is not None and (colors.shape != (len(cloud), 3) or colors.dtype != np.uint8):
        raise ValueError(f"colors must be uint8 of shape ({len(cloud)}, 3), not {colors.dtype} of shape {colors.shape}")
    own = LAS_SUFFIXES if labelled_suffix(cloud) in LAS_SUFFIXES else (labelled_suffix(cloud),)
    if suffix not in (*own, ".ply"):
        raise InputError(f"{path}: this cloud's labels can be written as {', '.join(sorted({*own, '.ply'}))}")
    if source and source.exists() and path.exists() and any(map(path.samefile, source_files(source))):
        raise InputError(f"{path}: this is the input file, which is never overwritten")
    labels = np.where(cloud.finite, labels.astype(np.int32, copy=False), np.int32(UNLABELLED))
    is_las_field = field == "classification" and suffix in LAS_SUFFIXES
    if is_las_field and confidence is not None:
        labels[confidence == 0] = UNLABELLED
    copied = source if source and source.suffix.lower() in own and suffix in own else None
    try:
        existing = {} if copied else _ply_columns(cloud)
        taken = {name.lower() for name in (KEPT_FORMATS[suffix][0](copied) if copied else existing)}
        if field is not None and field.lower() in taken and not is_las_field:
            raise InputError(f"the input has a field {field!r}, which is kept. Name another with --field")
        field = field or _free_name("label", taken)
        added = {field: labels}
        if confidence is not None:
            added[_free_name("confidence", {*taken, field.lower()})] = confidence.astype(np.float32, copy=False)
        if colors is not None and suffix == ".ply" and cloud.color is None and not {*taken, field} & set(RGB):
            added = dict(zip(RGB, colors.T, strict=True)) | added
        with atomic_path(path) as temporary:
            if copied and cloud.records:
                extend_las(temporary, copied, added, cloud.records)
            elif copied:
                KEPT_FORMATS[suffix][1](temporary, copied, added)
            else:
                write_ply(temporary, existing | added, cloud.faces, [*added, *cloud.predicted])
    except InputError as error:
        raise InputError(f"{path}: it cannot be written: {error}") from error
    except OSError as error:
        raise InputError(f"{path}: it cannot be written: {error.strerror or error}") from error
    return field


def _free_name(name: str, taken: Collection[str]) -> str:
    names = chain([name, f"predicted_{name}"], (f"predicted_{name}_{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _ply_columns(cloud: Cloud) -> dict[str, np.ndarray]:
    """The coordinates, colours, normals and other fields of numbers, under names and types that PLY has."""
    columns: dict[str, np.ndarray] = {}
    fields = dict(cloud.fields)
    triples = (
        ("xyz", COORD, _narrowed(cloud.coord)),
        (RGB, COLOR, cloud.color),
        (("nx", "ny", "nz"), NORMAL, cloud.normal),
    )
    for names, patterns, values in triples:
        if values is not None:
            columns |= dict(zip(names, values.T, strict=True))
            fields = {name: fields[name] for name in fields if name not in (find_triple(fields, patterns) or ())}
    for name, values in fields.items():
        if values.dtype.kind not in "biuf":
            continue
        if not (name.isdecimal() and any(np.array_equal(values, each, equal_nan=True) for each in columns.values())):
            name = f"column_{name}" if name.isdecimal() else re.sub(r"\W+", "_", name, flags=re.ASCII)
            while name in columns:
                name += "_"
            columns[name] = values if values.dtype.name in TYPE_NAMES else _narrowed(values)
    return columns


def _narrowed(values: np.ndarray) -> np.ndarray:
    """float32, which every viewer reads, where that loses nothing."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    return single if np.array_equal(single, values, equal_nan=True) else values.astype(np.float64, copy=False)
