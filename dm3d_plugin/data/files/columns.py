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
    return Cloud(
        coord=_stack(fields, axes, np.float64),
        color=as_color(_stack(fields, color, np.float32)) if color else None,
        normal=as_normal(_stack(fields, normal, np.float32)) if normal else None,
        fields=fields,
        faces=faces,
    )


def unnamed_cloud(fields: dict[str, np.ndarray], axes: Sequence[str], intensity_first: bool = False) -> Cloud:
    """A cloud from columns whose names say nothing.

    After the coordinates, the first three adjacent columns of unit length are the normal, and the first three of whole
    numbers up to 255, or of fractions, are the colour. `intensity_first` is the order of PTS: x y z intensity r g b.
    """
    coord = named_cloud(fields, axes=axes).coord
    names = list(fields)
    rest = names[names.index(axes[-1]) + 1 :]
    if intensity_first and len(rest) % 3 == 1:
        rest = rest[1:]
    finite = np.flatnonzero(np.isfinite(coord).all(axis=1))
    probe = finite[:: len(finite) // 10_000 + 1]
    color = normal = None
    while len(rest) >= 3 and len(probe):
        triple, rest = rest[:3], rest[1:]
        if any(fields[name].dtype.kind not in "iuf" for name in triple):
            continue
        values = np.stack([fields[name][probe] for name in triple], axis=1).astype(np.float64)
        if normal is None and np.mean(abs(np.linalg.norm(values, axis=1) - 1) < 0.02) > 0.9:
            normal, rest = as_normal(_stack(fields, triple, np.float32)), rest[2:]
        elif color is None and _looks_like_color(values):
            color, rest = as_color(_stack(fields, triple, np.float32)), rest[2:]
    return Cloud(coord, color, normal, fields)


def _looks_like_color(values: np.ndarray) -> bool:
    in_range = (values == np.rint(values).clip(0, 255)).all() or (values == values.clip(0, 1)).all()
    # Two columns of zeros and a label are not a colour.
    return bool(in_range and (values.any(axis=0).sum() > 1 or values.max() == 255))


def as_color(values: np.ndarray) -> np.ndarray:
    """[N, 3] uint8 from colours that run to 1, to 255 or to 65,535."""
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    brightest = values.max(initial=0)
    values *= 255 if brightest <= 1 else 1 if brightest <= 255 else 1 / 257
    return np.rint(values).clip(0, 255).astype(np.uint8)


def as_normal(values: np.ndarray) -> np.ndarray:
    """[N, 3] float32, with zeros where the normal could not be estimated."""
    return np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)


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


def _stack(fields: dict[str, np.ndarray], names: Sequence[str], dtype: type) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return np.stack([fields[name] for name in names], axis=1, dtype=dtype, casting="unsafe")
