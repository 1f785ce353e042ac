"""`jaxcam.stabilize_video`. The preservation of metadata is tested in `tests/io`."""

from fractions import Fraction

import av
import jax
import numpy as np
import pytest

import jaxcam
from jaxcam.io.video import video_file
from jaxcam.stabilization import pipeline
from jaxcam.stabilization.metrics import measure_motion
from jaxcam.synthetic.handheld import HandheldScene
from tests.media import make_video, probe_media, to_grey


def measure_jitter(frames):
    return measure_motion(to_grey(frames), 30).jitter


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv422p10le", "yuv444p", "bgr0"])
def test_planar_formats_match_rgb_result(tmp_path, shaky, pix_fmt):
    source = make_video(tmp_path / "in.mkv", shaky[:30], codec="ffv1", pix_fmt=pix_fmt)
    jaxcam.stabilize_video(source, tmp_path / "out.mkv", crop=0.85, codec="ffv1")
    result = probe_media(tmp_path / "out.mkv")
    assert result.first.format.name == pix_fmt
    expected = jaxcam.stabilize(probe_media(source).rgb, crop=0.85)
    assert np.abs(result.rgb.astype(int) - expected).mean() < 2.5


def test_variable_rate_rotated_clip_keeps_timestamps_and_audio(tmp_path):
    ticks = np.delete(np.arange(60) * 1000, [20, 21, 40])
    frames = HandheldScene(width=320, height=180, pan_rad_s=0).render(ticks / 30000)
    source = make_video(
        tmp_path / "in.mov", frames, stamps=ticks.tolist(), rotation=(-90,), sound="aac"
    )
    (shot,) = jaxcam.stabilize_video(source, tmp_path / "out.mp4")
    before, after = probe_media(source), probe_media(tmp_path / "out.mp4")
    assert (shot.start, shot.stop) == (0, 57)
    assert 0.85 < shot.crop < 0.97
    assert measure_jitter(after.rgb) < 0.15 * measure_jitter(before.rgb)
    np.testing.assert_array_equal(after.times_s, before.times_s)
    assert after.sound_packets == before.sound_packets
    assert after.first.rotation == -90


def test_odd_size_and_non_square_pixels(tmp_path):
    frames = HandheldScene(width=322, height=181).render(np.arange(40) / 30)[:, :, ::2]
    context = {"sample_aspect_ratio": Fraction(2)}
    source = make_video(tmp_path / "in.mov", frames, codec="mpeg4", context=context | {"qmax": 2})
    jaxcam.stabilize_video(source, tmp_path / "out.mp4")
    result = probe_media(tmp_path / "out.mp4")
    assert (result.rgb.shape, result.aspect) == (frames.shape, 2)
    assert measure_jitter(result.rgb) < 0.2 * measure_jitter(frames)


def test_ten_bit_output_saturates_at_1023(tmp_path, shaky):
    binary = np.where(shaky[:10] > 110, 255, 0).astype(np.uint8)
    source = make_video(tmp_path / "in.mkv", binary, codec="ffv1", pix_fmt="gbrp10le")
    jaxcam.stabilize_video(source, tmp_path / "out.mkv", crop=0.9, codec="ffv1")
    with av.open(str(tmp_path / "out.mkv")) as container:
        levels = np.unique(np.frombuffer(next(container.decode()).planes[0], np.uint16))
    assert levels.max() == 1023
    assert len(levels) > 900


def test_decoding_twice_matches_buffering_frames(tmp_path, shaky, monkeypatch):
    source = make_video(tmp_path / "in.mp4", shaky)
    jaxcam.stabilize_video(source, tmp_path / "buffered.mkv", codec="ffv1")
    monkeypatch.setattr(pipeline, "_MIN_BUFFER_BYTES", 0)
    jaxcam.stabilize_video(source, tmp_path / "decoded twice.mkv", codec="ffv1")
    results = (probe_media(tmp_path / name).rgb for name in ("buffered.mkv", "decoded twice.mkv"))
    np.testing.assert_array_equal(*results)


def test_buffered_frame_count_is_bounded(tmp_path, shaky, monkeypatch):
    frames = np.tile(np.concatenate([shaky, shaky[::-1]]), (2, 1, 1, 1))
    source = make_video(tmp_path / "in.mp4", frames, options={"preset": "ultrafast"})
    get_planes, live_counts = video_file.get_planes, []

    def count_device_frames(frame):
        live_counts.append(sum(array.shape == (1, 256, 360) for array in jax.live_arrays()))
        return get_planes(frame)

    monkeypatch.setattr(video_file, "get_planes", count_device_frames)
    jaxcam.stabilize_video(source, tmp_path / "out.mp4", preset="ultrafast")
    # The search for letterbox bars reads one frame.
    assert len(live_counts) == 1 + 360
    assert 4 * 30 < max(live_counts) - live_counts[0] < 7.5 * 30
