"""The unit that a LAS file's coordinate system states, and the way from it to metres."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dm3d_plugin.errors import InputError

if TYPE_CHECKING:
    from laspy import LasHeader

# GeoTIFF's keys. laspy reads only those that name a whole horizontal system.
MODEL_TYPE, LINEAR_UNIT, VERTICAL_SYSTEM, VERTICAL_UNIT = 1024, 3076, 4096, 4099
PROJECTED = 1
COARSEST_DEGREES = 1e-5  # about a metre
REPROJECT = "Project it to a map system such as UTM"


@dataclass(frozen=True)
class Unit:
    """What a file's coordinates are measured in."""

    name: str
    horizontal: float = 1.0  # metres in one unit; for angles, degrees in one unit
    vertical: float = 1.0
    centre: tuple[float, float] | None = None  # for angles: the longitude and latitude to project about
    fault: str | None = None  # why the coordinates cannot be converted

    @property
    def is_metre(self) -> bool:
        return (self.horizontal, self.vertical, self.centre, self.fault) == (1, 1, None, None)

    def to_metres(self, coord: np.ndarray) -> np.ndarray:
        """[N, 3] from [N, 3]. Angles go through a transverse Mercator projection about `centre`."""
        if self.fault:
            raise InputError(self.fault)
        if self.is_metre:
            return coord
        coord = coord * [self.horizontal, self.horizontal, self.vertical]
        if self.centre is not None:
            from pyproj import Proj

            project = Proj(proj="tmerc", lon_0=self.centre[0], lat_0=self.centre[1], ellps="WGS84")
            coord[:, 0], coord[:, 1] = project(coord[:, 0], coord[:, 1])
            coord[np.isinf(coord)] = 0  # strays on the other side of the earth
        return coord


def las_unit(header: LasHeader, middle: np.ndarray) -> Unit | None:
    """The unit of a file whose points lie about `middle` [3], or None if it states none.

    Heights without a unit of their own have that of x and y, or are metres where those are angles.
    """
    records = [record for record in (*header.vlrs, *(header.evlrs or ())) if record.user_id == "LASF_Projection"]
    if not records:
        return None
    from pyproj import CRS
    from pyproj.database import get_units_map
    from pyproj.exceptions import CRSError

    keys = {key.id: key.value_offset for record in records for key in getattr(record, "geo_keys", ())}
    crs = None
    for record in sorted(records, key=lambda record: not hasattr(record, "string")):  # WKT goes first
        with suppress(CRSError):
            crs = crs or (record.parse_crs() if hasattr(record, "parse_crs") else None)
    if crs is not None and crs.is_geocentric:
        return Unit("geocentric", fault=f"its coordinates are geocentric, so z is not up. {REPROJECT}")
    # A projection of the user's own is stored beside the geographic system that it starts from.
    is_projected = keys.get(MODEL_TYPE) == PROJECTED or abs(middle[0]) > 400 or abs(middle[1]) > 100
    is_angles = crs is not None and crs.is_geographic and not is_projected

    axes = list(crs.axis_info) if crs is not None else []
    with suppress(CRSError):
        axes += CRS.from_epsg(keys[VERTICAL_SYSTEM]).axis_info if VERTICAL_SYSTEM in keys else []
    lengths = {unit.code: (unit.name, unit.conv_factor) for unit in get_units_map("EPSG", "linear").values()}
    flat = [(axis.unit_name, axis.unit_conversion_factor) for axis in axes if axis.direction != "up"]
    heights = [(axis.unit_name, axis.unit_conversion_factor) for axis in axes if axis.direction == "up"]
    if crs is not None and crs.is_geographic and not is_angles:
        flat = []
    # A unit's own key overrides that of a system's code, but not a WKT record.
    has_wkt = any(getattr(record, "string", "") for record in records)
    for found, key in (flat, LINEAR_UNIT), (heights, VERTICAL_UNIT):
        if str(keys.get(key)) in lengths and not (is_angles and found is flat):
            found.insert(len(found) if has_wkt else 0, lengths[str(keys[key])])
    if not flat and not heights:
        return None
    flat = flat or [("metre", 1.0)]
    (name, horizontal), (height_name, vertical) = flat[0], (heights or ([("metre", 1.0)] if is_angles else flat))[0]
    name = name if name == height_name else f"{name}, heights in {height_name}"
    if not is_angles:
        return Unit(name, horizontal, vertical)
    degrees = float(np.degrees(horizontal))
    if (step := max(header.scales[:2]) * degrees) > COARSEST_DEGREES * 1.001:
        return Unit(name, fault=f"its x and y are degrees, rounded to {step:g}, which is over a metre. Export it anew")
    return Unit(name, degrees, vertical, (round(middle[0] * degrees, 2), round(middle[1] * degrees, 2)))
