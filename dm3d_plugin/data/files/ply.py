"""PLY. NumPy reads rows of one size, and trimesh a binary file's faces.

trimesh would round a text file's map coordinates to their declared type, and it refuses polygons of several sizes.
"""

import dataclasses
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dm3d_plugin.data.files.checks import check_complete, check_limit, check_padding, check_unchanged, decoding
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.columns import as_records, extended_rows, named_cloud, record_fields
from dm3d_plugin.data.files.lines import (
    Line,
    check_exhausted,
    declared_blocks,
    extended_lines,
    line_error,
    open_lines,
    read_numbers,
)
from dm3d_plugin.data.files.marks import mark, marked_fields
from dm3d_plugin.data.files.polygons import read_polygons, triangulate
from dm3d_plugin.errors import InputError

MAX_HEADER_BYTES = 1 << 20
CORNER_LISTS = ("vertex_indices", "vertex_index")
BYTE_ORDERS: dict[str, Any] = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
TYPES = {
    "char": "int8", "uchar": "uint8", "short": "int16", "ushort": "uint16",
    "int": "int32", "uint": "uint32", "float": "float32", "double": "float64",
}  # fmt: skip
TYPE_NAMES = {numpy_name: name for name, numpy_name in TYPES.items()}
Columns = dict[str, Any]  # an array for each plain property, and a sequence of rows for each list


class Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # for a list


@dataclass
class Element:
    name: str
    count: int
    properties: list[Property]
    last_line: int  # of its part of the header

    @property
    def has_lists(self) -> bool:
        return any(each.length_dtype is not None for each in self.properties)

    @property
    def dtype(self) -> np.dtype:
        """Of a row whose lists are empty."""
        return np.dtype([(name, dtype if length is None else length) for name, dtype, length in self.properties])


class Header:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream:
            start = stream.read(MAX_HEADER_BYTES)
        magic = re.match(rb"(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\n|\r)", start, re.IGNORECASE)
        if magic is None:
            raise InputError("it is not in PLY format, which starts with the line 'ply' in ASCII")
        # A binary body may itself start with a line feed, so the header's own line ending decides where it starts.
        end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n" + (rb"|\r)" if magic[1] == b"\r" else rb")"), start)
        if end is None:
            raise InputError("it is truncated: its header has no end_header line")
        self.size = end.end()
        self.lines = [line.strip() for line in start[magic.end() : end.start()].splitlines() if line.strip()]
        self.predicted = marked_fields(start[: self.size])
        rows = [line.decode(errors="backslashreplace").split() or [""] for line in self.lines]
        self.format = next((row[1] for row in rows if row[0] == "format" and len(row) > 1), "")
        if self.format not in BYTE_ORDERS:
            raise InputError(f"its header names no known format: {', '.join(BYTE_ORDERS)}")
        self.elements: list[Element] = []
        with decoding("PLY"):
            for number, row in enumerate(rows):
                if row[0] == "element":
                    self.elements.append(Element(row[1], int(np.uint64(row[2])), [], number))
                elif row[0] == "property":
                    length = self._dtype(row[2]) if row[1] == "list" else None
                    self.elements[-1].properties.append(Property(row[-1], self._dtype(row[-2]), length))
                    self.elements[-1].last_line = number
        if not (vertices := [element for element in self.elements if element.name == "vertex"]):
            raise InputError("its header declares no element named vertex")
        self.vertex = vertices[0]
        check_limit(self.vertex.count)

    def _dtype(self, name: str) -> np.dtype:
        if name not in TYPES and not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", name):
            raise InputError(f"its header has a property of the unknown type {name!r}")
        return np.dtype("uint8" if name == "bool" else TYPES.get(name, name)).newbyteorder(BYTE_ORDERS[self.format])


def read_ply(path: Path) -> Cloud:
    header = Header(path)
    if header.format == "ascii":
        with open_lines(path) as lines:
            _skip_header(lines)
            data = {element.name: _read_text(lines, element) for element in header.elements}
            check_exhausted(lines)
    else:
        body, data = memoryview(path.read_bytes())[header.size :], {}
        with decoding("PLY"):
            for element in header.elements:
                data[element.name], size = _read_binary(body, element, header)
                body = body[size:]
        check_padding(bytes(body[:4096]))
    fields = {name: data["vertex"][name] for name, _, length in header.vertex.properties if length is None}
    corners = next((data["face"][name] for name in CORNER_LISTS if name in data.get("face", ())), None)
    cloud = named_cloud(fields, None if corners is None else triangulate(corners))
    return dataclasses.replace(cloud, predicted=header.predicted)


def ply_names(path: Path) -> list[str]:
    return [each.name for each in Header(path).vertex.properties]


def extend_ply(path: Path, source: Path, columns: dict[str, np.ndarray]) -> None:
    """Copy `source` as it is, with `columns` as the last properties of its vertices."""
    header = Header(source)
    vertex, before = header.vertex, header.elements[: header.elements.index(header.vertex)]
    check_unchanged(vertex.count, columns)
    texts = [*header.lines[: vertex.last_line + 1], *_declared(columns), *header.lines[vertex.last_line + 1 :]]
    texts.insert(1, f"comment {mark(columns)}".encode())
    with path.open("wb") as stream:
        stream.write(b"\n".join([b"ply", *texts, b"end_header\n"]))
        if header.format == "ascii":
            with open_lines(source) as lines:
                _skip_header(lines)
                stream.writelines(extended_lines(lines, columns, sum(element.count for element in before)))
            return
        body, records = memoryview(source.read_bytes())[header.size :], as_records(columns, BYTE_ORDERS[header.format])
        for element in before:
            body = body[stream.write(body[: _read_binary(body, element, header)[1]]) :]
        if vertex.has_lists:
            for row in range(vertex.count):
                body = body[stream.write(body[: _read_ragged(body, vertex, 1)[1]]) :]
                stream.write(records[row : row + 1].tobytes())
        else:
            stream.write(extended_rows(body, vertex.dtype.itemsize, records).data)
            body = body[vertex.count * vertex.dtype.itemsize :]
        stream.write(body)


def write_ply(path: Path, columns: dict[str, np.ndarray], faces: np.ndarray | None, predicted: Sequence[str]) -> None:
    """Write a binary file whose vertex properties are `columns`, each [N] of a type in `TYPES`."""
    vertices = as_records(columns, "<")
    start = ["ply", "format binary_little_endian 1.0", f"comment {mark(predicted)}", f"element vertex {len(vertices)}"]
    end = [] if faces is None else [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    with path.open("wb") as stream:
        stream.write(b"\n".join([*map(str.encode, start), *_declared(columns), *map(str.encode, end), b"end_header\n"]))
        vertices.tofile(stream)
        if faces is not None:
            rows = np.empty(len(faces), [("size", "u1"), ("corners", "<i4", 3)])
            rows["size"], rows["corners"] = 3, faces
            rows.tofile(stream)


def _declared(columns: dict[str, np.ndarray]) -> list[bytes]:
    return [f"property {TYPE_NAMES[column.dtype.name]} {name}".encode() for name, column in columns.items()]


def _skip_header(lines: Iterator[Line]) -> None:
    next(dropwhile(lambda line: line[1].strip() != "end_header", lines))


def _read_text(lines: Iterator[Line], element: Element) -> Columns:
    """Values stay float64 whatever type is declared, so that map coordinates keep every digit that was written."""
    names = [each.name for each in element.properties]
    if element.name == "vertex" and not element.has_lists:
        return dict(zip(names, read_numbers(lines, element.count, len(names), "vertices").T, strict=True))
    if element.name == "face" and names and names[0] in CORNER_LISTS:
        return {names[0]: read_polygons(lines, element.count)}
    rows = []
    for line in chain.from_iterable(declared_blocks(lines, element.count * bool(names), f"{element.name} rows")):
        if element.name in ("vertex", "face"):
            cells = map(float, line[1].split())
            try:
                rows.append(_row(element, lambda _, count: np.fromiter(islice(cells, count), float, count)))  # noqa: B023
            except ValueError:
                raise line_error(line, "the row is truncated, or holds something other than numbers") from None
    return _columns(element, rows)


def _read_binary(body: memoryview, element: Element, header: Header) -> tuple[Columns, int]:
    """The element at the start of `body`, and its size in bytes."""
    if element.count == 0 or not element.properties:
        return _columns(element, []), 0
    check_complete(len(body) // element.dtype.itemsize, element.count, f"{element.name} rows")
    if not element.has_lists:
        return record_fields(np.frombuffer(body, element.dtype, element.count)), element.count * element.dtype.itemsize
    size = element.count * _read_ragged(body, element, 1)[1]
    with suppress(ValueError):
        return _read_even_lists(body[:size], element, header), size
    return _read_ragged(body, element, element.count)


def _read_even_lists(body: memoryview, element: Element, header: Header) -> Columns:
    """All rows at once, or a ValueError unless each list is as long as in the first row."""
    from trimesh.exchange.ply import load_ply

    lines = ["ply", f"format {header.format} 1.0", f"element rows {element.count}"]
    for name, dtype, length in element.properties:
        lines.append(f"property {'' if length is None else f'list {length.name} '}{dtype.name} {name}")
    loaded = load_ply(io.BytesIO("\n".join([*lines, "end_header\n"]).encode() + body), skip_materials=True)
    rows = loaded["metadata"]["_ply_raw"]["rows"]["data"]
    lists = {name: rows[name] for name, _, length in element.properties if length is not None}
    if any(np.ptp(values["f0"]) for values in lists.values()):
        raise ValueError("lists of several lengths")
    return record_fields(rows) | {name: values["f1"].reshape(len(rows), -1) for name, values in lists.items()}


def _read_ragged(body: memoryview, element: Element, count: int) -> tuple[Columns, int]:
    offset = 0

    def take(dtype: np.dtype, length: int) -> np.ndarray:
        nonlocal offset
        if length < 0:
            raise ValueError("a list has a negative length")
        offset += length * dtype.itemsize
        return np.frombuffer(body, dtype, length, offset - length * dtype.itemsize)

    return _columns(element, [_row(element, take) for _ in range(count)]), offset


def _row(element: Element, take: Callable[[np.dtype, int], np.ndarray]) -> list[Any]:
    return [
        take(dtype, 1)[0] if length is None else take(dtype, int(take(length, 1)[0]))
        for _, dtype, length in element.properties
    ]


def _columns(element: Element, rows: list[list[Any]]) -> Columns:
    columns = {each: [row[index] for row in rows] for index, each in enumerate(element.properties)}
    return {name: np.array(values) if length is None else values for (name, _, length), values in columns.items()}
