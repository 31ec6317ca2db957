"""Which of a file's columns are the coordinates, the colour and the normal."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from dm3d_plugin.data.files.cloud import Cloud
from dm3d_plugin.errors import InputError

# For each of three components, a pattern for its name in lower case without units or punctuation.
COORD = tuple(
    rf"(?:pos|position|points?|coord|coordinates?|vertex)?(?:{axis})(?:pos|position|coord|coordinate)?(?:[cm]?m|ft)?"
    rf"|(?:points|coord|coordinates){index}"
    for index, axis in enumerate(["x|east|easting", "y|north|northing", "z|elev|elevation|height|alt|altitude"])
)
COLOR = tuple(rf"(?:diffuse|colou?r)?(?:{name[0]}|{name})|{name[0]}f" for name in ["red", "green", "blue"])
NORMAL = tuple(rf"(?:n|normals?){axis}|normals{index}" for index, axis in enumerate("xyz"))
TWO_COLORS = (
    "columns {} to {} may be an intensity and a colour, or a colour and a label. Add a first row that names the columns"
)
UNITS = re.compile(r"\s*(\(.*?\)|\[.*?\])")


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", UNITS.sub("", name)).lower()


def find_triple(names: Iterable[str], patterns: Sequence[str]) -> list[str] | None:
    """The three names that match the patterns. The shortest wins, so `z` is preferred to `height`."""
    by_length = sorted(names, key=lambda name: len(plain_name(name)))
    found = [next((name for name in by_length if re.fullmatch(p, plain_name(name))), "") for p in patterns]
    return found if all(found) else None


def named_cloud(
    fields: dict[str, np.ndarray], faces: np.ndarray | None = None, axes: Sequence[str] | None = None
) -> Cloud:
    """A cloud from columns whose names say what they hold. `axes` names the coordinates where theirs do not."""
    axes = axes or find_triple(fields, COORD)
    if axes is None:
        raise InputError(f"it has no fields x, y and z, only {', '.join(fields) or 'none'}")
    numeric = [name for name, values in fields.items() if values.dtype.kind in "iuf"]
    if not set(axes) <= set(numeric):
        raise InputError(f"its coordinates ({', '.join(axes)}) are not all numbers")
    color, normal = (find_triple(numeric, patterns) for patterns in (COLOR, NORMAL))
    with np.errstate(invalid="ignore"):  # signalling NaNs
        coord = np.stack([fields[name] for name in axes], axis=1, dtype=np.float64, casting="unsafe")
    return Cloud(
        coord=coord,
        color=as_color([fields[name] for name in color]) if color else None,
        normal=as_normal([fields[name] for name in normal]) if normal else None,
        fields=fields,
        faces=faces,
    )


def unnamed_cloud(fields: dict[str, np.ndarray], axes: Sequence[str], intensity_first: bool = False) -> Cloud:
    """A cloud from columns whose names say nothing.

    After the coordinates, the first three adjacent columns of unit length are the normal, and the first three of whole
    numbers up to 255, or of fractions, are the colour. `intensity_first` is the order of PTS: x y z intensity r g b.
    """
    cloud = named_cloud(fields, axes=axes)
    names = list(fields)
    rest = names[names.index(axes[-1]) + 1 :]
    intensity = rest.pop(0) if intensity_first and len(rest) % 3 == 1 else None
    finite = np.flatnonzero(cloud.finite)
    probe = finite[:: len(finite) // 10_000 + 1]
    triples = {  # the values [n, 3] of the three columns from each start
        start: np.stack([fields[name][probe] for name in rest[start : start + 3]], axis=1).astype(np.float64)
        for start in range(len(rest) - 2)
        if len(probe) and all(fields[name].dtype.kind in "iuf" for name in rest[start : start + 3])
    }
    normal = next((start for start, values in triples.items() if _looks_like_normal(values)), None)
    colors = [
        s for s, values in triples.items() if (normal is None or abs(s - normal) > 2) and _looks_like_color(values)
    ]
    color, doubt = next(iter(colors), None), None
    if color is not None and color + 1 in colors:
        color = _choose_color(triples, color)
        doubt = TWO_COLORS.format(rest[colors[0]], rest[colors[0] + 3]) if color is None else None
    if color == 1 and len(rest) == 4:
        intensity = rest[0]
    return Cloud(
        coord=cloud.coord,
        color=None if color is None else as_color([fields[name] for name in rest[color : color + 3]]),
        normal=None if normal is None else as_normal([fields[name] for name in rest[normal : normal + 3]]),
        fields={"intensity" if name == intensity and name.isdecimal() else name: fields[name] for name in fields},
        color_doubt=doubt,
    )


def _looks_like_normal(values: np.ndarray) -> bool:
    return bool(np.mean(abs(np.linalg.norm(values, axis=1) - 1) < 0.02) > 0.9)


def _looks_like_color(values: np.ndarray) -> bool:
    in_range = max(np.mean(values == np.rint(values).clip(0, 255)), np.mean(values == values.clip(0, 1))) > 0.99
    # Two columns of zeros and a label are not a colour.
    return bool(in_range and (values.any(axis=0).sum() > 1 or values.max() == 255))


def _choose_color(triples: dict[int, np.ndarray], first: int) -> int | None:
    """Of two triples that overlap, the one whose columns are alike, as a colour's channels are; or None."""
    columns = np.column_stack([triples[first], triples[first + 1][:, 2]]).T  # [4, n]
    columns = np.nan_to_num(columns, posinf=0, neginf=0)
    levels = np.array([len(np.unique(column)) for column in columns])
    # An outer column is odd if its number of levels, or its top level, is far from those of both inner ones.
    traits = np.log(np.stack([levels, np.percentile(columns, 99, axis=1).clip(1e-3)]))
    odd = [(abs(traits[:, 1:3] - traits[:, [end]]) > np.log(3)).all(axis=1).any() for end in (0, 3)]
    if not any(odd) and levels.min() > 32:
        likeness = np.corrcoef(columns)[[0, 3], 1:3].mean(axis=1)
        odd = list((likeness < likeness.max() - 0.3) & (likeness.max() > 0.7))
    return None if odd[0] == odd[1] else first + int(odd[0])


def as_color(channels: Sequence[np.ndarray]) -> np.ndarray:
    """[N, 3] uint8 from three columns that run to 1, to 255 or to 65,535. Most values decide which, not the largest."""
    if all(channel.dtype == np.uint8 for channel in channels):
        return np.stack(list(channels), axis=1)
    sample = np.concatenate([channel[:: len(channel) // 100_000 + 1] for channel in channels])
    lit = sample[np.isfinite(sample) & (sample > 0)]
    bright = np.percentile(lit, 75, method="lower") if len(lit) else 255
    scale = np.float32(255 if bright <= 1 else 1 if bright <= 255 else 1 / 257)
    color = np.empty((len(channels[0]), 3), np.uint8)
    for out, channel in zip(color.T, channels, strict=True):
        values = np.nan_to_num(channel.astype(np.float32), copy=False, posinf=0, neginf=0)
        values.clip(0, 2**16, out=values)
        values *= scale
        out[:] = np.rint(values, out=values).clip(0, 255, out=values)
    return color


def as_normal(components: Sequence[np.ndarray]) -> np.ndarray:
    """[N, 3] float32 from three columns, with zeros where the normal could not be estimated."""
    with np.errstate(invalid="ignore"):
        normal = np.stack(list(components), axis=1, dtype=np.float32, casting="unsafe")
    return np.nan_to_num(normal, copy=False, posinf=0, neginf=0)


def numbered_fields(table: np.ndarray) -> dict[str, np.ndarray]:
    """The columns of an [N, C] array, named from "1"."""
    return {str(number): column for number, column in enumerate(table.T, 1)}


def record_fields(records: np.ndarray) -> dict[str, np.ndarray]:
    """Copies, in native byte order, of a record array's columns that hold one value for each point."""
    columns = {name: records[name] for name in records.dtype.names or ()}
    return {
        name: np.array(column, dtype=column.dtype.newbyteorder("="))
        for name, column in columns.items()
        if column.ndim == 1 and column.dtype.kind in "biufSU"
    }


def as_records(columns: dict[str, np.ndarray], byte_order: str) -> np.ndarray:
    types = [(name, column.dtype.newbyteorder(byte_order)) for name, column in columns.items()]  # type: ignore[arg-type]
    return np.rec.fromarrays(list(columns.values()), types)


def extended_rows(body: bytes | memoryview, row_bytes: int, records: np.ndarray) -> np.ndarray:
    """[N, bytes] uint8: the first rows of a binary table, each followed by its record."""
    rows = np.frombuffer(body, np.uint8, len(records) * row_bytes).reshape(len(records), -1)
    return np.hstack([rows, np.frombuffer(records.data, np.uint8).reshape(len(records), -1)])
