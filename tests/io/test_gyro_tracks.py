"""GPMF and CAMM tracks, and raw GPMF dumps, against a simulated sensor with known times."""

import struct
from itertools import pairwise

import numpy as np
import pytest

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.gyro.reading import find_gyro, read_gyro
from jaxcam.stabilization.gyro.loading import load_gyro_log
from jaxcam.stabilization.options import StabilizationOptions
from tests.io.gyro_tracks import (
    encode_camm,
    encode_fields,
    encode_nested,
    encode_payload,
    encode_sensor,
    write_video_with_track,
)

RATE_HZ = 198.7
TIMES_S = np.arange(1700) / RATE_HZ
RATES = np.sin(np.arange(3 * len(TIMES_S)).reshape(-1, 3) ** 2).round(3)
BOOT_S = 81.5
# A payload boundary falls between two samples, so packet times are accurate to one period.
TOLERANCES_S = {"STMP": 2e-6, "TICK": 1e-3, None: 1 / RATE_HZ}


def get_slices(duration_ms=1001):
    starts = np.searchsorted(TIMES_S, np.arange(0, TIMES_S[-1], duration_ms / 1000))
    return [slice(*bounds) for bounds in pairwise([*starts.tolist(), len(TIMES_S)])]


def encode_recording(clock=None, duration_ms=1001, frame_count=0, gps_fix=None, times_s=TIMES_S):
    """Returns nine payloads, of which the last is short. The accelerometer has half the rate."""
    payloads = []
    for index, samples in enumerate(get_slices(duration_ms)):
        start_s = index * duration_ms / 1000
        ticks_per_s = 1e6 if clock == "STMP" else 1e3
        first_odd = samples.start | 1
        gyro_clock, accelerometer_clock = (
            {clock: round((BOOT_S + times_s[first]) * ticks_per_s)} if clock else {}
            for first in (samples.start, first_odd)
        )
        accelerations = RATES[first_odd : samples.stop : 2] + 9
        streams = [encode_sensor(b"ACCL", accelerations, SIUN="m/s²", **accelerometer_clock)]
        if gps_fix is not None:
            gps = encode_fields(GPSF=gps_fix, GPSU=f"1901031633{10 + start_s:06.3f}")
            streams.append(encode_nested(b"STRM", gps))
        frame_stmp = round((BOOT_S + start_s) * 1e6) if clock == "STMP" else None
        payloads.append(
            encode_payload(
                RATES[samples],
                *streams,
                frame_count=frame_count,
                frame_stmp=frame_stmp,
                TSMP=samples.stop,
                **gyro_clock,
            )
        )
    return payloads


def assert_samples(log, clock=None, indices=slice(None), times_s=TIMES_S):
    np.testing.assert_allclose(log.rates, RATES[indices], atol=1e-6)
    np.testing.assert_allclose(log.times_s, times_s[indices], atol=TOLERANCES_S[clock], rtol=0)


def get_indices_without_payload(index):
    return np.delete(np.arange(len(TIMES_S)), get_slices()[index])


@pytest.fixture
def write_gopro(tmp_path):
    def write_payloads(payloads, durations_ms=1001, **options):
        path = tmp_path / "clip.mp4"
        return write_video_with_track(path, b"gpmd", payloads, durations_ms, **options)

    return write_payloads


@pytest.fixture
def write_dump(tmp_path):
    def write_payloads(payloads, name="clip.raw"):
        (tmp_path / name).write_bytes(b"".join(payloads))
        return tmp_path / name

    return write_payloads


@pytest.mark.parametrize("duration_ms", [1001, 1040])
@pytest.mark.parametrize("clock", TOLERANCES_S)
def test_gpmf_track_times(write_gopro, clock, duration_ms):
    log = find_gyro(write_gopro(encode_recording(clock, duration_ms), duration_ms))
    assert_samples(log, clock)
    times_s, accelerations_m_s2 = log.accelerometer
    np.testing.assert_allclose(accelerations_m_s2, RATES[1::2] + 9, atol=1e-6)
    np.testing.assert_allclose(times_s, TIMES_S[1::2], atol=2 * TOLERANCES_S[clock], rtol=0)


def test_stmp_gives_offset_from_first_frame_and_follows_rate_changes(write_gopro):
    times_s = TIMES_S + 0.031 + 1e-4 * TIMES_S**2
    log = read_gyro(write_gopro(encode_recording("STMP", frame_count=30, times_s=times_s)))
    np.testing.assert_allclose(log.times_s, times_s, atol=1e-3)
    np.testing.assert_allclose(log.times_s[:1500], times_s[:1500], atol=5e-5)


def test_retimed_track_uses_packet_times(write_gopro):
    log = read_gyro(write_gopro(encode_recording("STMP"), 500))
    assert_samples(log, times_s=TIMES_S * 500 / 1001)


@pytest.mark.parametrize("clock", TOLERANCES_S)
def test_joined_recordings_are_timed_separately(write_gopro, clock):
    log = read_gyro(write_gopro(encode_recording(clock) * 2))
    expected_s = np.concatenate([TIMES_S, TIMES_S + 9.009])
    np.testing.assert_allclose(log.times_s, expected_s, atol=TOLERANCES_S[clock], rtol=0)


@pytest.mark.parametrize(
    ("edits_ms", "shift_s"), [([(500, -1), (9009, 0)], 0.5), ([(8509, 500)], -0.5)]
)
def test_edit_list_shifts_times(write_gopro, edits_ms, shift_s):
    log = read_gyro(write_gopro(encode_recording("STMP"), edits_ms=edits_ms))
    assert_samples(log, "STMP", times_s=TIMES_S + shift_s)


def test_trimmed_video_frames_do_not_shift_times(write_gopro):
    path = write_gopro(encode_recording("STMP"))
    data = bytearray(path.read_bytes())
    # The first edit of the video track starts at its second frame, 512 ticks in.
    struct.pack_into(">I", data, data.index(b"elst") + 16, 512)
    path.write_bytes(data)
    assert_samples(read_gyro(path), "STMP")


@pytest.mark.parametrize("index", [0, 4])
@pytest.mark.parametrize("clock", ["TICK", None])
def test_zeroed_packet_leaves_gap(write_gopro, clock, index):
    payloads = encode_recording(clock)
    payloads[index] = bytes(len(payloads[index]))
    assert_samples(read_gyro(write_gopro(payloads)), None, get_indices_without_payload(index))


def test_truncated_video_keeps_complete_payloads(write_gopro):
    path = write_gopro(payloads := encode_recording("STMP"))
    path.write_bytes(path.read_bytes()[: -len(payloads[-1]) - 100])
    assert_samples(read_gyro(path), "STMP", slice(get_slices()[-2].start))


def test_camera_is_selected_among_devices(write_gopro, write_dump):
    accessory = encode_payload(RATES[:50] + 1, device_id=0x1000001)
    payloads = [accessory + payload for payload in encode_recording("STMP")]
    assert_samples(read_gyro(write_gopro(payloads)), "STMP")
    assert_samples(read_gyro(write_dump(payloads)), "STMP")


def test_packet_with_two_payloads_is_split(write_gopro):
    payloads = encode_recording()
    log = read_gyro(write_gopro([payloads[i] + payloads[i + 1] for i in (0, 2, 4, 6)], 2002))
    assert_samples(log, None, slice(get_slices()[-1].start))


def test_sensor_unit_and_delay_are_applied(write_gopro):
    log = read_gyro(write_gopro([encode_payload(RATES[:100], SIUN="°/s", TIMO=0.25)], 500))
    np.testing.assert_allclose(log.rates, np.radians(RATES[:100]))
    np.testing.assert_allclose(log.times_s, np.arange(100) / 200 - 0.25, atol=1e-9)
    assert log.accelerometer is None


@pytest.mark.parametrize(
    ("settings", "stream_srot", "expected"),
    [
        ({}, None, None),
        ({"SROT": 20.5, "OREN": "U"}, None, (0, 0.0205)),
        ({}, 8.0, (0, 0.008)),
        ({"SROT": 0.0}, None, None),
        ({"SROT": 20.5, "OREN": "D"}, None, None),
    ],
)
def test_srot_gives_readout(write_gopro, settings, stream_srot, expected):
    payload = encode_payload(RATES[:200], encode_nested(b"STRM", encode_fields(SROT=stream_srot)))
    assert read_gyro(write_gopro([payload], settings=settings)).readout_xy_s == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, False),
        ({"EISE": "N", "EISA": "N/A"}, False),
        ({"EISE": "Y", "EISA": "N"}, False),
        ({"EISE": "Y", "EISA": "HS EIS\0"}, True),
        ({"EISE": "Y"}, True),
    ],
)
def test_eise_marks_stabilized_video(write_gopro, settings, expected):
    log = read_gyro(write_gopro(encode_recording(), settings=settings))
    assert log.stabilized_in_camera is expected


def test_stabilizer_ignores_gyro_of_stabilized_video(write_gopro, caplog):
    path = write_gopro(encode_recording(), settings={"EISE": "Y"})
    assert load_gyro_log(StabilizationOptions(), path, 270, 30) is None
    assert "stabilized in the camera" in caplog.text
    with pytest.raises(JaxcamError, match=r"stabilized in the camera.*cannot be turned off"):
        load_gyro_log(StabilizationOptions(flow=False), path, 270, 30)


def test_track_size_is_limited(write_gopro, monkeypatch):
    monkeypatch.setattr(limits, "LOG", limits.LOG._replace(maximum=10_000))
    with pytest.raises(JaxcamError, match=r"over the limit of 0\.01 MB"):
        read_gyro(write_gopro(encode_recording()))


@pytest.mark.parametrize(
    ("clock", "options"),
    [
        ("STMP", {"duration_ms": 1040}),
        ("TICK", {"duration_ms": 1040}),
        (None, {"duration_ms": 1040, "frame_count": 26}),
        (None, {"duration_ms": 1000, "frame_count": 50}),
        (None, {"duration_ms": 1001, "frame_count": 24}),
        (None, {"duration_ms": 1040, "gps_fix": 3}),
    ],
)
def test_dump_times(write_dump, caplog, clock, options):
    assert_samples(read_gyro(write_dump(encode_recording(clock, **options))), clock)
    assert not caplog.records


@pytest.mark.parametrize("name", ["clip.RAW", "clip.gpmf", "clip.bin"])
def test_dump_without_timing_warns(write_dump, caplog, name):
    assert_samples(read_gyro(write_dump(encode_recording(gps_fix=0), name)))
    assert "assuming 1.001 s per payload" in caplog.text


def test_single_payload_dump_is_timed_by_frames(write_dump, caplog):
    log = read_gyro(write_dump([encode_payload(RATES[:186], frame_count=28, STMP=5)]))
    assert np.diff(log.times_s) == pytest.approx(28 * 1.001 / 30 / 186)
    assert "has one payload" in caplog.text


@pytest.mark.parametrize("clock", TOLERANCES_S)
@pytest.mark.parametrize("kept_bytes", [0, 500])
def test_dump_with_lost_payload_leaves_gap(write_dump, clock, kept_bytes):
    payloads = encode_recording(clock, frame_count=30)
    payloads[4] = payloads[4][:kept_bytes]
    log = read_gyro(write_dump([*payloads, payloads[0][:-20]]))
    assert_samples(log, clock, get_indices_without_payload(4))


@pytest.mark.parametrize("total_count", [0, 10**6])
def test_damaged_tsmp_does_not_shift_dump_times(write_dump, total_count):
    payloads = encode_recording(frame_count=30)
    payloads[4] = encode_payload(RATES[get_slices()[4]], frame_count=30, TSMP=total_count)
    assert_samples(read_gyro(write_dump(payloads)))


def test_dump_of_joined_recordings_is_rejected(write_dump):
    with pytest.raises(JaxcamError, match="clock resets"):
        read_gyro(write_dump(encode_recording("STMP") * 2))


def test_damaged_scale_is_skipped_or_rejected(write_gopro, caplog):
    payloads = encode_recording()
    payloads[4] = encode_payload(RATES[:200], SCAL=0)
    assert_samples(read_gyro(write_gopro(payloads)), None, get_indices_without_payload(4))
    assert "skipped 1 payloads" in caplog.text
    with pytest.raises(JaxcamError, match="damaged GYRO or SCAL"):
        read_gyro(write_gopro([payloads[4]]))


def encode_camm_packets():
    packets = []
    for rates in RATES[:20]:
        packets += [encode_camm(2, "3f", *rates), encode_camm(3, "3f", *rates + 9)]
        packets.append(encode_camm(1, "2i", 2_000_000, 16_000_000))
    return packets


def test_camm_track(tmp_path):
    log = find_gyro(write_video_with_track(tmp_path / "a.mp4", b"camm", encode_camm_packets(), 2))
    times_s = np.arange(20) * 0.006
    assert_samples(log, "STMP", slice(20), times_s)
    np.testing.assert_allclose(log.accelerometer.times_s, times_s + 0.002)
    np.testing.assert_allclose(log.accelerometer.accelerations_m_s2, RATES[:20] + 9, atol=1e-6)
    assert log.readout_xy_s == (0, 0.016)


def test_camm_packets_with_several_or_unknown_records(tmp_path):
    records = [encode_camm(2, "3f", *rates) for rates in RATES[:20]]
    packets = [encode_camm(1030, "d", 1), *map(bytes.__add__, records[::2], records[1::2])]
    log = read_gyro(write_video_with_track(tmp_path / "a.mp4", b"camm", packets, 10))
    assert_samples(log, "STMP", slice(20), 0.01 + np.arange(20) * 0.005)


@pytest.mark.parametrize(
    ("tag", "packet"),
    [
        (b"camm", encode_camm(5, "3d", 1, 2, 3)),
        (b"gpmd", encode_nested(b"DEVC", encode_sensor(b"ACCL", RATES[:20]))),
    ],
    ids=["camm", "gpmd"],
)
def test_track_without_gyro_is_ignored(tmp_path, tag, packet):
    assert find_gyro(write_video_with_track(tmp_path / "a.mp4", tag, [packet] * 3, 1000)) is None


@pytest.mark.parametrize("source_format", ["gpmd", "camm", "dump"])
def test_corrupted_file_gives_valid_log_or_one_line_error(
    tmp_path, write_gopro, write_dump, source_format
):
    # Few samples per payload, so that most corrupted bytes are in headers and timing fields.
    payloads = [
        encode_payload(
            RATES[:20],
            encode_sensor(b"ACCL", RATES[:2], STMP=index * 10**6),
            frame_count=2,
            STMP=index * 10**6,
            TICK=index * 1000,
            TSMP=20 * (index + 1),
        )
        for index in range(4)
    ]
    if source_format == "camm":
        path = write_video_with_track(tmp_path / "a.mp4", b"camm", encode_camm_packets(), 2)
    elif source_format == "gpmd":
        path = write_gopro(payloads, settings={"SROT": 8.0, "EISE": "N"})
    else:
        path = write_dump(payloads)
    original, rng = np.fromfile(path, np.uint8), np.random.default_rng(0)
    messages, round_count = [], 100
    for index in range(round_count):
        data = original.copy()
        data[rng.integers(len(data), size=4)] = rng.integers(256, size=4)
        data[: rng.integers(len(data)) if index % 4 == 0 else None].tofile(path)
        try:
            log = read_gyro(path)
        except JaxcamError as error:
            messages.append(str(error))
        else:
            assert np.isfinite(log.rates).all()
            assert np.isfinite(log.times_s).all()
            assert (np.diff(log.times_s) > 0).all()
    assert 0 < len(messages) < round_count
    assert not [message for message in messages if "\n" in message]
