"""Identifies the angular rate columns of a table, and their units, by name."""

import math
import re
from typing import NamedTuple

from jaxcam.errors import JaxcamError
from jaxcam.io.tables.names import format_names, normalize_name
from jaxcam.io.tables.table import Table

# In order of preference. In a table that has "wx", "gx" can be gravity.
_SENSOR_PATTERNS = (
    "gyro?(scope)?",
    "(?!.*(acc|mag|bias|drift|offset|angle|std|var)).*(gyr|ang(ular)?(vel|rate)|rotationrate).*",
    "w|ω|omega|wrss|rate",
    "g",
    "",
)
_COLUMN_NAME = re.compile(
    r"(?P<prefix>.*?)(?P<axis>[xyz])(?P<suffix>gyro?(?:scope)?)?"
    r"(?:(?:in)?(?:(?P<rad>rad(?:ians?)?)|(?P<deg>deg(?:rees?)?|dps))(?:per|p)?(?:s|sec|second)?1?)?"
)


class RateColumn(NamedTuple):
    rank: int
    """The index in `_SENSOR_PATTERNS`."""
    sensor: str
    axis: str
    radians_per_unit: float
    """1 if the name has no unit."""
    is_generic: bool
    """Whether the name is only the axis, so that it could belong to any sensor."""


def parse_rate_column(name: str) -> RateColumn | None:
    """Returns None unless `name` is that of an angular rate."""
    # Some loggers write the degree sign as an ordinal indicator or a replacement character.
    name = re.sub("[°º\ufffd](?=/s)", "deg", name)
    # Betaflight numbers the axes, as in gyroADC[0].
    name = re.sub(r"\[([012])\]", lambda match: "xyz"[int(match[1])], name)
    if not (match := _COLUMN_NAME.fullmatch(normalize_name(name))):
        return None
    sensor, axis = match["prefix"] + (match["suffix"] or ""), match["axis"]
    scale = math.radians(1) if match["deg"] else 1.0
    for rank, pattern in enumerate(_SENSOR_PATTERNS):
        if re.fullmatch(pattern, sensor):
            return RateColumn(rank, sensor, axis, scale, is_generic=match[0] == axis)
    return None


def find_rate_columns(table: Table) -> dict[int, RateColumn]:
    """Returns the columns for x, y and z, in that order, by their indices in `table`."""
    columns = {
        i: column for i, name in enumerate(table.names) if (column := parse_rate_column(name))
    }
    if not columns:
        raise JaxcamError(f"{table.path} has no gyro columns; it has {format_names(table.names)}")
    # Of two variants, the longer name is the raw or uncalibrated one.
    best = min(columns.values(), key=lambda c: (c.rank, len(c.sensor), c.is_generic))
    indices = [
        i for i, c in columns.items() if (c.sensor, c.is_generic) == (best.sensor, best.is_generic)
    ]
    indices.sort(key=lambda index: columns[index].axis)
    if [columns[index].axis for index in indices] != ["x", "y", "z"]:
        raise JaxcamError(
            f"{table.path} needs one gyro column each for x, y and z; "
            f"it has {format_names(table.names)}"
        )
    return {index: columns[index] for index in indices}
