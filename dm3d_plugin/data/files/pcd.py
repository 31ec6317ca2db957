"""PCD, through pypcd4."""

import dataclasses
import io
import re
import struct
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from dm3d_plugin.data.files.checks import check_complete, check_limit, check_padding, check_unchanged, decoding
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.columns import as_records, extended_rows, named_cloud, record_fields
from dm3d_plugin.data.files.lines import Line, check_exhausted, extended_lines, open_lines, read_numbers
from dm3d_plugin.data.files.marks import mark, marked_fields
from dm3d_plugin.errors import InputError

if TYPE_CHECKING:
    from pypcd4 import MetaData

MAX_HEADER_BYTES = 1 << 16


def read_pcd(path: Path) -> Cloud:
    from pypcd4 import PointCloud

    entries, header = _read_header(path)
    meta, dtype = _parse(entries)
    check_limit(meta.points)
    if meta.data == "ascii":
        names = dtype.names or ()
        with open_lines(path) as lines:
            _skip_header(lines)
            table = read_numbers(lines, meta.points, len(names))
            check_exhausted(lines)
        columns = dict(zip(names, table.T, strict=True))
    else:
        with path.open("rb") as stream:
            stream.seek(len(header))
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
    cloud = dataclasses.replace(named_cloud(fields), predicted=marked_fields(header))
    packed = fields.get("rgb", fields.get("rgba"))
    return cloud if packed is None else dataclasses.replace(cloud, color=_unpack_color(packed))


def pcd_names(path: Path) -> list[str]:
    return _read_header(path)[0]["FIELDS"]


def extend_pcd(path: Path, source: Path, columns: dict[str, np.ndarray]) -> None:
    """Copy `source` in its own encoding, with `columns` as its last fields."""
    import lzf

    entries, header = _read_header(source)
    meta, dtype = _parse(entries)
    check_unchanged(meta.points, columns)
    for name, column in columns.items():
        added = {"FIELDS": name, "SIZE": str(column.itemsize), "TYPE": column.dtype.kind.upper(), "COUNT": "1"}
        entries |= {key: [*entries[key], value] for key, value in added.items()}
    comments = [line for line in header.splitlines() if line.startswith(b"#")] + [f"# {mark(columns)}".encode()]
    entries = {"HEIGHT": ["1"], "VIEWPOINT": list("0001000"), **entries, "VERSION": ["0.7"]}
    keys = ("VERSION", "FIELDS", "SIZE", "TYPE", "COUNT", "WIDTH", "HEIGHT", "VIEWPOINT", "POINTS", "DATA")
    with path.open("wb") as stream:
        stream.write(b"\n".join([*comments, *(" ".join([key, *entries[key]]).encode() for key in keys), b""]))
        if meta.data == "ascii":
            with open_lines(source) as lines:
                _skip_header(lines)
                stream.writelines(extended_lines(lines, columns))
            return
        body, records = source.read_bytes()[len(header) :], as_records(columns, "<")
        if meta.data == "binary":
            stream.write(extended_rows(body, dtype.itemsize, records).data)
            return
        packed_size, size = struct.unpack_from("<II", body)  # Compressed files hold one column after another.
        plain = b"".join([lzf.decompress(body[8 : 8 + packed_size], size), *(records[n].tobytes() for n in columns)])
        packed = lzf.compress(plain, len(plain) + len(plain) // 16 + 64)
        stream.writelines([struct.pack("<II", len(packed), len(plain)), packed])


def _skip_header(lines: Iterator[Line]) -> None:
    next(dropwhile(lambda line: line[1].split()[0].upper() != "DATA", lines))


def _parse(entries: dict[str, list[str]]) -> tuple["MetaData", np.dtype]:
    """pypcd4 accepts only version 0.7, and only some viewpoints."""
    from pypcd4 import MetaData

    with decoding("PCD"):
        rows = [" ".join([key, *values]) for key, values in entries.items() if key not in ("VERSION", "VIEWPOINT")]
        meta = MetaData.parse_header(rows)
        return meta, meta.build_dtype()


def _read_header(path: Path) -> tuple[dict[str, list[str]], bytes]:
    """The header's entries, with those that versions before 0.7 leave out, and its bytes."""
    with path.open("rb") as stream:
        start = stream.read(MAX_HEADER_BYTES)
    end = re.search(rb"[\r\n][ \t]*DATA[ \t]+\w+[ \t]*(\r\n|\n|\r)", start)
    if end is None:
        raise InputError("it is truncated or not in PCD format: its header has no DATA line in ASCII")
    rows = (row.split() for row in start[: end.end()].decode("utf-8-sig", "replace").splitlines())
    entries = {row[0].upper(): row[1:] for row in rows if len(row) > 1 and not row[0].startswith("#")}
    if not (names := entries.setdefault("FIELDS", entries.get("COLUMNS", []))):
        raise InputError("its header has no FIELDS line")
    for key, default in [("SIZE", "4"), ("TYPE", "F"), ("COUNT", "1")]:
        if len(entries.setdefault(key, [default] * len(names))) != len(names):
            raise InputError(f"its header has {len(names)} FIELDS, but {len(entries[key])} values of {key}")
    with decoding("PCD"):
        if "POINTS" not in entries:
            entries["POINTS"] = [str(int(entries["WIDTH"][0]) * int(entries.get("HEIGHT", ["1"])[0]))]
    entries.setdefault("WIDTH", entries["POINTS"])
    return entries, start[: end.end()]


def _unpack_color(packed: np.ndarray) -> np.ndarray:
    """[N, 3] uint8 from PCL's 0xAARRGGBB, which is stored as an integer or as the float with the same bits."""
    known = np.nan_to_num(packed) if packed.dtype == np.float64 else packed
    with np.errstate(invalid="ignore", over="ignore"):
        as_integers = ((known == np.rint(known)) & (abs(known) < 2**32)).all()
        bits = known.astype(np.int64) if as_integers else known.astype(np.float32).view(np.uint32)
    return np.stack([(bits >> shift & 255).astype(np.uint8) for shift in (16, 8, 0)], axis=1)
