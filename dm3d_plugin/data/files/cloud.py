"""A cloud as a file holds it."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np

from dm3d_plugin.errors import InputError

UNLABELLED = -1
LABEL_NAMES = ("label", "labels", "segment", "seg", "semantic", "class", "classification", "part")


@dataclasses.dataclass(frozen=True, eq=False)
class Cloud:
    """Every point or mesh vertex of a file, in the file's order and coordinates."""

    coord: np.ndarray  # [N, 3] float64; a sensor's NaN rows are kept
    color: np.ndarray | None = None  # [N, 3] uint8
    normal: np.ndarray | None = None  # [N, 3] float32; zeros where the file has NaN
    fields: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the file's columns, in order, each [N]
    faces: np.ndarray | None = None  # [F, 3] int64, for a mesh
    source: Path | None = None

    def __len__(self) -> int:
        return len(self.coord)

    @property
    def finite(self) -> np.ndarray:
        """[N] bool: the rows that have a position."""
        return np.asarray(np.isfinite(self.coord).all(axis=1))

    def take(self, rows: np.ndarray) -> Cloud:
        """The points that an index or a mask selects, without faces."""
        return Cloud(
            coord=self.coord[rows],
            color=None if self.color is None else self.color[rows],
            normal=None if self.normal is None else self.normal[rows],
            fields={name: values[rows] for name, values in self.fields.items()},
            source=self.source,
        )

    def has_field(self, name: str) -> bool:
        return self._spelling(name) is not None

    def field(self, name: str | int) -> np.ndarray:
        """[N] values of a field, by name in any case, or by column number: 1 is the first, and -1 the last."""
        name, columns = str(name), list(self.fields.values())
        if (found := name if name in self.fields else self._spelling(name)) is not None:
            return self.fields[found]
        if name.removeprefix("-").isdecimal() and 0 < abs(number := int(name)) <= len(columns):
            return columns[number - 1 if number > 0 else number]
        raise self._error(f"it has no field {name!r}")

    def labels(self, name: str | int | None = None) -> np.ndarray:
        """[N] labels from the named field, or from the first of `LABEL_NAMES` that is present.

        Class names stay strings. Numbers become int64, with `UNLABELLED` where the value is missing.
        """
        if name is None:
            name = next(filter(None, map(self._spelling, LABEL_NAMES)), None)
        if name is None:
            raise self._error("no field is named as a label, so say which one holds the labels")
        values = self.field(name)
        if values.dtype.kind in "OSU":
            return values.astype(str)
        if values.dtype.kind == "f":
            values = np.where(np.isfinite(values), values, UNLABELLED)
            if len(fractions := values[values != np.rint(values)]):
                raise self._error(f"field {name!r} holds {fractions[0]:g}, and labels are whole numbers or names")
        return values.astype(np.int64)

    def _spelling(self, name: str) -> str | None:
        # CloudCompare puts "scalar_" before the names of the fields that it saves.
        return next(
            (own for own in self.fields if name.lower() in (own.lower(), own.lower().removeprefix("scalar_"))), None
        )

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self.source or 'The cloud'}: {cause}. Its fields: {', '.join(self.fields) or 'none'}")
