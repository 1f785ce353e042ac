"""The choice of columns and units in logs. An ambiguous choice is an error."""

import subprocess
import sys

import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.focus.logs import open_log
from jaxcam.io.gyro.reading import read_gyro
from jaxcam.io.lens_logs import read_lens_log
from jaxcam.io.tables import delimited

ROW_COUNT = 12
INDICES = np.arange(ROW_COUNT)
POSITIONS = (2 + np.sin(INDICES)).round(2)
RATES = np.sin(np.arange(3 * ROW_COUNT).reshape(3, -1) ** 2).round(2)


@pytest.fixture
def write_log(tmp_path):
    def write_columns(columns, preamble="", encoding="utf-8"):
        rows = zip(*(np.broadcast_to(cells, ROW_COUNT) for cells in columns.values()), strict=True)
        lines = [",".join(map(str, row)) + "\n" for row in (columns, *rows)]
        (path := tmp_path / "log.csv").write_text(preamble + "".join(lines), encoding=encoding)
        return path

    return write_columns


def format_times(template):
    """Returns times that are 40 ms apart, formatted with their milliseconds."""
    return [template.format(40 * index) for index in INDICES]


@pytest.mark.parametrize(
    ("name", "times", "interval_s"),
    [
        ("time_s", 2 * INDICES, 2),
        ("time", INDICES / 2, 0.5),
        ("time", 2 * INDICES, None),
        ("time", 10 * INDICES, None),
        ("time", 5000 * INDICES, None),
        ("time", INDICES / 25, 0.04),
        ("timestamp", 1_700_000_000 + 2 * INDICES, 2),
        ("timestamp", 1_700_000_000_000 + 2 * INDICES, 0.002),
        ("SensorTimestamp", 4_000_000 * INDICES, 0.004),
        ("Elapsed time (s)", INDICES / 250, 0.004),
        ("capture_time_ms", 4 * INDICES, 0.004),
        ("Time since start [min]", INDICES / 20, 3),
        ("Zeit (ms)", 4 * INDICES, 0.004),
        ("timestamp", format_times("2024-05-01T12:00:00.{:03}"), 0.04),
        ("date", format_times("2024-05-01 12:00:00.{:03} +0100"), 0.04),
        ("time", format_times('"2024-05-01T12:00:00,{:03}Z"'), 0.04),
        ("time", format_times("12:00:00.{:03}"), 0.04),
    ],
)
def test_time_column_gives_interval_or_ambiguity_error(write_log, caplog, name, times, interval_s):
    path = write_log({name: times, "position": POSITIONS})
    if interval_s is None:
        with pytest.raises(JaxcamError, match=r"unit of time is ambiguous.*fps in .* or .*time_s"):
            read_lens_log(path)
    else:
        np.testing.assert_allclose(read_lens_log(path).times_s, interval_s * INDICES, rtol=1e-9)
        assert not caplog.records


def test_assumed_time_unit_is_reported(write_log, caplog):
    log = read_lens_log(write_log({"time": 40 * INDICES, "position": POSITIONS}))
    np.testing.assert_allclose(log.times_s, 0.04 * INDICES)
    assert "25 fps in ms" in caplog.text


def test_durations_and_speeds_are_not_times(write_log):
    columns = {"ExposureTime": INDICES, "cpu_time_ms": POSITIONS, "speed (m/s)": INDICES}
    assert read_lens_log(write_log(columns | {"position": POSITIONS})).times_s is None


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (format_times("01/05/2024 12:00:00.{:03}"), "line 2: .*'01/05/2024.* not ISO 8601"),
        (format_times("0:00.{:03}"), "line 2: Capture time is '0:00.000', not a number"),
        ([*format_times("2024-05-01T12:00:00.{:03}")[:-1], "12:00"], "line 13: .* not ISO 8601"),
    ],
)
def test_unreadable_times_are_not_ignored(write_log, times, message):
    with pytest.raises(JaxcamError, match=f"{message}.*--fps"):
        read_lens_log(write_log({"Capture time": times, "position": POSITIONS}))


@pytest.mark.parametrize(
    "text",
    ["0,120\n1,20\n2,21\n", "# take 3\n\n7,2\n8,3\n", "0,012\n1,020\n2,021\n3"],
    ids=["plain", "comment", "zero-padded and truncated"],
)
def test_headerless_integer_pairs_are_ambiguous(tmp_path, text):
    (path := tmp_path / "log.csv").write_text(text)
    with pytest.raises(JaxcamError, match="two columns, or one number with a decimal comma"):
        read_lens_log(path)


@pytest.mark.parametrize(
    ("text", "expected"), [("1,25\n2\n", [1.25, 2]), ("1,25\n2,05\n", [1.25, 2.05])]
)
def test_headerless_decimal_commas_are_read_if_unambiguous(tmp_path, text, expected):
    (path := tmp_path / "log.csv").write_text(text)
    assert read_lens_log(path).positions.tolist() == expected


@pytest.mark.parametrize(
    ("columns", "unit"),
    [
        ({"Position": INDICES, "Focus (dioptres)": POSITIONS}, "dioptres"),
        ({"Position": INDICES, "LensPosition": POSITIONS}, ""),
        ({"lens": "wide", "focus": POSITIONS}, ""),
        ({"Focus distance (m)": INDICES, "focus_pos_steps": POSITIONS}, "steps"),
    ],
)
def test_most_specific_position_column_is_chosen(write_log, columns, unit):
    log = read_lens_log(write_log(columns))
    assert (log.positions.tolist(), log.unit) == (POSITIONS.tolist(), unit)


@pytest.mark.parametrize("other_name", ["focus", "AF target (dpt)", "Focus distance (m)"])
def test_equally_specific_position_columns_are_ambiguous(write_log, other_name):
    path = write_log({"Position": POSITIONS, other_name: INDICES})
    with pytest.raises(JaxcamError, match=f"both 'Position' and '{other_name[:5]}.*--column"):
        read_lens_log(path)
    assert read_lens_log(path, column="position").positions.tolist() == POSITIONS.tolist()


@pytest.mark.parametrize("row_index", [0, 7])
def test_text_cell_that_equals_a_column_name_is_not_a_header(write_log, row_index):
    events = np.where(row_index == INDICES, "focus", "idle")
    columns = {"file": "a.jpg", "time_s": INDICES / 25, "event": events, "position": POSITIONS}
    log = read_lens_log(write_log(columns))
    np.testing.assert_allclose([log.times_s, log.positions], [INDICES / 25, POSITIONS])


@pytest.mark.parametrize(
    ("columns", "preamble"),
    [
        ({"android.lens.info.focusDistanceCalibration": "UNCALIBRATED"}, ""),
        ({"LENS_INFO_FOCUS_DISTANCE_CALIBRATION": 0}, ""),
        ({}, "# LENS_INFO_FOCUS_DISTANCE_CALIBRATION: UNCALIBRATED\n"),
    ],
)
def test_uncalibrated_focus_distance_needs_a_scale(write_log, columns, preamble):
    path = write_log({"Focus distance": POSITIONS} | columns, preamble)
    with pytest.raises(JaxcamError, match=r"UNCALIBRATED.*--steps-per-dioptre"):
        open_log(path)
    assert open_log(path, steps_per_dioptre=2).steps_per_dioptre == 2


@pytest.mark.parametrize("calibration", ["CALIBRATED", "APPROXIMATE", 2])
def test_calibrated_focus_distance_is_accepted(write_log, calibration):
    path = write_log({"Focus distance": POSITIONS, "Focus distance calibration": calibration})
    assert open_log(path).steps_per_dioptre is None


@pytest.mark.parametrize(
    ("time_columns", "rate_names", "start_s"),
    [
        (
            {
                "loggingTime(txt)": format_times("2024-05-01T12:00:00.{:03}+01:00"),
                "accelerometerTimestamp_sinceReboot(s)": 400 + INDICES / 25,
                "gyroTimestamp_sinceReboot(s)": 500 + INDICES / 25,
            },
            [f"gyroRotation{axis}(rad/s)" for axis in "XYZ"],
            500,
        ),
        (
            {"loopIteration": INDICES, " time (us)": 40_000 * INDICES, " accSmooth[0]": 1},
            [f" gyroADC[{index}]" for index in range(3)],
            0,
        ),
        ({"time": format_times("1970-01-01T01:00:09.{:03}+01:00")}, ["gx", "gy", "gz"], 9),
    ],
    ids=["SensorLog", "Betaflight", "ISO 8601"],
)
def test_gyro_columns_are_found(write_log, time_columns, rate_names, start_s):
    log = read_gyro(write_log(time_columns | dict(zip(rate_names, RATES, strict=True))))
    np.testing.assert_allclose(log.times_s, start_s + INDICES / 25)
    np.testing.assert_array_equal(log.rates, RATES.T)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_non_ascii_units_are_read_in_every_encoding(write_log, encoding):
    rates = {f"g{axis} (°/s)": values for axis, values in zip("xyz", RATES, strict=True)}
    path = write_log({"t (µs)": 40 * INDICES} | rates, encoding=encoding)
    log = read_gyro(path)
    np.testing.assert_allclose(log.times_s, 40e-6 * INDICES)
    np.testing.assert_allclose(log.rates, np.radians(RATES.T))


@pytest.mark.parametrize("block_bytes", [1, 1000])
def test_ragged_rows_keep_file_order_and_line_numbers(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", block_bytes)
    text = 'position,time_s,note\n1,0,a\n\n2,0.1\n# pause\n3,0.2,"b,\nc"\n4,0.3,d,,\n5,0.4, "e,f"\n'
    (path := tmp_path / "log.csv").write_text(text)
    assert read_lens_log(path).positions.tolist() == [1, 2, 3, 4, 5]
    path.write_text(text + "far,0.5\n")
    with pytest.raises(JaxcamError, match="line 10: position is 'far'"):
        read_lens_log(path)


def test_plain_csv_does_not_import_arrow_compute(write_log):
    # That import takes longer than reading a short log.
    path = write_log({"time_s": INDICES / 25, "position": POSITIONS})
    code = (
        "import sys, pathlib; from jaxcam.io.lens_logs import read_lens_log; "
        "assert 'pyarrow' not in sys.modules; read_lens_log(pathlib.Path(sys.argv[1])); "
        "assert 'pyarrow.compute' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, path], check=True)
