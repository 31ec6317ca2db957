"""LAS and LAZ, through laspy. Points are read and written a chunk at a time."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dm3d_plugin.data.files.checks import check_complete, check_limit, check_unchanged, decoding
from dm3d_plugin.data.files.cloud import UNLABELLED, Cloud
from dm3d_plugin.data.files.columns import NORMAL, as_color, as_normal, find_triple
from dm3d_plugin.data.files.marks import mark, marked_fields
from dm3d_plugin.data.files.units import las_unit
from dm3d_plugin.errors import InputError

if TYPE_CHECKING:
    from laspy import LasHeader, LasReader, ScaleAwarePointRecord

LAS_SUFFIXES = (".las", ".laz")
VLR_HEADER_BYTES, EVLR_HEADER_BYTES = 54, 60
CHUNK_POINTS, VARIABLE_CHUNKS = 500_000, 2**32 - 1
KEPT_BYTES = 200_000_000
RGB = ("red", "green", "blue")
MODEL_FIELDS = ("intensity", "return_number", "number_of_returns", "withheld", "classification", "strength")
OUR_RECORD = "dm3d"
PREDICTED, PREDICTED_WITH_CODES = "Predicted by dm3d", "Predicted, as is classification"  # dimensions' descriptions


def read_las(path: Path, lean: bool = False) -> Cloud:
    """`lean` leaves out the fields that no model reads, and so takes about 30 bytes a point.

    It is for prediction, so it keeps up to `KEPT_BYTES` of a LAZ file's records, which need not be decompressed again.
    """
    with _open(path) as reader:
        header = reader.header
    names = [name for name in header.point_format.dimension_names if name not in ("X", "Y", "Z")]
    normal_names = find_triple(names, NORMAL) or []
    names = [name for name in names if not lean or name.lower() in MODEL_FIELDS or name in (*RGB, *normal_names)]
    # The system provides memory only as it is filled, so a false count in the header costs nothing.
    coord, columns, start = np.empty((header.point_count, 3)), {}, 0
    keeps = lean and header.are_points_compressed and header.point_count * header.point_format.size <= KEPT_BYTES
    records = []
    with _open(path, None if keeps else names) as reader:
        for points in _chunks(reader):
            records += [points] * keeps
            rows = slice(start, start := start + len(points))
            coord[rows, 0], coord[rows, 1], coord[rows, 2] = points.x, points.y, points.z
            for name in names:
                values = np.asarray(points[name])
                if values.ndim == 1:
                    if name not in columns:
                        columns[name] = np.empty(len(coord), values.dtype)
                    columns[name][rows] = values
    if not len(coord):
        return Cloud(coord)
    # Many point formats have room for a colour that was never measured.
    has_color = set(RGB) <= set(columns) and any(columns[name].any() for name in RGB)
    fields = dict(zip("xyz", coord.T, strict=True)) | columns
    return Cloud(
        coord=coord,
        color=as_color([columns[name] for name in RGB]) if has_color else None,
        normal=as_normal([columns[name] for name in normal_names]) if normal_names else None,
        fields={name: fields[name] for name in fields if not (lean and name in (*"xyz", *RGB))},
        unit=las_unit(header, np.median(coord[:: len(coord) // 10_000 + 1], axis=0)),
        predicted=_predicted(header),
        records=tuple(records),
    )


def las_names(path: Path) -> list[str]:
    with _open(path) as reader:
        return list(reader.header.point_format.dimension_names)


def las_predicted(path: Path) -> frozenset[str]:
    with _open(path) as reader:
        return _predicted(reader.header)


def extend_las(path: Path, source: Path, columns: dict[str, np.ndarray], records: Sequence[Any] = ()) -> None:
    """Copy `source` with `columns` as extra dimensions. `classification` replaces LAS's own, where it has a label.

    `records` are the source's, if they were kept.
    """
    import laspy

    with _open(source) as reader, decoding("LAS", passing=(OSError,)):
        check_unchanged(reader.header.point_count, columns)
        header = copy.deepcopy(reader.header)
        _check_codes(header, columns.get("classification"))
        # A cloud-optimised file's index points at byte offsets, which the new dimensions move.
        for vlrs in (header.vlrs, header.evlrs or []):
            vlrs[:] = [record for record in vlrs if record.user_id not in ("copc", OUR_RECORD)]
        text = mark({*columns, *_predicted(reader.header)})
        header.vlrs.append(laspy.VLR(OUR_RECORD, 1, "Predicted fields", text.encode()))
        added = [name for name in columns if name != "classification"]
        description = PREDICTED if len(added) == len(columns) else PREDICTED_WITH_CODES
        header.add_extra_dims([laspy.ExtraBytesParams(name, columns[name].dtype, description) for name in added])
        with laspy.open(path, mode="w", header=header, encoding_errors="ignore") as writer:
            start = 0
            for points in records or _chunks(reader):
                rows = slice(start, start := start + len(points))
                extended = laspy.ScaleAwarePointRecord.zeros(len(points), header=header)
                _bytes(extended)[:, : points.array.itemsize] = _bytes(points)
                for name, column in columns.items():
                    kept = column[rows] if name in added else points.classification
                    extended[name] = np.where(column[rows] == UNLABELLED, kept, column[rows])
                writer.write_points(extended)
            if header.evlrs:
                writer.write_evlrs(header.evlrs)


def _check_codes(header: LasHeader, codes: np.ndarray | None) -> None:
    largest = header.point_format.dimension_by_name("classification").max
    if codes is not None and codes.max() > largest:
        raise InputError(
            f"the classification of LAS point format {header.point_format.id} holds codes up to {largest}, and the "
            f"model gave {codes.max()}. Leave out --field, and the labels go into an extra dimension"
        )


def _bytes(points: ScaleAwarePointRecord) -> np.ndarray:
    return points.array.view(np.uint8).reshape(len(points), -1)


def _predicted(header: LasHeader) -> frozenset[str]:
    """Other programs may drop our record and keep the dimensions' descriptions, or the reverse."""
    records = (record.record_data for record in header.vlrs if record.user_id == OUR_RECORD)
    extras = {each.name: each.description for each in header.point_format.extra_dimensions}
    described = {name for name, description in extras.items() if description.startswith("Predicted")}
    codes = {"classification"} if PREDICTED_WITH_CODES in extras.values() else set()
    return marked_fields(b"\n".join(records)) | described | codes


def _chunks(reader: LasReader) -> Iterator[ScaleAwarePointRecord]:
    found, declared = 0, reader.header.point_count
    while found < declared:
        with decoding("LAS"):
            points = reader.read_points(CHUNK_POINTS)
        found += len(points)
        if len(points) < CHUNK_POINTS:
            check_complete(found, declared)
        yield points


@contextmanager
def _open(path: Path, names: list[str] | None = None) -> Iterator[LasReader]:
    """A reader whose header fits the file. With `names`, other dimensions may stay compressed."""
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
        reader = laspy.open(path, decompression_selection=_layers(reader.header, names))
    with reader:
        yield reader


def _layers(header: LasHeader, names: list[str] | None) -> Any:
    from laspy import DecompressionSelection as Layers

    if names is None or "gps_time" in names:
        return Layers.all()
    layers = Layers.base() | Layers.Z | Layers.CLASSIFICATION | Layers.FLAGS | Layers.INTENSITY | Layers.RGB
    return layers | Layers.ALL_EXTRA_BYTES if set(names) & set(header.point_format.extra_dimension_names) else layers


def _check_size(path: Path, header: LasHeader) -> None:
    """laspy reads what there is of a short file, be it points or the records after them, which may hold the CRS."""
    size = path.stat().st_size
    check_complete(size, header.offset_to_point_data, "bytes of header")
    if not header.are_points_compressed:
        check_complete((size - header.offset_to_point_data) // header.point_format.size, header.point_count)
    for record in header.vlrs.get("LasZipVlr"):  # lazrs allocates a whole chunk, and ends the process if it cannot.
        if (chunk := int.from_bytes(record.record_data[12:16], "little")) != VARIABLE_CHUNKS:
            check_limit(chunk, "points in a compressed chunk")
    end = header.start_of_first_evlr
    with path.open("rb") as stream:
        for _ in range(header.number_of_evlrs):
            stream.seek(end)
            end += EVLR_HEADER_BYTES + int.from_bytes(stream.read(EVLR_HEADER_BYTES)[20:28], "little")
            check_complete(size, end, "bytes")
