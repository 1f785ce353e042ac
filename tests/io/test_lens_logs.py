import json

import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.focus.logs import open_log
from jaxcam.io.stacks import find_stacks, read_stack

POSITIONS = [1.25, 1.5, 0.125, 2.0, 1.75]
NANOSECONDS = [1_700_000_000_000_000_000 + 20_000_000 * frame for frame in (0, 1, 2, 4, 5)]
ROWS = list(zip(NANOSECONDS, POSITIONS, strict=True))
CAMERA2_CSV = "Timestamp[nanosec],ISO,Focus distance\n" + "".join(f"{t},100,{x}\n" for t, x in ROWS)
RECORDS = [{"ColourGains": [1.5, 2], "LensPosition": x, "SensorTimestamp": t} for t, x in ROWS]
KEY_VALUE_BLOCKS = "".join(f"AfState=2\nLensPosition={x}\nSensorTimestamp={t}\n\n" for t, x in ROWS)
FIXED_WIDTH_CSV = "time_ns,position\n" + "".join(f"{t},{x:.3f}\n" for t, x in ROWS)
DECIMAL_COMMA_CSV = CAMERA2_CSV.replace(",", ";").replace(".", ",")

EQUIVALENT_LOGS = {
    "clean": CAMERA2_CSV,
    "no final newline": CAMERA2_CSV.rstrip(),
    "bom and crlf": "\ufeff" + CAMERA2_CSV.replace("\n", "\r\n"),
    "semicolons and decimal commas": DECIMAL_COMMA_CSV,
    "quoted decimal commas": "\n".join(
        '"' + line.replace(";", '","') + '"' for line in DECIMAL_COMMA_CSV.splitlines()
    ),
    "tabs": CAMERA2_CSV.replace(",", "\t"),
    "letter case and spaces": CAMERA2_CSV.upper().replace(",", " , "),
    "blank rows": CAMERA2_CSV.replace("\n", "\n\n,,\n"),
    "a title": "Focus, take 3\n\n" + CAMERA2_CSV,
    "a title that names the column": "Focus distance;;\n" + DECIMAL_COMMA_CSV,
    "a numbered title": "2024, take 3\n" + CAMERA2_CSV,
    "excel separator line": "sep=;\n" + DECIMAL_COMMA_CSV,
    "a commented header": "# " + CAMERA2_CSV,
    "truncated row": CAMERA2_CSV + "1700000000120000000,1",
    "truncated last cell": FIXED_WIDTH_CSV + "1700000000120000000,1.",
    "trailing NUL bytes": CAMERA2_CSV + "\0" * 50,
    "rpicam json": json.dumps(RECORDS, indent=4),
    "rpicam json, unclosed": json.dumps(RECORDS)[:-1],
    "rpicam json, truncated": json.dumps(RECORDS)[:-1]
    + ', {"ColourGains": [1.5, 2], "LensPosition": 9',
    "json lines": "\n".join(map(json.dumps, RECORDS)),
    "rpicam text": KEY_VALUE_BLOCKS,
    "rpicam text, truncated": KEY_VALUE_BLOCKS + "AfState=2\nLensPosition=1.5\nSensorTimestamp=17",
    "milliseconds with no unit": "time lens_position\n"
    + "".join(f"{(t - ROWS[0][0]) // 10**6} {x}\n" for t, x in ROWS),
}
INVALID_LOGS = {
    "is empty": "\n",
    "no frames": "time,position\n",
    "columns appear to be time, iso": "time,iso\n1,2\n",
    "line 3: position is 'far'": "position\n1\nfar\n",
    "line 2 has 3 cells, not 2": "frame,position\n0,1,25\n",
    "decimal mark or a thousands separator": "frame;position\n0;1,250\n1;2,500\n",
    "line 3: time_ns is '2.86E.13', no later": "time_ns,position\n2.86E+13,1\n2.86E+13,2\n",
    "line 3: position is '1.004', which": "position\n997\n1.004\n",
    "line 2: time_s is '#REF!'": "time_s,position\n#REF!,1\n0.1,2\n",
    "unit of time is ambiguous": "time,position\n0,1\n1,2\n2,2\n",
    "steps-per-dioptre": "position\n310\n312\n",
    "convert it to dioptres": "Focus distance (m)\n1\n2\n",
    "two columns named": "position,Position\n1,2\n",
    "no header line": "1 2 3\n4 5 6\n",
    "not valid JSON": '[{"LensPosition": 1}, {"LensPosition" 2}, {"LensPosition": 3}]',
    "no byte order mark": CAMERA2_CSV.encode("utf-16-le").decode("latin-1"),
}


def open_text_log(tmp_path, text, **options):
    (tmp_path / "log").write_bytes(text.encode())
    return open_log(tmp_path / "log", **options)


@pytest.mark.parametrize("variant", EQUIVALENT_LOGS)
def test_equivalent_logs_give_same_positions_and_times(tmp_path, variant):
    log = open_text_log(tmp_path, EQUIVALENT_LOGS[variant])
    assert log.positions.tolist() == POSITIONS
    np.testing.assert_allclose(log.times_s, [0, 0.02, 0.04, 0.08, 0.1])
    assert (log.fps, log.frame_indices.tolist()) == (50, [0, 1, 2, 4, 5])


@pytest.mark.parametrize("message", INVALID_LOGS)
def test_invalid_log_error_names_cause(tmp_path, message):
    with pytest.raises(JaxcamError, match=message):
        open_text_log(tmp_path, INVALID_LOGS[message])


def test_single_column_with_decimal_commas_and_missing_value(tmp_path):
    log = open_text_log(tmp_path, "Lens position\n1,25\nNaN\n2\n")
    np.testing.assert_array_equal(log.positions, [1.25, np.nan, 2])


def test_decimal_mark_is_inferred_from_another_column(tmp_path):
    assert open_text_log(tmp_path, "time_s;position\n0;1,250\n0,04;2,500\n").positions.tolist() == [
        1.25,
        2.5,
    ]
    log = open_text_log(tmp_path, "time_s;position\n0;997\n0,04;1.004\n", steps_per_dioptre=32)
    assert log.positions.tolist() == [997, 1004]


def test_short_last_value_without_newline_is_kept(tmp_path):
    assert open_text_log(tmp_path, "position\n1.25\n1.5\n1.75\n2").positions.tolist() == [
        1.25,
        1.5,
        1.75,
        2,
    ]


def test_fused_frame_log_is_in_motor_steps(tmp_path):
    text = "".join(
        f"{t} 1266029 {310 + i} 15980096 {t} 1.0000 {i}\n" for i, t in enumerate(NANOSECONDS)
    )
    log = open_text_log(tmp_path, text, steps_per_dioptre=32)
    assert (log.positions.tolist(), log.fps, log.motor_step) == ([310, 311, 312, 313, 314], 50, 1)


def test_column_and_fps_options_override_log(tmp_path):
    log = open_text_log(tmp_path, "time,Objektiv\n12:00,1\n12:00,2\n", column="objektiv", fps=25)
    assert (log.positions.tolist(), log.times_s.tolist()) == ([1, 2], [0, 0.04])


def test_focal_stacks_are_sorted_by_time_and_dioptres(tmp_path):
    for time, position in np.ndindex(2, 3):
        name = f"IMAGE_{9 + time:03d}_{0.198 + 4.901 * position:06.3f}.jpg"
        cv2.imwrite(str(tmp_path / name), np.full((8, 16), 100 * time + 10 * position, np.uint8))
    dioptres, files = find_stacks(tmp_path)
    np.testing.assert_allclose(dioptres, [0.198, 5.099, 10])
    stack = read_stack(files[1], longest_side=8)
    assert stack.shape == (3, 4, 8)
    np.testing.assert_allclose(255 * stack[:, 0, 0], [100, 110, 120], atol=0.5)
    files[1][2].unlink()
    with pytest.raises(JaxcamError, match=r"time point 10 has no image at 10\.0"):
        find_stacks(tmp_path)


@pytest.mark.parametrize("preamble", ["```json", "// take 3", "# LensPosition log\n\n# take 3"])
@pytest.mark.parametrize(
    "content",
    [json.dumps(RECORDS), json.dumps(RECORDS, indent=2), "\n".join(map(json.dumps, RECORDS))],
    ids=["compact", "indented", "lines"],
)
def test_text_above_json_is_named(tmp_path, preamble, content):
    (tmp_path / "a.json").write_text(f"{preamble}\n{content}\n")
    with pytest.raises(JaxcamError, match="JSON below a comment or a Markdown fence"):
        open_log(tmp_path / "a.json")


@pytest.mark.parametrize("jump_count", [1, 2000])
def test_time_jumps_are_rejected_before_filling_the_gaps(tmp_path, jump_count):
    times_s = np.cumsum([0, *[0.0001, 0.0001, 120_000] * jump_count])
    (tmp_path / "a.csv").write_text("time_s,dioptres\n" + "".join(f"{t:.4f},1\n" for t in times_s))
    with pytest.raises(JaxcamError, match=r"jump by up to 120000 s"):
        open_log(tmp_path / "a.csv")
