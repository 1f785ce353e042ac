"""The file pipeline with a blending stub. A patch's brightness encodes each frame's time."""

import threading
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.interpolation import pipeline
from jaxcam.interpolation.pipeline import interpolate_video
from tests.media import make_video, probe_media

LOSSLESS = {"crf": "0"}
LEVELS_PER_FRAME = 12


@pytest.fixture(autouse=True)
def requested_times(monkeypatch, tmp_path):
    calls = []

    class BlendingSynthesizer:
        can_extrapolate = True

        def __init__(self, *_):
            pass

        def synthesize_frames(self, requests):
            for request in requests:
                calls.extend([request.times] if request.times else [])
                yield request.context, (blend_frames(*request.pair, t) for t in request.times)

    monkeypatch.setattr(pipeline, "create_synthesizer", BlendingSynthesizer)
    monkeypatch.chdir(tmp_path)
    return calls


def blend_frames(a, b, t):
    return tuple(
        np.rint((1 - t) * x + t * y).clip(0, np.iinfo(x.dtype).max).astype(x.dtype)
        for x, y in zip(a.planes, b.planes, strict=True)
    )


def render_pan(times, seed=0):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(72, 200)), (0, 0), 3)
    scene = np.clip(128 + 35 * noise / noise.std(), 0, 255).astype(np.uint8)
    frames = np.stack([scene[:, 2 * time :][:, :128] for time in times])
    frames[:, :8, :8] = 20 + LEVELS_PER_FRAME * np.array(times)[:, None, None]
    return frames[..., None].repeat(3, axis=-1)


def decode_times(output):
    return (output.rgb[:, 2:6, 2:6].mean(axis=(1, 2, 3)) - 20) / LEVELS_PER_FRAME


def convert_frames(frames, *, source=None, target="out.mp4", **options):
    make_video("in.mp4", frames, options=LOSSLESS, **source or {})
    summary = interpolate_video("in.mp4", target, crf=0, **options)
    return probe_media(target), summary


def test_doubling_preserves_source_frames_audio_and_duration(requested_times):
    output, summary = convert_frames(render_pan(range(12)), source={"sound": "aac"})
    source = probe_media("in.mp4")
    assert (summary.source_frames, summary.frames, summary.rate) == (12, 24, 60)
    np.testing.assert_allclose(output.times_s, np.arange(24) / 60, atol=1e-9)
    np.testing.assert_allclose(decode_times(output), np.arange(24) / 2, atol=0.15)
    for copied, original in zip(output.frames[::2], source.frames, strict=True):
        np.testing.assert_array_equal(copied.to_ndarray(), original.to_ndarray())
    assert requested_times == [[0.5]] * 11 + [[1.5]]
    assert (output.sound_packets, output.beep_s) == (source.sound_packets, source.beep_s)
    with av.open("out.mp4") as container:
        stream = container.streams.video[0]
        assert stream.duration * stream.time_base == Fraction(12, 30)
        assert stream.average_rate == stream.guessed_rate == 60


def test_variable_rate_is_resampled_by_timestamp():
    times = [0, 1, 2, 4, 5, 8, 9, 10]
    stamps = [3000 + 1000 * time for time in times]
    output, _ = convert_frames(render_pan(times), source={"stamps": stamps}, fps=50)
    np.testing.assert_allclose(output.times_s, 0.1 + np.arange(19) / 50, atol=1e-9)
    np.testing.assert_allclose(decode_times(output), np.arange(19) * 30 / 50, atol=0.2)


@pytest.mark.parametrize("fps", [47.123, 50, 59.94])
def test_last_frame_is_trimmed_to_the_duration(fps):
    interpolate_video(make_video("in.mp4", render_pan(range(14))), "out.mp4", fps=fps)
    assert probe_media("out.mp4").duration_s == pytest.approx(14 / 30, abs=1e-4)


def test_no_frame_is_blended_across_a_cut():
    output, summary = convert_frames(
        np.concatenate([render_pan(range(4)), render_pan(range(10, 14), seed=1)]), factor=4
    )
    expected = np.concatenate([np.arange(16) / 4, 10 + np.arange(16) / 4])
    np.testing.assert_allclose(decode_times(output), expected, atol=0.25)
    assert summary.shots == 2


@pytest.mark.parametrize("factor", [1, 2])
def test_repeats_are_replaced_by_uniform_motion(factor):
    output, summary = convert_frames(render_pan([0, 1, 1, 3, 4, 4, 4, 7, 8]), factor=factor)
    np.testing.assert_allclose(decode_times(output), np.arange(9 * factor) / factor, atol=0.2)
    assert summary.repeats == 3


def test_static_clip_requests_no_synthesis(requested_times):
    output, summary = convert_frames(render_pan([3] * 9))
    assert (len(output.frames), summary.repeats, requested_times) == (18, 0, [])


def test_long_gap_is_held():
    output, _ = convert_frames(
        render_pan(range(4)), source={"stamps": [0, 1000, 61000, 62000]}, fps=60
    )
    assert len(output.frames) == 126
    assert (output.rgb[2:122] == probe_media("in.mp4").rgb[1]).all()


def test_slow_motion_keeps_audio_and_tags(caplog):
    source = {"sound": "aac", "tags": {"title": "Pan"}}
    output, _ = convert_frames(render_pan(range(3)), source=source, slow=20)
    np.testing.assert_allclose(output.times_s, np.arange(60) / 30, atol=1e-9)
    np.testing.assert_allclose(decode_times(output), np.arange(60) / 20, atol=0.25)
    assert output.duration_s == pytest.approx(2, abs=0.03)
    assert output.tags["title"] == "Pan"
    assert output.sound_packets
    assert not caplog.messages


def test_bit_depth_rotation_and_colour_are_preserved():
    colour = {"colorspace": 9, "color_primaries": 9, "color_trc": 18}
    source = {"pix_fmt": "yuv420p10le", "rotation": (90,), "context": colour}
    output, _ = convert_frames(render_pan(range(3)), source=source)
    assert (output.first.format.name, output.first.rotation) == ("yuv420p10le", 90)
    assert {name: getattr(output.first, name) for name in colour} == colour


def test_image_directory_is_read_as_video(tmp_path):
    (tmp_path / "in").mkdir()
    for index, frame in enumerate(render_pan(range(4))):
        cv2.imwrite(f"in/{index}.png", frame)
    interpolate_video("in", "out.mp4", folder_fps=12, factor=3, crf=0)
    output = probe_media("out.mp4")
    np.testing.assert_allclose(output.times_s, np.arange(12) / 36, atol=1e-9)
    np.testing.assert_allclose(decode_times(output), np.arange(12) / 3, atol=0.25)


def test_failure_leaves_no_file_and_no_thread(tmp_path, monkeypatch):
    def raise_error(_, requests):
        next(requests)
        raise JaxcamError("no memory")

    monkeypatch.setattr(pipeline.create_synthesizer, "synthesize_frames", raise_error)
    threads = set(threading.enumerate())
    with pytest.raises(JaxcamError, match="no memory"):
        convert_frames(render_pan(range(16)))
    assert [path.name for path in tmp_path.iterdir()] == ["in.mp4"]
    assert not [thread for thread in set(threading.enumerate()) - threads if "Pool" in thread.name]


def test_source_is_never_overwritten():
    with pytest.raises(JaxcamError, match="never overwritten"):
        convert_frames(render_pan(range(2)), target="in.mp4", force=True)
