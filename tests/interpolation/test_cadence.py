"""The source time that each output shows, for clips that were padded by repeating frames."""

from fractions import Fraction

import cv2
import numpy as np
import pytest

from jaxcam.interpolation.spans import plan_outputs, split_into_spans
from jaxcam.interpolation.timeline import Timeline, parse_retiming
from jaxcam.io.video.clip import Frame, VideoFormat
from jaxcam.io.video.reader import open_clip
from jaxcam.synthetic.textures import generate_fractal_noise
from tests.media import make_video

SCENE = 128 + 35 * generate_fractal_noise(np.random.default_rng(0), 72, 400)


def render_pan(positions):
    views = [cv2.getRectSubPix(SCENE, (128, 72), (63.5 + 1.5 * x, 35.5)) for x in positions]
    return np.clip(views, 0, 255).astype(np.uint8)


def plan_positions(positions, rate, *, factor=None, fps=None, clip=None):
    """Returns the pan's position in each output, and whether that output is a copy."""
    video = VideoFormat(128, 72, "gray", Fraction(1, rate), Fraction(rate))
    frames = [Frame((view,), index, 1) for index, view in enumerate(render_pan(positions))]
    if clip:
        video, frames = clip.format, list(clip.read_frames())
    position_at = {frame.pts: x for frame, x in zip(frames, positions, strict=True)}
    timeline, outputs = Timeline(video, parse_retiming(factor, fps, None)), []
    for span in split_into_spans(frames, video, can_extrapolate=True):
        for time, frame, t in plan_outputs(span, 0, timeline):
            a, b = (
                position_at[x.pts]
                for x in (span.pair if span.pair and t is not None else [frame] * 2)
            )
            outputs.append((time * video.tick_s, a + (t or 0) * (b - a), t is None))
    times_s, shown, is_copy = np.array(outputs, float).T
    np.testing.assert_allclose(np.diff(times_s), float(1 / timeline.format.rate))
    assert len(times_s) == pytest.approx(len(frames) * timeline.frame_count_ratio, abs=0.999)
    return shown, is_copy


@pytest.mark.parametrize(
    ("film_rate", "rate"), [(24, 30), (25, 30), (24, 60), (25, 60), (20, 30), (15, 25), (18, 24)]
)
@pytest.mark.parametrize("phase", [0, 1, 3])
def test_padded_film_moves_uniformly(film_rate, rate, phase):
    positions = (np.arange(40) + phase) * film_rate // rate
    shown, _ = plan_positions(positions, rate, factor=2)
    np.testing.assert_allclose(np.diff(shown[:-4]), film_rate / rate / 2, atol=1e-6)


def test_long_cycle_is_recovered_after_its_first_repeats():
    shown, _ = plan_positions(np.arange(110) * 24 // 25, 25, fps=60)
    np.testing.assert_allclose(np.diff(shown[70:-4]), 24 / 60, atol=1e-6)


def test_original_rate_copies_the_original_frames():
    shown, is_copy = plan_positions((np.arange(40) + 2) * 4 // 5, 30, fps=24)
    assert shown.tolist() == list(range(1, 33))
    assert is_copy.all()


def test_cadence_survives_keyframes_on_repeats(tmp_path):
    positions = np.arange(50) * 4 // 5
    frames = render_pan(positions)[..., None].repeat(3, axis=-1)
    path = make_video(tmp_path / "in.mp4", frames, options={"crf": "28", "g": "7"})
    shown, _ = plan_positions(positions, 30, fps=60, clip=open_clip(path))
    np.testing.assert_allclose(np.diff(shown[:-4]), 24 / 60, atol=1e-6)


def test_change_of_phase_is_followed():
    positions = np.concatenate([np.arange(32) * 4 // 5, 25 + (np.arange(40) + 2) * 4 // 5 - 1])
    steps = np.diff(plan_positions(positions, 30, fps=60)[0][:-4])
    assert steps.min() > 0
    assert np.sum(abs(steps - 24 / 60) > 1e-6) <= 6


@pytest.mark.parametrize(
    "durations", [[1, 1, 1, 2] * 8, [2] * 20, [3] * 12, [2, 2, 3, 1, 2, 3, 3, 1, 1, 2, 2, 2, 3, 2]]
)
def test_dropped_frames_and_animation_keep_their_timestamps(durations):
    """Each distinct frame shows the position that matches its timestamp."""
    positions = (np.cumsum(durations) - durations).repeat(durations)
    shown, _ = plan_positions(positions, 30, factor=2)
    np.testing.assert_allclose(shown[:-6], np.arange(len(shown) - 6) / 2, atol=1e-6)


def test_static_scene_after_padded_film_is_copied():
    positions = np.minimum(np.arange(60) * 4 // 5, 24)
    shown, is_copy = plan_positions(positions, 30, factor=2)
    np.testing.assert_allclose(np.diff(shown[:50]), 0.4, atol=1e-6)
    assert is_copy[64:].all()
