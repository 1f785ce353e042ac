import subprocess
import sys

import numpy as np
import pytest

from jaxcam.errors import JaxcamError
from jaxcam.io.gyro.reading import find_gyro, read_gyro
from jaxcam.io.tables import delimited
from tests.io.gyro_tracks import encode_camm, encode_payload, write_video_with_track

TIMES = 2 + np.arange(60) / 200
RATES = np.sin(np.arange(180).reshape(60, 3) ** 2).round(3)
GCSV_PREAMBLE = "GYROFLOW IMU LOG\nversion,1.3\norientation,YxZ\ntscale,0.0001\ngscale,0.001\n"


def format_rows(*columns, delimiter=","):
    rows = np.column_stack(columns)
    return "".join(delimiter.join(f"{value:.15g}" for value in row) + "\n" for row in rows)


def format_gcsv(settings=""):
    rows = format_rows(TIMES * 1e4, RATES * 1e3, RATES + 9)
    return f"{GCSV_PREAMBLE}{settings}t,gx,gy,gz,ax,ay,az\n{rows}"


def write_text(path, text):
    path.write_bytes(text.encode())
    return path


def assert_samples(log, times=TIMES, rates=RATES):
    np.testing.assert_allclose(log.times_s, times, atol=1e-6, rtol=0)
    np.testing.assert_allclose(log.rates, rates, atol=1e-6)


PLAIN_CSV = f"time,x,y,z\n{format_rows(TIMES, RATES)}"
LAYOUTS = {
    "gcsv": format_gcsv(),
    "gcsv from a spreadsheet": "".join(
        line + ";" * (6 - line.count(";")) + "\r\n"
        for line in format_gcsv().replace(",", ";").replace(".", ",").splitlines()
    ),
    "phyphox": '"Time (s)","Gyroscope x (rad/s)","Gyroscope y (rad/s)","Gyroscope z (rad/s)",'
    f'"Absolute (rad/s)"\n{format_rows(TIMES, RATES, TIMES)}',
    "sensor logger": "time,seconds_elapsed,z,y,x\n"
    + format_rows(TIMES + 1.7e18, TIMES, RATES[:, ::-1]),
    "other sensor logger": "SamplingTime, AccelerationX, AccelerationY, AccelerationZ, GyroX, "
    f"GyroY, GyroZ\n{format_rows(TIMES, RATES + 9, RATES, delimiter=', ')}",
    "degrees": f"t_ms,gx (°/s),gy [deg/s],gz_dps\n{format_rows(TIMES * 1e3, np.degrees(RATES))}",
    "with gravity columns": f"time,gx,gy,gz,wx,wy,wz\n{format_rows(TIMES, RATES + 9, RATES)}",
    "with position columns": "x,y,z,gyro_x,gyro_y,gyro_z,t\n"
    + format_rows(RATES + 9, RATES, TIMES * 1e6),
    "commented header": f"#timestamp [ns],w_x,w_y,w_z\n{format_rows(TIMES * 1e9, RATES)}",
    "a row for each sensor": "sensor,time,x,y,z\n"
    + "".join(
        f"Gyroscope,{row}\nAccelerometer,{row}9\n" for row in format_rows(TIMES, RATES).split()
    ),
    "time first": format_rows(TIMES * 1e3, RATES),
    "time first, spaced": format_rows(TIMES, RATES, delimiter=" "),
    "time first, under a comment": f"# my phone\n{format_rows(TIMES, RATES, delimiter=', ')}",
    "time first, under a title": f"My run,,,\nNaN,1,2,3\n{format_rows(TIMES, RATES)}",
    "time last": format_rows(RATES, TIMES * 1e9),
    "newest first": format_rows(TIMES[::-1], RATES[::-1]),
    "windows": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "decimal commas": PLAIN_CSV.replace(",", ";").replace(".", ","),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in PLAIN_CSV.split()),
    "interrupted": PLAIN_CSV.replace("\n2.1,", "\n\n# paused\ntime,x,y,z\n2.1,"),
    "truncated": PLAIN_CSV + "2.3,0.1",
    "truncated in an exponent": PLAIN_CSV + "2.3,0.1,0.2,0.1234E-",
    "an incomplete sample": PLAIN_CSV + "2.3,0.1,,NaN\n",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(tmp_path, layout):
    assert_samples(read_gyro(str(write_text(tmp_path / "log.csv", LAYOUTS[layout]))))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", None),
        ("frame_readout_time,0\n", None),
        ("frame_readout_time,12.5\n", (0, 0.0125)),
        ("frame_readout_time,12.5\nframe_readout_direction,1\n", (0, -0.0125)),
        ("frame_readout_direction,2\nframe_readout_time,12.5\n", (0.0125, 0)),
    ],
)
def test_gcsv_readout(tmp_path, settings, expected):
    assert (
        read_gyro(write_text(tmp_path / "a.gcsv", format_gcsv(settings))).readout_xy_s == expected
    )


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text,
        lambda text: text + "7.5,0.1",
        lambda text: text.replace("\n3,", "\n2.999,1\n3,"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace("\n3,", "\n# paused\ntime,x,y,z\n3,"),
    ],
)
def test_rows_after_head_are_parsed_and_validated(tmp_path, monkeypatch, transform):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 4096)
    times, rates = np.arange(1500) / 200, np.tile(RATES, (25, 1))
    text = f"time,x,y,z\n{format_rows(times, rates)}"
    assert_samples(read_gyro(write_text(tmp_path / "log.csv", transform(text))), times, rates)
    with pytest.raises(JaxcamError, match="line 552 has 5 cells"):
        read_gyro(write_text(tmp_path / "log.csv", transform(text.replace("\n2.75,", "\n1,2,"))))


def test_unix_nanoseconds_keep_microsecond_precision(tmp_path):
    rows = (f"{1_700_000_000 * 10**9 + round(t * 1e9)},0,0,0\n" for t in TIMES)
    log = read_gyro(write_text(tmp_path / "log.csv", "time,x,y,z\n" + "".join(rows)))
    assert_samples(log, TIMES + 1.7e9, 0 * RATES)


def test_opencamera_frame_times_are_read_from_sidecar(tmp_path):
    write_text(tmp_path / "VID_1_imu_timestamps.csv", format_rows(TIMES[::6] * 1e9))
    write_text(tmp_path / "VID_12_imu_timestamps.csv", format_rows(TIMES[::5] * 1e9))
    log = read_gyro(write_text(tmp_path / "VID_1gyro.csv", format_rows(RATES, TIMES * 1e9)))
    np.testing.assert_allclose(log.frame_times_s, TIMES[::6])


def test_batches_are_spread_and_duplicates_dropped(tmp_path):
    timestamps = np.repeat(TIMES[::5], 5)
    assert_samples(
        read_gyro(write_text(tmp_path / "log.csv", format_rows(timestamps * 1e3, RATES)))
    )
    assert_samples(read_gyro(np.column_stack([timestamps, RATES])[::-1]))
    assert_samples(read_gyro(np.column_stack([TIMES, RATES]).repeat(3, axis=0)))


def test_batch_is_not_spread_over_gap():
    times = TIMES + (TIMES > 2.099)
    assert_samples(read_gyro(np.column_stack([np.repeat(times[::4], 4), RATES])), times)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "time,x,y,z\n", "no samples"),
        ("a.csv", PLAIN_CSV.replace("x,y,z", "ax,ay,az"), "no gyro columns.*ax, ay, az"),
        ("a.csv", PLAIN_CSV.replace("x,y,z", "X (m/s^2),Y (m/s^2),Z (m/s^2)"), "no gyro columns"),
        ("a.csv", PLAIN_CSV.replace("time,x,y,z", "# time,mag_x,mag_y,mag_z"), "no gyro columns"),
        ("Accelerometer.csv", PLAIN_CSV, "not a gyroscope log"),
        ("VID_1magnetic.csv", LAYOUTS["time last"], "not a gyroscope log"),
        ("ois_log.txt", LAYOUTS["time last"], "not a gyroscope log"),
        ("a.csv", PLAIN_CSV.replace("x,y,z", "x,y,y"), "one gyro column each"),
        ("a.csv", PLAIN_CSV.replace("time", "index"), "no time column"),
        ("a.csv", PLAIN_CSV.replace("\n2.1,", "\noops,"), "line 22: time is 'oops'"),
        ("a.csv", PLAIN_CSV.replace("\n2.1,", "\n2_1,"), "not a number"),
        ("a.csv", format_rows(TIMES, RATES, RATES), "7 columns and no header"),
        ("a.csv", format_rows(RATES, TIMES), "not monotonic"),
        ("a.csv", format_rows(TIMES * 1e12, RATES), "cannot infer the unit"),
        ("a.csv", format_rows(0 * TIMES + 1.7e18, RATES), "rounded"),
        ("a.csv", PLAIN_CSV + format_rows(TIMES, RATES), "clock resets after 2.295"),
        ("a.gcsv", format_gcsv().replace("0.0001", "0.01"), "fewer than 15 samples per second"),
        ("a.gcsv", format_gcsv().replace("0.001", "fast"), "line 5: gscale is 'fast'"),
        ("a.gcsv", format_gcsv().replace("0.001", "0,001"), "gscale and its value as two cells"),
        ("a.gpmf", PLAIN_CSV, "no GoPro gyro"),
        ("a.mkv", PLAIN_CSV, "no GoPro or CAMM"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_input_error_names_cause(tmp_path, name, text, message):
    with pytest.raises(JaxcamError, match=message):
        read_gyro(write_text(tmp_path / name, text))


def test_invalid_sources_are_rejected(tmp_path):
    for source, message in [(RATES, "60, 3"), (tmp_path, "directory"), ("none.csv", "not exist")]:
        with pytest.raises(JaxcamError, match=message):
            read_gyro(source)


def write_fused_logs(directory):
    write_text(
        directory / "gyro_log_1.txt", format_rows(TIMES * 1e6, RATES, TIMES, TIMES, delimiter=" ")
    )
    frames = [[t * 1e9, 2e6, 300, 16e6, (t + 5) * 1e9, 1, 7] for t in TIMES[::6]]
    write_text(directory / "frame_timestamps_1.txt", format_rows(np.array(frames), delimiter=" "))
    shifts = [[7, 40.32, -45.44, (t + 5) * 1e9] for t in TIMES]
    write_text(directory / "ois_log_1.txt", format_rows(np.array(shifts), delimiter=" "))


@pytest.mark.parametrize("name", ["", "gyro_log_1.txt"])
def test_fused_logs_give_rates_frame_times_and_ois(tmp_path, name):
    write_fused_logs(tmp_path)
    log = read_gyro(tmp_path / name)
    assert_samples(log)
    assert log.readout_xy_s == pytest.approx((0, 0.016))
    np.testing.assert_allclose(log.frame_times_s, TIMES[::6] - 0.001 + 0.008)
    np.testing.assert_allclose(log.ois.times_s, TIMES)
    np.testing.assert_allclose(log.ois.shift_xy, [[0.01, -0.02]] * 60)


def encode_gopro_payload(rates):
    """Encodes a minimal payload of 30 frames, which the fuzz tests mutate."""
    return encode_payload(rates, frame_count=30)


def test_gcsv_accelerometer_is_scaled_to_si_units(tmp_path):
    accelerometer = read_gyro(
        write_text(tmp_path / "a.gcsv", format_gcsv("ascale,0.1\n"))
    ).accelerometer
    np.testing.assert_allclose(accelerometer.times_s, TIMES)
    np.testing.assert_allclose(accelerometer.accelerations_m_s2, (RATES + 9) * 0.980665)


@pytest.mark.parametrize(
    "text",
    [format_gcsv(), format_gcsv("ascale,0.1\n") + "23000,,,,1,oops,3\n"],
    ids=["no ascale", "text cell"],
)
def test_unreadable_gcsv_accelerometer_does_not_affect_gyro(tmp_path, caplog, text):
    log = read_gyro(write_text(tmp_path / "a.gcsv", text))
    assert_samples(log)
    assert log.accelerometer is None
    assert ("ay is 'oops'" in caplog.text) == ("oops" in text)


@pytest.fixture
def camm_video(tmp_path):
    packets = [encode_camm(2, "3f", *rates + 1) for rates in RATES]
    return write_video_with_track(tmp_path / "clip.mp4", b"camm", packets, 5)


def test_gcsv_takes_precedence_over_track_and_must_be_valid(camm_video):
    assert_samples(
        find_gyro(
            write_text(camm_video.with_name("CLIP.GCSV"), format_gcsv()).with_name(camm_video.name)
        )
    )
    write_text(camm_video.with_name("CLIP.GCSV"), GCSV_PREAMBLE)
    with pytest.raises(JaxcamError, match="GCSV has no gyro columns"):
        find_gyro(camm_video)


def test_fused_logs_apply_to_only_video_in_directory(tmp_path):
    video = write_video_with_track(
        tmp_path / "clip.mp4", b"mebx", [bytes([0, 0, 0, 8]) * 2] * 3, 1000
    )
    write_text(tmp_path / "clip.csv", PLAIN_CSV)
    assert find_gyro(video) is None
    write_fused_logs(tmp_path)
    assert_samples(find_gyro(video))
    (tmp_path / "other.MOV").touch()
    assert find_gyro(video) is None


def test_import_loads_neither_pyav_nor_jax():
    code = "import sys, jaxcam.io.gyro.reading, jaxcam.io.gyro.profiles; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"av", "jax"} & set(loaded)
