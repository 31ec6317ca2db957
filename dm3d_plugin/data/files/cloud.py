"""A cloud as a file holds it."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from dm3d_plugin.data.files.units import Unit
from dm3d_plugin.errors import InputError

UNLABELLED = -1
LABEL_NAMES = ("label", "labels", "segment", "seg", "semantic", "class", "classification", "part", "segment20")


@dataclasses.dataclass(frozen=True, eq=False)
class Cloud:
    """Every point or mesh vertex of a file, in the file's order and coordinates."""

    coord: np.ndarray  # [N, 3] float64; a sensor's NaN rows are kept
    color: np.ndarray | None = None  # [N, 3] uint8
    normal: np.ndarray | None = None  # [N, 3] float32; zeros where the file has NaN
    fields: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # the file's columns, in order, each [N]
    faces: np.ndarray | None = None  # [F, 3] int64, for a mesh
    source: Path | None = None
    unit: Unit | None = None  # of `coord`, if the file states one
    predicted: frozenset[str] = frozenset()  # the fields that `dm3d predict` wrote
    color_doubt: str | None = None  # why columns that may hold a colour were not read as one
    records: tuple[Any, ...] = dataclasses.field(default=(), repr=False)  # a LAZ file's, if kept to be written again

    def __len__(self) -> int:
        return len(self.coord)

    @property
    def finite(self) -> np.ndarray:
        """[N] bool: the rows that have a position."""
        x, y, z = self.coord.T
        return np.asarray(np.isfinite(x) & np.isfinite(y) & np.isfinite(z))

    def take(self, rows: np.ndarray) -> Cloud:
        """The points that an index or a mask selects, without faces."""
        return dataclasses.replace(
            self,
            coord=self.coord[rows],
            color=None if self.color is None else self.color[rows],
            normal=None if self.normal is None else self.normal[rows],
            fields={name: values[rows] for name, values in self.fields.items()},
            faces=None,
            records=(),
        )

    def in_metres(self) -> Cloud:
        """The cloud with `coord` converted from its `unit`. One that states no unit stays as it is."""
        if self.unit is None or self.unit.is_metre:
            return self
        return dataclasses.replace(self, coord=self.unit.to_metres(self.coord), unit=Unit("metre"))

    def without_palette(self) -> Cloud:
        """The cloud without its colours, if they only show predicted labels."""
        return dataclasses.replace(self, color=None) if "red" in self.predicted else self

    def has_field(self, name: str) -> bool:
        return self._spelling(name) is not None

    def field(self, name: str | int) -> np.ndarray:
        """[N] values of a field, by name in any case, or by column number: 1 is the first, and -1 the last."""
        return self.fields[self._own_name(name)]

    def label_field(self, name: str | int | None = None) -> str:
        """The file's own name for a field, or for the first of `LABEL_NAMES` that is present.

        A field that is `predicted` is chosen only if there is no other.
        """
        if name is not None:
            return self._own_name(name)
        if not (present := list(filter(None, map(self._spelling, LABEL_NAMES)))):
            raise self._error("no field is named as a label, so say which one holds the labels")
        return min(present, key=self.predicted.__contains__)

    def labels(self, name: str | int | None = None) -> np.ndarray:
        """[N] labels from the field that `label_field` gives.

        Class names stay strings. Numbers become int64, with `UNLABELLED` where the value is missing.
        """
        name = self.label_field(name)
        values = self.fields[name]
        if values.dtype.kind in "OSU":
            return values.astype(str)
        if values.dtype.kind == "f":
            values = np.where(np.isfinite(values), values, UNLABELLED)
            if len(fractions := values[values != np.rint(values)]):
                raise self._error(f"field {name!r} holds {fractions[0]:g}, and labels are whole numbers or names")
        return values.astype(np.int64)

    def _own_name(self, name: str | int) -> str:
        name, names = str(name), list(self.fields)
        if (found := name if name in self.fields else self._spelling(name)) is not None:
            return found
        if name.removeprefix("-").isdecimal() and 0 < abs(number := int(name)) <= len(names):
            return names[number - 1 if number > 0 else number]
        raise self._error(f"it has no field {name!r}")

    def _spelling(self, name: str) -> str | None:
        # CloudCompare puts "scalar_" before the names of the fields that it saves.
        return next(
            (own for own in self.fields if name.lower() in (own.lower(), own.lower().removeprefix("scalar_"))), None
        )

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self.source or 'The cloud'}: {cause}. Its fields: {', '.join(self.fields) or 'none'}")
