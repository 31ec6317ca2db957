"""STL through trimesh, and OFF and OBJ through NumPy.

trimesh drops an OFF file's colours and normals. In OBJ, it misreads relative indices and drops or repeats vertices.
"""

import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from dm3d_plugin.data.files import checks
from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.data.files.columns import named_cloud
from dm3d_plugin.data.files.lines import (
    Line,
    blocks,
    check_exhausted,
    line_error,
    open_lines,
    parse_numbers,
    read_numbers,
)
from dm3d_plugin.data.files.polygons import NO_FACES, read_polygons, triangulate
from dm3d_plugin.errors import InputError

XYZ, NORMAL, RGB = ["x", "y", "z"], ["nx", "ny", "nz"], ["red", "green", "blue"]
STL_HEADER_BYTES, STL_TRIANGLE_BYTES = 84, 50
TEXT_BYTES_A_POINT = 300  # more than a vertex takes in OBJ or STL, with its share of the faces


def read_off(path: Path) -> Cloud:
    with open_lines(path) as lines:
        line = next(lines, (1, ""))
        # ModelNet runs the counts into the keyword: "OFF490 518 0".
        keyword = re.match(r"\s*((?:ST)?C?N?C?)OFF", line[1], re.IGNORECASE)
        if keyword is None:
            raise line_error(line, "an OFF file starts with OFF, COFF or NOFF")
        if not (counts := line[1][keyword.end() :].split()):
            line = next(lines, line)
            counts = line[1].split()
        if len(counts) < 2 or not all(count.isdecimal() for count in counts):
            raise line_error(line, "the header is truncated or lacks the numbers of vertices and faces")
        vertex_count, face_count = int(counts[0]), int(counts[1])
        checks.check_limit(vertex_count)
        first = list(islice(lines, 1))
        names = XYZ + NORMAL * ("N" in keyword[1].upper()) + RGB * ("C" in keyword[1].upper())
        width = max(len(first[0][1].split()) if first else 0, 3)
        lines = chain(first, lines)
        table = read_numbers(lines, vertex_count, width, "vertices")
        faces = read_polygons(lines, face_count)
        if len(counts) < 3 or int(counts[2]) == 0:  # Otherwise a list of edges may follow.
            check_exhausted(lines)
    return named_cloud(_fields(table, names), faces)


def read_obj(path: Path) -> Cloud:
    _check_text_size(path)
    vertices: list[np.ndarray] = []
    normals, faces, count = [np.empty((0, 3))], [NO_FACES], 0
    with open_lines(path) as lines:
        for block in blocks(_continued(lines)):
            rows: dict[str, list[Line]] = {"v": [], "vn": [], "f": []}
            defined = []  # how many vertices come before each face
            for number, text in block:
                keyword, *values = text.split(None, 1)
                if keyword in rows:
                    if not values:
                        raise line_error((number, text), "the row is truncated")
                    rows[keyword].append((number, values[0]))
                    if keyword == "f":
                        defined.append(count + len(rows["v"]))
            if rows["v"]:
                vertices.append(_obj_vertices(rows["v"]))
                checks.check_limit(count := count + len(rows["v"]))
            if rows["vn"]:
                normals.append(parse_numbers(rows["vn"], 3))
            if rows["f"]:
                faces.append(_obj_faces(rows["f"], defined))
    if not vertices:
        raise InputError("it holds no vertices (rows that start with v), so it is truncated or not in OBJ format")
    width = min(part.shape[1] for part in vertices)
    fields = _fields(np.concatenate([part[:, :width] for part in vertices]), XYZ + RGB * (width >= 6))
    triangles, normal = np.concatenate(faces), np.concatenate(normals)
    if len(normal) == count and len(triangles) == 0:  # In a mesh, normals belong to the corners of faces.
        fields |= _fields(normal, NORMAL)
    _check_obj_comments(path, count, len(triangles))
    return named_cloud(fields, triangles)


def read_stl(path: Path) -> Cloud:
    with path.open("rb") as stream:
        start = stream.read(512)
    # Binary files may start with "solid" too, but only they hold zero bytes: in the triangle count, at the least.
    if b"\0" not in start and b"solid" in start.lower() or start.startswith((b"\xff\xfes\0", b"\xfe\xff\0s")):
        return _read_text_stl(path)
    if len(start) < STL_HEADER_BYTES or b"\0" not in start and path.stat().st_size < 2**24:
        raise InputError("it is truncated or not in STL format")
    declared = int.from_bytes(start[80:STL_HEADER_BYTES], "little")
    checks.check_complete((path.stat().st_size - STL_HEADER_BYTES) // STL_TRIANGLE_BYTES, declared, "triangles")
    checks.check_limit(3 * declared)
    with path.open("rb") as stream:
        corners = _stl_corners(stream.read(STL_HEADER_BYTES + declared * STL_TRIANGLE_BYTES))
        checks.check_padding(stream.read(4096))
    return named_cloud(_fields(corners, XYZ), np.arange(len(corners)).reshape(-1, 3))


def _read_text_stl(path: Path) -> Cloud:
    """Corners at the same position become one vertex, numbered in order of first appearance."""
    _check_text_size(path)
    with open_lines(path) as lines:
        text = "".join(text for _, text in lines).lower().replace(",", ".")
    if not re.match(r"\s*end\s?solid", text.rstrip().rpartition("\n")[2]):
        raise InputError("it is truncated: its last line is not endsolid")
    rows = re.findall(r"^\s*(vertex.*\n)", text, re.MULTILINE)
    checks.check_limit(len(rows))
    corners = _stl_corners("".join(["solid\n", *rows, "endsolid"]).encode(errors="replace"))
    if len(corners) != len(rows) or len(corners) % 3:
        raise InputError(f"its {len(rows):,} vertices do not make whole triangles")
    _, first, inverse = np.unique((corners + 0.0).view("V24").ravel(), return_index=True, return_inverse=True)
    kept = np.sort(first)
    return named_cloud(_fields(corners[kept], XYZ), np.searchsorted(kept, first)[inverse].reshape(-1, 3))


def _stl_corners(content: bytes) -> np.ndarray:
    from trimesh.exchange.stl import load_stl

    with checks.decoding("STL"):
        return load_stl(io.BytesIO(content)).get("vertices", np.empty((0, 3)))


def _fields(table: np.ndarray, names: list[str]) -> dict[str, np.ndarray]:
    """The table's columns. Those past the end of `names` go by their number."""
    return {names[i] if i < len(names) else str(i + 1): column for i, column in enumerate(table.T)}


def _check_text_size(path: Path) -> None:
    checks.check_limit(path.stat().st_size // TEXT_BYTES_A_POINT, "points or more, judging by its size")


def _continued(lines: Iterator[Line]) -> Iterator[Line]:
    """OBJ's rows, which go on in the next line after a backslash."""
    for number, text in lines:
        while "\\" in text and text.rstrip().endswith("\\") and text.lstrip().startswith(("v", "f")):
            text = f"{text.rstrip()[:-1]} {next(lines, (0, ''))[1]}"
        yield number, text


def _obj_vertices(rows: list[Line]) -> np.ndarray:
    try:
        return parse_numbers(rows, max(len(rows[0][1].split()), 3))
    except InputError:
        # Only some of a file's objects may have colours. But a last row that is alone in having none was cut short.
        *above, last = (len(text.split()) for _, text in rows)
        if not {*above, last} <= {3, 4, 6, 7} or last < min(above, default=0):
            raise
        return parse_numbers([(number, " ".join(text.split()[:3])) for number, text in rows], 3)


def _obj_faces(rows: list[Line], defined: list[int]) -> np.ndarray:
    """[F, 3] triangles. OBJ counts vertices from 1, or back from the last one defined."""
    corners = rows[-1][1].split()
    first, last = (len(re.sub(r"-?\d+", "0", corner)) for corner in (corners[0], corners[-1]))
    if not rows[-1][1].endswith("\n") and last < first:
        raise line_error(rows[-1], "the face is truncated")
    texts = re.sub(r"/\S*", "", "\n".join(text.strip() for _, text in rows)).split("\n")
    try:
        table = np.loadtxt(texts, np.int64, comments=None, ndmin=2)
        if table.shape[1] >= 3 and len(table) == len(rows):
            return triangulate(np.where(table < 0, table + np.array(defined)[:, None], table - 1))
    except ValueError:
        pass  # Row by row, for polygons of several sizes and to name the line at fault.
    polygons = []
    for row, text, count in zip(rows, texts, defined, strict=True):
        if not re.fullmatch(r"-?\d+(\s+-?\d+){2,}", text):
            raise line_error(row, "the face is truncated or damaged: it needs three vertex numbers or more")
        polygons.append([index + count if index < 0 else index - 1 for index in map(int, text.split())])
    return triangulate(polygons)


def _check_obj_comments(path: Path, vertices: int, triangles: int) -> None:
    """OBJ declares no counts, but MeshLab and Open3D note them in its first comments."""
    with path.open("rb") as stream:
        start = stream.read(1024).decode(errors="replace")
    for what, found in [("vertices", vertices), ("faces", triangles), ("triangles", triangles)]:
        if noted := re.search(rf"^# (?:number of )?{what}: (\d+)\s*$", start, re.IGNORECASE | re.MULTILINE):
            checks.check_complete(found, int(noted[1]), what)
