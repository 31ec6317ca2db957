"""From a mesh file's polygons to triangles."""

from collections.abc import Iterator, Sequence

import numpy as np

from dm3d_plugin.data.files.lines import Line, declared_blocks, line_error

NO_FACES = np.empty((0, 3), dtype=np.int64)


def triangulate(polygons: np.ndarray | Sequence[Sequence[int]]) -> np.ndarray:
    """[F, 3] int64: a fan of triangles for each polygon, in order. Points and edges give none."""
    if len(polygons) == 0:
        return NO_FACES
    if isinstance(polygons, np.ndarray) and polygons.ndim == 2:
        sizes, corners = np.full(len(polygons), polygons.shape[1]), polygons.ravel()
    else:
        sizes, corners = np.array([len(polygon) for polygon in polygons]), np.concatenate(list(polygons))
    fans = np.maximum(sizes - 2, 0)
    hub = np.repeat(np.cumsum(sizes) - sizes, fans)
    rim = hub + 1 + np.arange(len(hub)) - np.repeat(np.cumsum(fans) - fans, fans)
    return np.stack([corners[hub], corners[rim], corners[rim + 1]], axis=1).astype(np.int64)


def read_polygons(lines: Iterator[Line], count: int) -> np.ndarray:
    """[F, 3] triangles from `count` rows as OFF and PLY write them: a size, that many vertices, and perhaps more."""
    return np.concatenate([NO_FACES, *(triangulate(_parse(block)) for block in declared_blocks(lines, count, "faces"))])


def _parse(block: list[Line]) -> np.ndarray | list[list[int]]:
    try:
        size = len(_parse_row(block[0]))
        table = np.loadtxt([text for _, text in block], np.int64, comments=None, usecols=range(size + 1), ndmin=2)
        if (table[:, 0] == size).all():
            return table[:, 1:]
    except ValueError:
        pass  # Row by row, for polygons of several sizes and to name the line at fault.
    return [_parse_row(line) for line in block]


def _parse_row(line: Line) -> list[int]:
    size, *cells = line[1].split()
    if not size.isdecimal() or not all(cell.isdecimal() for cell in cells[: int(size)]):
        raise line_error(line, "a face is a count followed by vertex numbers")
    if len(cells) < int(size):
        raise line_error(line, f"the face is truncated: it has {len(cells)} of its {size} vertices")
    return [int(cell) for cell in cells[: int(size)]]
