"""Finds and reads the time column of a log."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError
from jaxcam.io.tables.names import normalize_name, split_words
from jaxcam.io.tables.numbers import Column, is_number
from jaxcam.io.tables.table import Table

SI_UNITS_S = 1.0, 1e-3, 1e-6, 1e-9
"""The candidates for a time column whose name has no unit."""

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "μs", "usec", "microsec", "micros", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nsec", "nanosec", "nanos", "nanoseconds"), 1e-9),
}
# These are too easily part of another name, so they count only as a word after a time-like word.
_SECONDS_PER_LONG_UNIT = {"min": 60.0, "minutes": 60.0, "h": 3600.0, "hours": 3600.0}
# In order of preference. A spreadsheet preserves elapsed seconds, but rounds Unix times.
_STANDARD_NAMES = (
    *("secondselapsed", "elapsedtime", "elapsed", "sensortimestamp", "androidsensortimestamp"),
    *("samplingtime", "timestamp", "time", "pts", "t", "ts", "frametime", ""),
)
_TIME_WORD = re.compile("time|elapsed|clock|epoch")
_DURATION_WORD = re.compile(
    "expos|shutter|readout|skew|integration|duration|interval|period|delta|delay|latency|timeout"
)
# Any date matches, so that one in a local format gives an error that names the required format.
_DATETIME = re.compile(
    r"(?P<date>.{6,30}[T ])?\d\d:\d\d:\d\d(?P<fraction>[.,]\d+)? ?(?P<zone>Z|[+-][\d:]+)?"
)


class TimeColumn(NamedTuple):
    column_index: int
    unit_s: float | None
    """None if neither the name nor the format gives the unit."""
    is_datetime: bool = False


def find_time_column(table: Table, value_index: int) -> TimeColumn | None:
    """Returns the column that best fits as the times of column `value_index`, if there is any."""
    candidates = [
        candidate
        for index in range(table.column_count)
        if index != value_index and (candidate := _rank_column(table, index, value_index))
    ]
    if not candidates:
        return None
    _, best = min(candidates, key=lambda candidate: candidate[0])
    name, cells = table.names[best.column_index], table.get_head_cells(best.column_index)
    for _, (index, _, _) in candidates:
        has_same_name = normalize_name(table.names[index]) == normalize_name(name)
        if has_same_name and table.get_head_cells(index) != cells:
            raise JaxcamError(f"{table.path} has two columns named {name!r}")
    return best


def read_timed_numbers(
    table: Table, time_column: TimeColumn, indices: Sequence[int]
) -> Float[np.ndarray, "rows columns"]:
    """Returns the times, in `time_column.unit_s`, followed by the columns at `indices`."""
    if not time_column.is_datetime:
        return table.read_numbers([time_column.column_index, *indices])
    times, *columns = table.read_columns([time_column.column_index, *indices])
    return np.column_stack([_parse_datetimes(times), *map(Column.parse_numbers, columns)])


def _rank_column(table: Table, index: int, value_index: int) -> tuple[tuple, TimeColumn] | None:
    """Returns a sort key, lowest for the best column, or None if this is not a time column."""
    name, cells = table.names[index], table.get_head_cells(index)
    key, words = normalize_name(name), split_words(name)
    datetime = _DATETIME.fullmatch(cells[0]) if cells else None
    has_time_word = bool(_TIME_WORD.search(key))
    if standard_match := _match_standard_name(key):
        rank, unit_s = standard_match
    else:
        units = _SECONDS_PER_UNIT | (_SECONDS_PER_LONG_UNIT if has_time_word else {})
        rank = len(_STANDARD_NAMES)
        unit_s = next((units[word] for word in reversed(words) if word in units), None)
        # As in "Zeit (s)", but not in "speed (m/s)".
        has_unit_suffix = (
            unit_s and re.search(r"[(\[_] ?[^\W_]+ ?[)\]]?$", name) and words[-1] in units
        )
        if _DURATION_WORD.search(key) or not (has_time_word or has_unit_suffix or datetime):
            return None

    values = cells if datetime else [float(c.replace(",", ".")) for c in cells if is_number(c)]
    is_monotonic = _is_monotonic(values)
    # Times in an unsupported format must give an error, rather than be ignored.
    is_unsupported = has_time_word and not values and any(re.search(r"\d", c) for c in cells)
    if not (standard_match or is_monotonic or is_unsupported):
        return None
    is_coarse = bool(datetime) and not datetime["fraction"] and len(set(cells)) < len(cells)
    # A log of several sensors can have a time column for each, as in gyroTimestamp.
    is_same_sensor = words[:1] == split_words(table.names[value_index])[:1]
    column = TimeColumn(index, 1.0 if datetime else unit_s, bool(datetime))
    return (not is_monotonic, is_coarse, rank, not is_same_sensor, not column.unit_s), column


def _match_standard_name(key: str) -> tuple[int, float | None] | None:
    """Returns the rank of a normalized name, and the unit that follows it."""
    for rank, stem in enumerate(_STANDARD_NAMES):
        match = re.fullmatch(f"{stem}(?:in)?(.*)", key)
        if key and match and (not match[1] or match[1] in _SECONDS_PER_UNIT):
            return rank, 1.0 if stem == "secondselapsed" else _SECONDS_PER_UNIT.get(match[1])
    return None


def _is_monotonic(values: Sequence) -> bool:
    """Accepts either direction, and a minority of steps in the other."""
    increase_count = sum(a < b for a, b in pairwise(values))
    decrease_count = sum(a > b for a, b in pairwise(values))
    return max(increase_count, decrease_count) > 3 * min(increase_count, decrease_count)


def _parse_datetimes(column: Column) -> Float[np.ndarray, "rows"]:
    """Converts ISO 8601 times to Unix seconds. The first cell determines the format of all."""
    import pyarrow as pa
    import pyarrow.compute as pc

    is_present = pc.not_equal(column.cells, "")
    first = _DATETIME.fullmatch(column.cells.filter(is_present)[0].as_py())
    cells = pc.replace_substring_regex(
        pc.replace_substring(column.cells, ",", "."), " ([Z+-])", r"\1"
    )
    if first and not first["date"]:
        cells = pc.binary_join_element_wise("1970-01-01T", cells, "")
    cells = pc.if_else(is_present, cells, None)
    data_type = pa.timestamp("ns", "UTC" if first and first["zone"] else None)
    try:
        nanoseconds = cells.cast(data_type).cast("int64")
    except pa.ArrowInvalid:
        # Arrow's error does not give the row.
        for row_index, cell in enumerate(cells):
            try:
                cell.cast(data_type)
            except pa.ArrowInvalid as error:
                reason = "not ISO 8601 (2024-05-01T12:00:00.033) with the fields of the first row"
                raise column.create_cell_error(row_index, reason) from error
        raise
    return np.asarray(nanoseconds) / 1e9
