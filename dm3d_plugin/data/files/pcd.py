"""PCD, through pypcd4."""

import dataclasses
import io
import re
from itertools import dropwhile
from pathlib import Path
from typing import cast

import numpy as np

from dm3d_plugin.data.files.checks import check_complete, check_limit, check_padding, decoding
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.columns import named_cloud, record_fields
from dm3d_plugin.data.files.lines import check_exhausted, open_lines, read_numbers
from dm3d_plugin.errors import InputError

MAX_HEADER_BYTES = 1 << 16


def read_pcd(path: Path) -> Cloud:
    from pypcd4 import MetaData, PointCloud

    header, body_start = _read_header(path)
    with decoding("PCD"):
        meta = MetaData.parse_header(header)
        dtype = meta.build_dtype()
    check_limit(meta.points)
    if meta.data == "ascii":
        names = dtype.names or ()
        with open_lines(path) as lines:
            next(dropwhile(lambda line: line[1].split()[0].upper() != "DATA", lines))
            table = read_numbers(lines, meta.points, len(names))
            check_exhausted(lines)
        columns = dict(zip(names, table.T, strict=True))
    else:
        with path.open("rb") as stream:
            stream.seek(body_start)
            body = stream.read()
        if meta.data == "binary":
            check_complete(len(body) // dtype.itemsize, meta.points)
            check_padding(body[meta.points * dtype.itemsize :])
        elif meta.points:
            check_complete(len(body), 8 + int.from_bytes(body[:4], "little"), "bytes of compressed points")
            if int.from_bytes(body[4:8], "little") != meta.points * dtype.itemsize:
                raise InputError(f"its compressed data is not the size of the {meta.points:,} points that it declares")
        updated = cast(io.BufferedReader, io.BytesIO(meta.compose_header().encode() + body))
        with decoding("PCD"):
            columns = record_fields(PointCloud.from_fileobj(updated).pc_data)
    # pypcd4 renames padding, which starts with "#", and splits descriptors that have many values: both are left out.
    fields = {name: columns[name] for name in meta.fields if name in columns and not name.startswith("#")}
    cloud = named_cloud(fields)
    packed = fields.get("rgb", fields.get("rgba"))
    return cloud if packed is None else dataclasses.replace(cloud, color=_unpack_color(packed))


def _read_header(path: Path) -> tuple[list[str], int]:
    """The header's lines, brought up to version 0.7, which is all that pypcd4 accepts, and the offset of the data."""
    with path.open("rb") as stream:
        start = stream.read(MAX_HEADER_BYTES)
    end = re.search(rb"[\r\n][ \t]*DATA[ \t]+\w+[ \t]*(\r\n|\n|\r)", start)
    if end is None:
        raise InputError("it is truncated or not in PCD format: its header has no DATA line in ASCII")
    rows = (row.split() for row in start[: end.end()].decode("utf-8-sig", "replace").splitlines())
    entries = {row[0].upper(): row[1:] for row in rows if len(row) > 1 and not row[0].startswith("#")}
    entries.pop("VERSION", None)
    entries.pop("VIEWPOINT", None)
    if not (names := entries.setdefault("FIELDS", entries.get("COLUMNS", []))):
        raise InputError("its header has no FIELDS line")
    for key, default in [("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1")]:
        if len(entries.setdefault(key, [default] * len(names))) != len(names):
            raise InputError(f"its header has {len(names)} FIELDS, but {len(entries[key])} values of {key}")
    with decoding("PCD"):
        if "POINTS" not in entries:
            entries["POINTS"] = [str(int(entries["WIDTH"][0]) * int(entries.get("HEIGHT", ["1"])[0]))]
    entries.setdefault("WIDTH", entries["POINTS"])
    return [" ".join([key, *values]) for key, values in entries.items()], end.end()


def _unpack_color(packed: np.ndarray) -> np.ndarray:
    """[N, 3] uint8 from PCL's 0xAARRGGBB, which is stored as an integer or as the float with the same bits."""
    known = np.nan_to_num(packed) if packed.dtype == np.float64 else packed
    with np.errstate(invalid="ignore", over="ignore"):
        as_integers = ((known == np.rint(known)) & (abs(known) < 2**32)).all()
        bits = known.astype(np.int64) if as_integers else known.astype(np.float32).view(np.uint32)
    return np.stack([(bits >> shift & 255).astype(np.uint8) for shift in (16, 8, 0)], axis=1)
