from fractions import Fraction
from functools import cache
from itertools import count, islice

import cv2
import numpy as np
import pytest

from jaxcam.interpolation.spans import split_into_spans
from jaxcam.io.video.clip import Frame, VideoFormat

VIDEO = VideoFormat(160, 90, "gray", Fraction(1, 30), Fraction(30))


@cache
def generate_scene(seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(90, 400)), (0, 0), 3)
    return np.clip(128 + 40 * noise / noise.std(), 0, 255)


def render_view(name):
    """The name "a3" means scene "a" after three steps of a pan."""
    left = 3 * int(name[1:])
    return generate_scene(ord(name[0]))[:, left : left + 160]


def plan_pairs(view_names, *, noise=0, can_extrapolate=True):
    """Maps the index of each span's first frame to the indices of its pair."""
    rng = np.random.default_rng(0)
    images = (render_view(name) + rng.normal(0, noise, (90, 160)) for name in view_names.split())
    frames = [Frame((p.clip(0, 255).astype(np.uint8),), i, 1) for i, p in enumerate(images)]
    spans = list(split_into_spans(frames, VIDEO, can_extrapolate=can_extrapolate))
    assert [frame.pts for span in spans for frame in span.frames] == list(range(len(frames)))
    return {span.frames[0].pts: span.pair and tuple(f.pts for f in span.pair) for span in spans}


def test_last_frame_of_a_shot_is_extrapolated():
    assert plan_pairs("a0 a1 a2 b0 b1") == {0: (0, 1), 1: (1, 2), 2: (1, 2), 3: (3, 4), 4: (3, 4)}


def test_last_frame_of_a_shot_is_held_without_extrapolation():
    assert plan_pairs("a0 a1 b0 b1", can_extrapolate=False) == {
        0: (0, 1),
        1: None,
        2: (2, 3),
        3: None,
    }


def test_single_frame_shot_is_held():
    assert plan_pairs("a0") == {0: None}
    assert plan_pairs("a0 b0") == {0: None, 1: None}
    assert plan_pairs("a0 a1 b0 c0 c1") == {0: (0, 1), 1: (0, 1), 2: None, 3: (3, 4), 4: (3, 4)}


@pytest.mark.parametrize("noise", [0, 1.5])
@pytest.mark.parametrize("repeats", [1, 2, 4])
def test_repeats_during_motion_are_merged(repeats, noise):
    spans = plan_pairs("a0 a1" + " a1" * repeats + " a3 a4", noise=noise)
    assert spans[1] == (1, repeats + 2)
    assert len(spans) == 4


def test_animation_on_twos_is_extrapolated_before_a_cut():
    spans = plan_pairs("a0 a0 a1 a1 b0 b0 b1 b1")
    assert spans == {0: (0, 2), 2: (0, 2), 4: (4, 6), 6: (4, 6)}


def test_neighbours_have_relative_times_and_stop_at_cuts():
    views = map(render_view, ["a0", "a1", "a3", "a4", "b0", "b1"])
    timestamps = zip(views, (0, 1, 3, 4, 5, 6), (1, 2, 1, 1, 1, 1), strict=True)
    frames = [Frame((view.astype(np.uint8),), *timing) for view, *timing in timestamps]
    neighbours = [
        [
            neighbour and (neighbour.frame.pts, neighbour.t)
            for neighbour in (span.before, span.after)
        ]
        for span in split_into_spans(frames, VIDEO, can_extrapolate=True)
    ]
    assert neighbours == [
        [None, (3, 3.0)],
        [(0, -0.5), (4, 1.5)],
        *[[(1, -2.0), None]] * 2,
        *[[None, None]] * 2,
    ]


def test_pause_is_held():
    spans = plan_pairs("a0" + " a1" * 7 + " a2")
    assert spans == {0: (0, 1), **dict.fromkeys(range(1, 7)), 7: (7, 8), 8: (7, 8)}


def test_static_end_is_not_extrapolated():
    assert plan_pairs("a0 a1 a2 a2 a2")[2] is None


def test_noisy_static_scene_has_no_repeats():
    assert len(plan_pairs("a0 " * 12, noise=1.5)) == 12


@pytest.mark.parametrize("step", [0, 1])
def test_lookahead_is_bounded(step):
    indices = count()
    frames = (Frame((render_view(f"a{step * i}").astype(np.uint8),), i, 1) for i in indices)
    assert len(list(islice(split_into_spans(frames, VIDEO, can_extrapolate=True), 20))) == 20
    assert next(indices) <= 45
