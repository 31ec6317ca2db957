"""PLY, through plyfile. NumPy takes over the rows of a text file, which plyfile parses one at a time."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dm3d_plugin.data.files.checks import check_complete, check_limit, check_padding, decoding
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.columns import named_cloud, record_fields
from dm3d_plugin.data.files.lines import check_exhausted, declared_blocks, open_lines, read_numbers
from dm3d_plugin.data.files.polygons import read_polygons, triangulate
from dm3d_plugin.errors import InputError

if TYPE_CHECKING:
    from plyfile import PlyData

MAX_HEADER_BYTES = 1 << 20
CORNER_LISTS = ("vertex_indices", "vertex_index")
ELEMENT = re.compile(r"^element (\S+) (\d+)$", re.MULTILINE)


def read_ply(path: Path) -> Cloud:
    from plyfile import PlyData

    header, body_start = _read_header(path)
    counts = {name: int(count) for name, count in ELEMENT.findall(header)}
    if "vertex" not in counts:
        raise InputError("its header declares no element named vertex")
    check_limit(counts["vertex"])
    with decoding("PLY"):  # With every count at zero, plyfile reads the header alone.
        schema = PlyData.read(io.BytesIO(ELEMENT.sub(r"element \1 0", header).encode()))
    if schema.text and _has_plain_rows(schema):
        return _read_text(path, schema, counts)

    available = path.stat().st_size - body_start
    for element in () if schema.text else schema:
        row_bytes = sum(np.dtype(getattr(p, "len_dtype", p.val_dtype)).itemsize for p in element.properties)
        check_complete(available // max(row_bytes, 1), counts[element.name] * bool(row_bytes), f"{element.name} rows")
        available -= row_bytes * counts[element.name]
    with decoding("PLY"):
        data = _read_body(path, header, body_start)
    corners = next((name for name in CORNER_LISTS if "face" in data and name in data["face"]), None)
    return named_cloud(record_fields(data["vertex"].data), triangulate(data["face"][corners]) if corners else None)


def write_ply(path: Path, columns: dict[str, np.ndarray], faces: np.ndarray | None) -> None:
    """Write a binary file whose vertex properties are `columns`: each [N], of uint8, int32, float32 or float64."""
    types = {"uint8": "uchar", "int32": "int", "float32": "float", "float64": "double"}
    vertices = np.rec.fromarrays(list(columns.values()), [(n, c.dtype.newbyteorder("<")) for n, c in columns.items()])
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property {types[column.dtype.name]} {name}" for name, column in columns.items()]
    if faces is not None:
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    with path.open("wb") as stream:
        stream.write("\n".join([*header, "end_header\n"]).encode())
        vertices.tofile(stream)
        if faces is not None:
            rows = np.empty(len(faces), [("size", "u1"), ("corners", "<i4", 3)])
            rows["size"], rows["corners"] = 3, faces
            rows.tofile(stream)


def _read_header(path: Path) -> tuple[str, int]:
    """The header as plyfile needs it (ASCII, with no comments or blank lines), and the offset of what follows."""
    with path.open("rb") as stream:
        start = stream.read(MAX_HEADER_BYTES)
    magic = re.match(rb"(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\n|\r)", start, re.IGNORECASE)
    if magic is None:
        raise InputError("it is not in PLY format, which starts with the line 'ply' in ASCII")
    # A binary body may itself start with a line feed, so the header's own line ending decides where it starts.
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n" + (rb"|\r)" if magic[1] == b"\r" else rb")"), start)
    if end is None:
        raise InputError("it is truncated: its header has no end_header line")
    rows = [row.decode("ascii", "backslashreplace").split() for row in start[magic.end() : end.start()].splitlines()]
    kept = [" ".join(row) for row in rows if row and row[0] in ("format", "element", "property")]
    if not kept or not re.fullmatch(r"format (ascii|binary_(little|big)_endian) \S+", kept[0]):
        raise InputError("its header names no known format: ascii, binary_little_endian or binary_big_endian")
    return "\n".join(["ply", *kept, "end_header\n"]), end.end()


def _has_plain_rows(schema: PlyData) -> bool:
    """Whether a vertex is a fixed number of values, and a face starts with its corners."""
    face = schema["face"].properties if "face" in schema else ()
    return not schema["vertex"].dtype().hasobject and (not face or face[0].name in CORNER_LISTS)


def _read_text(path: Path, schema: PlyData, counts: dict[str, int]) -> Cloud:
    """Values stay float64 whatever type is declared, so that map coordinates keep every digit that was written."""
    fields, faces = {}, None
    with open_lines(path) as lines:
        next(dropwhile(lambda line: line[1].strip() != "end_header", lines))
        for element in schema:
            names, count = [prop.name for prop in element.properties], counts[element.name]
            if element.name == "vertex":
                fields = dict(zip(names, read_numbers(lines, count, len(names), "vertices").T, strict=True))
            elif element.name == "face":
                faces = read_polygons(lines, count)
            else:
                for _ in declared_blocks(lines, count, f"{element.name} rows"):
                    pass
        check_exhausted(lines)
    return named_cloud(fields, faces)


class _WithHeader(io.BufferedReader):
    """A file's body, which plyfile can map into memory, behind another header."""

    def __init__(self, path: Path, header: str, body_start: int) -> None:
        super().__init__(io.FileIO(path))
        self.seek(body_start)
        self.header = io.BytesIO(header.encode())

    def read(self, size: int | None = -1) -> bytes:
        return self.header.read(size) or super().read(size)

    def readline(self, size: int | None = -1) -> bytes:
        return self.header.readline(size) or super().readline(size)


def _read_body(path: Path, header: str, body_start: int) -> PlyData:
    from plyfile import PlyData, PlyElementParseError

    def read(list_sizes: dict[str, int]) -> PlyData:
        with _WithHeader(path, header, body_start) as stream:
            data = PlyData.read(stream, known_list_len={"face": list_sizes})
            if not data.text:
                check_padding(stream.read(4096))
            return data

    # plyfile reads faces at once if it is told their size, and fails if that was wrong.
    for size in (3, 4):
        with suppress(PlyElementParseError):
            return read(dict.fromkeys(CORNER_LISTS, size) | {"texcoord": 2 * size})
    return read({})
