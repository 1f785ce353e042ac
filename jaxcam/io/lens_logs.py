"""Lens positions from rpicam metadata, Camera2 logs and other tables with named columns."""

import logging
import math
import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.inputs import wrap_read_errors
from jaxcam.io.tables.names import format_names, normalize_name, split_words
from jaxcam.io.tables.numbers import is_number
from jaxcam.io.tables.reading import read_table
from jaxcam.io.tables.table import Table
from jaxcam.io.tables.times import SI_UNITS_S, TimeColumn, find_time_column, read_timed_numbers

LOG_SUFFIXES = ".csv", ".tsv", ".txt", ".json", ".jsonl"

PositionUnit = Literal["dioptres", "steps", "uncalibrated", ""]

_DIOPTRE_WORDS = "dioptres", "diopters", "dioptre", "diopter"
_SPECIFIC_NAMES = (
    *("lensposition", "androidlensfocusdistance", "lensfocusdistance", "focusdistance"),
    *("focusposition", "lenspos", "focuspos"),
)
_GENERIC_NAMES = "position", "lens", "focus", "pos", "motor", "vcm"
_UNITS_BY_SUFFIX = {
    **dict.fromkeys((*_DIOPTRE_WORDS, "d", "dpt", "1m"), "dioptres"),
    **dict.fromkeys(("step", "steps", "code", "codes", "dac"), "steps"),
    **dict.fromkeys(("m", "metres", "meters", "cm", "mm"), "length"),
    "uncalibrated": "uncalibrated",
    "": "",
}
# A time column with no unit must give a frame rate in this range in exactly one unit.
_PLAUSIBLE_FPS = 0.1, 1000
# From 2008 to 2039.
_UNIX_TIME_RANGE_S = 1.2e9, 2.2e9
_UNIT_NAMES = dict(zip(SI_UNITS_S, ("s", "ms", "us", "ns"), strict=True))
_FPS_ADVICE = "or give --fps to ignore the times"
# Deep Online Fused's frame log has no header: nanoseconds are first, and motor steps third.
_FUSED_COLUMN_COUNT = 7
# Above any motor's step count, and safe to square in float32.
_MAX_POSITION = 1e9
_log = logging.getLogger(__name__)


class LensLog(NamedTuple):
    positions: Float[np.ndarray, "frames"]
    """NaN where a frame has no position."""
    unit: PositionUnit
    """Empty if the log does not state it."""
    times_s: Float[np.ndarray, "frames"] | None
    """Relative to the first frame."""


def read_lens_log(path: Path, *, column: str | None = None, read_times: bool = True) -> LensLog:
    """Reads the lens position of each frame.

    Args:
        path: A CSV, JSON, JSON lines or key=value file.
        column: The name of the position column. By default, standard names are recognized.
        read_times: If false, any time column is ignored and `times_s` is None.
    """

    def matches_name(name: str) -> bool:
        if column:
            return normalize_name(name) == normalize_name(column)
        return _parse_position_unit(name) is not None

    description = f"column named {column!r}" if column else "lens position column (see --column)"
    table = read_table(path, limits.RECORDS, matches_name, description)
    if not table.head:
        raise JaxcamError(f"{path} has a header but no frames")
    if table.names:
        indices = [index for index, name in enumerate(table.names) if matches_name(name)]
        if not indices:
            raise JaxcamError(f"{path} has no {description}; it has {format_names(table.names)}")
        index = _choose_position_column(table, indices, is_explicit=bool(column))
        unit = _get_position_unit(table, index)
        time_column = find_time_column(table, index) if read_times else None
    elif table.column_count == 1:
        index, unit, time_column = 0, "", None
    elif table.column_count == _FUSED_COLUMN_COUNT:
        index, unit, time_column = 2, "steps", TimeColumn(0, 1e-9) if read_times else None
    else:
        raise JaxcamError(f"{path} has no header line to identify the lens position column")

    positions, name = table.read_numbers([index])[:, 0], table.get_name(index)
    if np.isnan(positions).all():
        raise JaxcamError(f"{path}: {name} is empty")
    if (largest := np.nanmax(np.abs(positions))) > _MAX_POSITION:
        raise JaxcamError(f"{path}: {name} reaches {largest:g}; the maximum is {_MAX_POSITION:g}")
    with wrap_read_errors(path):
        return LensLog(positions, unit, _read_times_s(table, time_column) if time_column else None)


def _parse_position_unit(name: str) -> str | None:
    """Returns a value of `_UNITS_BY_SUFFIX`, or None if `name` is not that of a position."""
    if (key := normalize_name(name)) in (*_DIOPTRE_WORDS, "steps"):
        return _UNITS_BY_SUFFIX[key]
    for stem in (*_SPECIFIC_NAMES, *_GENERIC_NAMES, *_DIOPTRE_WORDS, "steps"):
        if (match := re.fullmatch(f"{stem}(?:in)?(.*)", key)) and match[1] in _UNITS_BY_SUFFIX:
            return _UNITS_BY_SUFFIX[match[1]]
    return None


def _choose_position_column(table: Table, indices: list[int], *, is_explicit: bool) -> int:
    """Prefers a name with dioptres, then a specific name, then a generic one. Ties are errors."""

    def rank_column(index: int) -> tuple[bool, int]:
        name = table.names[index]
        unit = _parse_position_unit(name)
        is_specific = unit != "length" and normalize_name(name).startswith(_SPECIFIC_NAMES)
        has_numbers = any(map(is_number, table.get_head_cells(index)))
        return not has_numbers, 0 if unit == "dioptres" else 1 if is_specific else 2

    if not is_explicit:
        # A nonstandard name in dioptres is never chosen, but makes a generic name ambiguous.
        dioptre_words = {*_DIOPTRE_WORDS, "dpt"}
        indices = indices + [
            index
            for index, name in enumerate(table.names)
            if index not in indices
            and dioptre_words & set(split_words(name))
            and rank_column(index) == min(map(rank_column, indices))
        ]
    best_rank = min(map(rank_column, indices))
    first, *others = (index for index in indices if rank_column(index) == best_rank)
    if others:
        names = table.names[first], table.names[others[0]]
        if normalize_name(names[0]) == normalize_name(names[1]):
            raise JaxcamError(f"{table.path} has two columns named {names[0]!r}")
        raise JaxcamError(
            f"{table.path}: both {names[0]!r} and {names[1]!r} could be the lens position; "
            "choose one with --column"
        )
    return first


def _get_position_unit(table: Table, index: int) -> PositionUnit:
    name = table.names[index]
    if (unit := _parse_position_unit(name) or "") == "length":
        raise JaxcamError(f"{table.path}: {name} is a length; convert it to dioptres, 1 / metres")
    if unit != "steps" and _is_uncalibrated(table):
        return "uncalibrated"
    return unit  # pyrefly: ignore


def _is_uncalibrated(table: Table) -> bool:
    """Returns whether Camera2's LENS_INFO_FOCUS_DISTANCE_CALIBRATION is UNCALIBRATED, or 0."""
    labelled_values = [
        f"{name} {cell}"
        for index, name in enumerate(table.names)
        for cell in table.get_head_cells(index)[:1]
    ]
    for text in (*map(" ".join, table.preamble), *labelled_values):
        key = normalize_name(text)
        is_other_sensor = re.search("gyr|accel|magnet", key)
        if re.search("uncalibrated|(focus|distance)calibration0$", key) and not is_other_sensor:
            return True
    return False


def _read_times_s(table: Table, time_column: TimeColumn) -> Float[np.ndarray, "frames"]:
    try:
        timestamps = read_timed_numbers(table, time_column, [])[:, 0]
    except JaxcamError as error:
        raise JaxcamError(f"{error}; correct it, {_FPS_ADVICE}") from error
    # Rounding to the precision of float64 removes the noise that a large origin would leave.
    resolution = 2 * np.spacing(max(np.median(np.abs(np.nan_to_num(timestamps))), 1))
    times = np.round(timestamps - timestamps[0], -math.ceil(math.log10(resolution)))
    if not (is_increasing := np.diff(times, prepend=-1) > 0).all():
        row_index = int(is_increasing.argmin())
        (column,) = table.read_columns([time_column.column_index])
        reason = "not a time" if np.isnan(times[row_index]) else "no later than the previous row"
        raise column.create_cell_error(
            row_index,
            f"{reason}; use the original log, since spreadsheets round and reorder, {_FPS_ADVICE}",
        )
    if time_column.unit_s or len(times) == 1:
        return times * (time_column.unit_s or 1)
    name, interval = table.get_name(time_column.column_index), float(np.median(np.diff(times)))
    return times * _infer_time_unit_s(table.path, name, timestamps[0], interval)


def _infer_time_unit_s(path: Path, name: str, first_time: float, interval: float) -> float:
    """Returns the only unit in which `interval` gives a plausible frame rate."""
    fps_by_unit = {unit_s: float(f"{1 / (interval * unit_s):.3g}") for unit_s in SI_UNITS_S}
    units_s = [u for u, fps in fps_by_unit.items() if _PLAUSIBLE_FPS[0] <= fps <= _PLAUSIBLE_FPS[1]]
    # Both libcamera and Camera2 define SensorTimestamp in nanoseconds.
    if normalize_name(name).endswith("sensortimestamp") and 1e-9 in units_s:
        return 1e-9
    for unit_s in units_s:
        if _UNIX_TIME_RANGE_S[0] < first_time * unit_s < _UNIX_TIME_RANGE_S[1]:
            return unit_s
    readings = [f"{fps_by_unit[unit_s]:g} fps in {_UNIT_NAMES[unit_s]}" for unit_s in units_s]
    if len(units_s) != 1:
        detail = f"it gives {' or '.join(readings)}" if readings else f"rows are {interval:g} apart"
        raise JaxcamError(
            f"{path}: the unit of {name} is ambiguous ({detail}); add it to the name, "
            f"as in time_s or time_ms, {_FPS_ADVICE}"
        )
    if units_s != [1]:
        _log.warning("%s: %s has no unit; assuming that it gives %s", path, name, readings[0])
    return units_s[0]
