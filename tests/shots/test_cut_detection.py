"""Cut certainties on synthetic shots whose edits are known."""

from functools import cache
from operator import length_hint

import cv2
import numpy as np
import pytest

from jaxcam.shots.cut_detection import CERTAIN_CUT, LOOKAHEAD_FRAMES, PROBABLE_CUT, detect_cuts
from jaxcam.shots.thumbnails import create_thumbnail
from jaxcam.synthetic.textures import generate_fractal_noise

WIDTH, HEIGHT = 256, 144


@cache
def generate_scene(seed):
    return 120 + 35 * generate_fractal_noise(np.random.default_rng(seed), HEIGHT, 1200)


def render_pan(positions, seed=0):
    return np.stack([generate_scene(seed)[:, left : left + WIDTH] for left in positions])


def render_subject(positions):
    """A fixed camera, and a subject that covers 4% of the frame."""
    frames = render_pan([0] * len(positions))
    for frame, left in zip(frames, positions, strict=True):
        frame[40:90, left : left + 30] = generate_scene(9)[:50, :30] - 50
    return frames


def score_frames(frames, times=None):
    noisy = frames + np.random.default_rng(0).normal(0, 1.5, np.shape(frames))
    thumbnails = [create_thumbnail(frame, 255) for frame in noisy.clip(0, 255).astype(np.uint8)]
    return np.array([*detect_cuts(zip(times or range(len(frames)), thumbnails, strict=True))])


def find_cuts(frames, times=None):
    return np.flatnonzero(score_frames(frames, times) >= PROBABLE_CUT).tolist()


@pytest.mark.parametrize("speed", [0, 3, 20])
@pytest.mark.parametrize("repeats", [1, 3])
def test_cut_between_scenes_is_certain(speed, repeats):
    shots = [render_pan(speed * np.arange(6).repeat(repeats), seed) for seed in (0, 1)]
    scores = score_frames(np.concatenate(shots))
    assert np.flatnonzero(scores >= PROBABLE_CUT).tolist() == [6 * repeats]
    assert scores.max() >= CERTAIN_CUT


@pytest.mark.parametrize("length", [1, 2])
def test_both_cuts_around_a_short_shot_are_found(length):
    frames = render_pan(range(0, 36, 3))
    frames[5 : 5 + length] = render_pan(range(0, 3 * length, 3), seed=1)
    assert find_cuts(frames) == [5, 5 + length]


def test_cut_to_black_is_found():
    frames = render_pan(range(0, 36, 3))
    frames[6:] = 16
    assert find_cuts(frames) == [6]


@pytest.mark.parametrize("render_frames", [render_pan, render_subject])
@pytest.mark.parametrize("skipped_count", [10, 25])
def test_jump_cut_is_probable_but_not_certain(render_frames, skipped_count):
    scores = score_frames(
        render_frames(2 * np.delete(range(skipped_count + 12), range(6, 6 + skipped_count)))
    )
    assert np.flatnonzero(scores >= PROBABLE_CUT).tolist() == [6]
    assert scores.max() < CERTAIN_CUT


def test_jump_that_the_timestamps_explain_is_not_a_cut():
    times = [*range(6), *range(11, 17)]
    frames = render_pan(3 * np.array(times))
    assert (find_cuts(frames), find_cuts(frames, times)) == ([6], [])


def test_motion_that_starts_and_stops_is_not_a_cut():
    assert not find_cuts(render_pan([0] * 7 + [14, 30, 44] + [44] * 7))


def test_blurred_pan_is_not_a_cut():
    speeds = [4, 4, 6, 10, 25, 50, 60, 45, 20, 8, 4, 4]
    frames = render_pan(np.cumsum(speeds))
    frames[4:9] = [cv2.filter2D(x, -1, np.eye(15, dtype=np.float32) / 15) for x in frames[4:9]]
    assert not find_cuts(frames)


@pytest.mark.parametrize("period", [6, 9, 16])
def test_pan_across_a_fence_is_not_a_cut(period):
    offsets = np.cumsum(period * np.random.default_rng(0).uniform(0.7, 1.3, 24))[:, None, None]
    coverage = np.clip(0.5 + np.sin(2 * np.pi * (np.arange(WIDTH) + offsets) / period), 0, 1)
    frames = render_pan(range(0, 48, 2))
    assert not find_cuts(frames + coverage * (225 - frames))


@pytest.mark.parametrize(
    "gains",
    [[1.8], [4], [20], [3, 3, 3], [6, 3, 2, 1.4], [0.5] * 9, [0.7, 0.4, 0.1, 0, 0, 0.3, 0.6]],
    ids=["flash", "clipped", "white", "long", "decaying", "exposure", "fade"],
)
def test_change_of_brightness_is_not_a_cut(gains):
    frames = render_pan(range(0, 48, 3))
    frames[5 : 5 + len(gains)] *= np.reshape(gains, (-1, 1, 1))
    assert not find_cuts(frames)


def test_flash_that_reveals_other_detail_is_not_a_cut():
    frames = render_pan(range(0, 36, 3)) / 8
    frames[6] += render_pan([0], seed=1)[0]
    assert not find_cuts(frames)


def test_caption_over_continuous_motion_is_not_a_cut():
    frames = render_subject(range(0, 24, 2))
    frames[6:, 120:136, 40:200] = 255 * (generate_scene(3)[:16, :160] > 120)
    assert not find_cuts(frames)


def test_lookahead_is_bounded_on_repeated_frames():
    frames = render_pan(np.arange(60) // 5 * 4)
    thumbnails = iter([*enumerate(create_thumbnail(frame, 255) for frame in frames)])
    for index, _ in enumerate(detect_cuts(thumbnails)):
        assert len(frames) - length_hint(thumbnails) <= index + 1 + LOOKAHEAD_FRAMES


@pytest.mark.parametrize("shape", [(1, 1), (2, 4000), (4000, 2), (1081, 1919)])
def test_any_size_and_bit_depth_is_supported(shape):
    noise = np.random.default_rng(0).integers(-2, 3, shape)
    thumbnails = [create_thumbnail(np.uint16(level + noise), 1023) for level in (200, 600)]
    np.testing.assert_allclose([x.mean() for x in thumbnails], [50, 150], atol=1)
    assert [*detect_cuts(enumerate(thumbnails))] == [0, 1]
