"""LAS and LAZ, through laspy."""

from __future__ import annotations

import dataclasses
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dm3d_plugin.data.files.checks import check_complete, check_limit, decoding
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.columns import named_cloud
from dm3d_plugin.errors import InputError

if TYPE_CHECKING:
    from laspy import LasData, LasHeader

LAS_SUFFIXES = (".las", ".laz")
VLR_HEADER_BYTES, EVLR_HEADER_BYTES = 54, 60


def read_las(path: Path) -> Cloud:
    las = _load(path)
    names = ["x", "y", "z", *(name for name in las.point_format.dimension_names if name not in ("X", "Y", "Z"))]
    columns = {name: np.array(las[name]) for name in names}
    cloud = named_cloud({name: column for name, column in columns.items() if column.ndim == 1}, axes=names[:3])
    # Many point formats have room for a colour that was never measured.
    return cloud if cloud.color is None or cloud.color.any() else dataclasses.replace(cloud, color=None)


def write_las(path: Path, source: Path, labels: np.ndarray) -> str:
    """Copy `source` with the labels as one more dimension, and return its name."""
    import laspy

    las = _load(source)
    if len(las.points) != len(labels):
        raise InputError(f"{source} has changed since it was read")
    taken = {name.lower() for name in las.point_format.dimension_names}
    names = chain(["label", "predicted_label"], (f"predicted_label_{number}" for number in count(2)))
    name = next(name for name in names if name not in taken)
    # A cloud-optimised file's index points at byte offsets, which the new dimension moves.
    for records in (las.header.vlrs, las.header.evlrs or []):
        records[:] = [record for record in records if record.user_id != "copc"]
    las.add_extra_dim(laspy.ExtraBytesParams(name, "int32", description="Predicted class"))
    las[name] = labels
    las.write(path)
    return name


def _load(path: Path) -> LasData:
    import laspy

    with path.open("rb") as stream:
        # Bytes 100 to 103 count the header's records. laspy would go through billions if they were damaged.
        start = stream.read(104)
    if start.startswith(b"LASF"):
        check_complete(path.stat().st_size // VLR_HEADER_BYTES, int.from_bytes(start[100:], "little"), "header records")
    with decoding("LAS"):
        with laspy.open(path, read_evlrs=False) as reader:
            check_limit(reader.header.point_count)
            _check_size(path, reader.header)
        las = laspy.read(path)
    check_complete(len(las.points), reader.header.point_count)
    return las


def _check_size(path: Path, header: LasHeader) -> None:
    """laspy reads what there is of a short file, be it points or the records after them, which may hold the CRS."""
    size = path.stat().st_size
    check_complete(size, header.offset_to_point_data, "bytes of header")
    if not header.are_points_compressed:
        check_complete((size - header.offset_to_point_data) // header.point_format.size, header.point_count)
    end = header.start_of_first_evlr
    with path.open("rb") as stream:
        for _ in range(header.number_of_evlrs):
            stream.seek(end)
            end += EVLR_HEADER_BYTES + int.from_bytes(stream.read(EVLR_HEADER_BYTES)[20:28], "little")
            check_complete(size, end, "bytes")
