"""Gyro logs that are one table: Gyroflow's .gcsv, and the CSVs of phone apps and drones."""

import logging
import re
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.gyro.log import (
    MAX_RATE,
    STANDARD_GRAVITY_M_S2,
    GyroLog,
    build_accelerometer_log,
    build_gyro_log,
)
from jaxcam.io.gyro.rate_columns import find_rate_columns, parse_rate_column
from jaxcam.io.gyro.readout import parse_readout_xy_s
from jaxcam.io.gyro.sidecars import get_sidecar_index
from jaxcam.io.tables.names import format_names, normalize_name
from jaxcam.io.tables.numbers import Column, infer_decimal_mark
from jaxcam.io.tables.reading import read_table
from jaxcam.io.tables.table import Table
from jaxcam.io.tables.times import TimeColumn, find_time_column, read_timed_numbers

_OTHER_SENSOR = re.compile(r"accel|magnet|gravity|orientation|(?<![a-z])(acc|mag|ois)(?![a-z])")
_SENSOR_COLUMN_NAMES = ("sensor", "sensortype", "sensorname", "type")
_ACCELEROMETER_NAMES = ("ax", "ay", "az")
_log = logging.getLogger(__name__)


def read_text_log(path: Path) -> GyroLog:
    """Reads a table with named gyro columns, or with four columns and no header."""
    description = "gyro columns, such as gx, gy, gz"
    table = read_table(path, limits.LOG, lambda name: bool(parse_rate_column(name)), description)
    if not table.head:
        raise JaxcamError(f"{path} has a header but no samples")
    if not table.names:
        return _read_headerless_log(table)

    rate_columns = find_rate_columns(table)
    if (time_column := find_time_column(table, next(iter(rate_columns)))) is None:
        raise JaxcamError(f"{path} has no time column; it has {format_names(table.names)}")
    unit_s = _parse_numeric_setting(table, "tscale") or time_column.unit_s
    if unit_s and unit_s < 0:
        raise JaxcamError(f"{path}: tscale is {unit_s:g}; expected a positive number")
    values = _read_samples(table, time_column._replace(unit_s=unit_s), list(rate_columns))
    if all(column.is_generic for column in rate_columns.values()):
        values = values[_select_gyro_rows(table)]
    scale = _parse_numeric_setting(table, "gscale")
    values[:, 1:4] *= scale or [column.radians_per_unit for column in rate_columns.values()]
    _, direction = _find_setting(table, "frame_readout_direction")
    readout_ms = _parse_numeric_setting(table, "frame_readout_time")
    del table  # It holds the file's text, which can be gigabytes long.

    log = build_gyro_log(str(path), values[:, 0], values[:, 1:4], unit_s)
    if unit_s and values.shape[1] > 4:
        accelerometer = build_accelerometer_log(values[:, 0] * unit_s, values[:, 4:])
        log = log._replace(accelerometer=accelerometer)
    return log._replace(readout_xy_s=parse_readout_xy_s(path, readout_ms, direction))


def read_headerless_rows(
    path: Path, column_counts: tuple[int, ...], description: str
) -> Float[np.ndarray, "rows columns"]:
    """Returns the complete rows of a numeric table with no header.

    Args:
        path: The file.
        column_counts: The accepted numbers of columns.
        description: Describes the columns for error messages.
    """
    table = read_table(path, limits.LOG, lambda _: False, f"headerless rows of {description}")
    if table.column_count not in column_counts:
        raise JaxcamError(f"{path} has {table.column_count} columns; expected {description}")
    values = table.read_numbers(range(table.column_count))
    if not len(values := values[np.isfinite(values).all(axis=1)]):
        raise JaxcamError(f"{path} has no complete row of {description}")
    return values


def _read_samples(table: Table, time_column: TimeColumn, rate_indices: list[int]) -> np.ndarray:
    """Returns columns of time and rates, then a .gcsv's accelerations in m/s² if they are valid."""
    names, accelerometer_error = [normalize_name(name) for name in table.names], None
    if time_column.unit_s and set(_ACCELEROMETER_NAMES) <= set(names):
        try:
            if scale_g := _parse_numeric_setting(table, "ascale"):
                indices = [*rate_indices, *map(names.index, _ACCELEROMETER_NAMES)]
                values = read_timed_numbers(table, time_column, indices)
                values[:, 4:] *= scale_g * STANDARD_GRAVITY_M_S2
                return values
        except JaxcamError as error:
            accelerometer_error = error
    # If the invalid cell was in a gyro column, this raises its error again.
    values = read_timed_numbers(table, time_column, rate_indices)
    if accelerometer_error:
        _log.warning("%s; the accelerometer is not read", accelerometer_error)
    return values


def _read_headerless_log(table: Table) -> GyroLog:
    """Reads time, x, y, z; or, as OpenCamera Sensors writes them, x, y, z, nanoseconds."""
    path = table.path
    _reject_other_sensor(path, path.stem)
    if table.column_count != 4:
        raise JaxcamError(
            f"{path} has {table.column_count} columns and no header to identify the gyro's; "
            "add a first line that names time, gx, gy and gz"
        )
    values = table.read_numbers(range(4))
    is_time_last = (values[:, 3] > MAX_RATE).mean() > 0.5
    if not is_time_last:
        return build_gyro_log(str(path), values[:, 0], values[:, 1:], unit_s=None)
    log = build_gyro_log(str(path), values[:, 3], values[:, :3], unit_s=None)
    if len(frame_logs := get_sidecar_index(path.parent).find_frame_time_logs(path)) != 1:
        return log
    frames = read_headerless_rows(frame_logs[0], (1, 2), "frame times in nanoseconds")
    return log._replace(frame_times_s=frames[:, 0] * 1e-9)


def _select_gyro_rows(table: Table) -> np.ndarray | slice:
    """Identifies the sensor of columns named x, y and z by another column or the file name."""
    for index, name in enumerate(table.names):
        if normalize_name(name) in _SENSOR_COLUMN_NAMES:
            encoded = table.read_columns([index])[0].cells.dictionary_encode()
            sensors = encoded.dictionary.to_pylist()
            if gyros := sorted(sensor for sensor in sensors if "gyr" in sensor.lower()):
                return np.asarray(encoded.indices) == sensors.index(min(gyros, key=len))
            if len(sensors) > 1:
                found = format_names(sorted(sensors))
                raise JaxcamError(f"{table.path}: no row's {name} is a gyro; found {found}")
            _reject_other_sensor(table.path, sensors[0])
    _reject_other_sensor(table.path, table.path.stem)
    return slice(None)


def _reject_other_sensor(path: Path, label: str) -> None:
    if "gyr" not in label.lower() and _OTHER_SENSOR.search(label.lower()):
        raise JaxcamError(f"{path}: the name {label!r:.80} shows that this is not a gyroscope log")


def _find_setting(table: Table, key: str) -> tuple[int, str | None]:
    """Returns the line number and value of `key` in a .gcsv's preamble. The value can be None."""
    for line_number, row in enumerate(table.preamble, 1):
        cells = [cell for cell in row if cell]
        if cells and normalize_name(cells[0]).startswith(normalize_name(key)):
            if normalize_name(cells[0]) != normalize_name(key) or len(cells) > 2:
                raise JaxcamError(
                    f"{table.path}: expected {key} and its value as two cells, got {cells!s:.80}"
                )
            return line_number, cells[1] if cells[1:] else None
    return 0, None


def _parse_numeric_setting(table: Table, key: str) -> float | None:
    import pyarrow as pa

    line_number, cell = _find_setting(table, key)
    if cell is None:
        return None
    mark = infer_decimal_mark(cell for row in (*table.head[:1], *table.preamble) for cell in row)
    column = Column(table.path, key, pa.array([cell]), lambda _: f"line {line_number}", mark)
    (value,) = column.parse_numbers()
    return None if np.isnan(value) else float(value)
