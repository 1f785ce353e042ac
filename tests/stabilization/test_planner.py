"""Planning from synthetic motion, whose true path is known exactly."""

import numpy as np
import pytest

from jaxcam.geometry import fields
from jaxcam.stabilization.analysis import KeyframeMatch, PairMotion
from jaxcam.stabilization.planner import Planner
from jaxcam.stabilization.smoothing import SmoothingPolicy

EDGE = np.linspace(-1, 1, 201)
BORDER_UV = np.concatenate(
    [fields.build_grid(EDGE, [-1, 1]), fields.build_grid([-1, 1], EDGE)], axis=None
)
BORDER_UV = BORDER_UV.reshape(-1, 2)


HALF_SIZE = np.array([320, 180]) / np.hypot(320, 180)


def generate_pairs(times_s, path_px):
    """`path_px` is [frames, terms, 2], in pixels of a 320 x 180 frame."""
    velocity = np.diff(path_px, axis=0) * HALF_SIZE[0] / 160
    rows = zip(np.diff(times_s), velocity, np.diff(velocity, axis=0, prepend=0), strict=True)
    return (PairMotion(*row, 0.3, 0.3, 0.9, 0.0) for row in rows)


def plan_path(times_s, path_px, crop, fps=30, **policy):
    planner = Planner(HALF_SIZE, fps, crop, SmoothingPolicy(**policy))
    warps = list(planner.plan_warps(generate_pairs(times_s, path_px)))
    assert len(warps) == len(times_s)
    return np.array([warp.crop for warp in warps]), np.stack([warp.field_uv for warp in warps])


def create_translation(x_px):
    path_px = np.zeros((len(x_px), fields.TERM_COUNT, 2))
    path_px[:, 0, 0] = x_px
    return path_px


@pytest.mark.parametrize("crop", [None, 0.7, 0.9, 0.995])
def test_border_stays_inside_source_for_extreme_motion(crop):
    steps = np.random.default_rng(0).normal(size=(1500, fields.TERM_COUNT, 2))
    steps[:400] /= 100
    path_px = np.cumsum(steps * (12 / 4.0**fields.DEGREES)[:, None], axis=0)
    crops, field_uv = plan_path(np.arange(1500) / 30, path_px, crop)
    max_coordinate = np.abs(
        crops[:, None, None] * BORDER_UV + fields.evaluate_basis(BORDER_UV) @ field_uv
    ).max()
    assert 1 - 1e-3 < max_coordinate < 1 + 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_border_stays_inside_source_for_irregular_timestamps(seed):
    rng = np.random.default_rng(seed)
    times_s = np.cumsum(rng.choice([1e-4, 1e-3, 0.03, 0.03, 1, 3000], 150))
    path_px = np.cumsum(
        rng.normal(0, 9, (150, fields.TERM_COUNT, 2)) / 3.0 ** fields.DEGREES[None, :, None], axis=0
    )
    _, field_uv = plan_path(times_s, path_px, 0.9)
    assert (
        0.95
        < np.abs(0.9 * BORDER_UV + fields.evaluate_basis(BORDER_UV) @ field_uv).max()
        < 1 + 1e-4
    )


def test_window_transitions_are_smooth():
    times_s = np.arange(1000) / 30
    x_px = 20 * times_s + 4 * np.sin(13 * times_s) + 30 * np.sin(0.3 * times_s)
    _, field_uv = plan_path(times_s, create_translation(x_px), 0.9)
    assert np.abs(np.diff(x_px - 160 * field_uv[:, 0, 0], 2)[60:-60]).max() < 0.01


def test_dropped_frames_in_uniform_pan_need_no_crop():
    times_s = np.delete(np.arange(120) / 30, [30, 31, 70, 95])
    crops, _ = plan_path(times_s, create_translation(150 * times_s), None)
    assert (crops == 1).all()


def test_default_crop_scales_with_shake():
    times_s = np.arange(150) / 30
    crops = [
        plan_path(times_s, create_translation(a * np.sin(20 * times_s)), None)[0].mean()
        for a in (1, 8, 80)
    ]
    np.testing.assert_allclose(crops, [1 - 1.25 / 160, 1 - 10 / 160, 0.8], atol=0.005)


def test_default_crop_has_hysteresis_and_changes_smoothly():
    times_s = np.arange(2400) / 30
    amplitude = np.where((times_s > 10) & (times_s < 40), 10 + np.sin(times_s), 0)
    crops, _ = plan_path(times_s, create_translation(amplitude * np.sin(20 * times_s)), None)
    assert (crops[:150] == 1).all()
    assert np.ptp(crops[450:1100]) == 0
    assert crops[600] == pytest.approx(1 - 12.5 / 160, abs=0.02)
    assert crops[-1] == 1
    assert np.abs(np.diff(crops, 2)).max() < 1e-4


@pytest.mark.parametrize("count", [1, 2, 61, 120, 121, 122, 180, 181, 182, 700])
def test_lookahead_is_bounded_and_every_frame_has_a_warp(count):
    pairs, consumed = generate_pairs(np.arange(count) / 30, create_translation(np.zeros(count))), []
    planner = Planner(HALF_SIZE, 30, 0.9)
    warps = planner.plan_warps(consumed.append(pair) or pair for pair in pairs)
    lookaheads = [len(consumed) - index for index, _ in enumerate(warps)]
    assert len(lookaheads) == count
    assert max(lookaheads) <= planner.lookahead_frames


def test_timestamps_that_contradict_motion_are_ignored():
    capture_times_s = np.arange(120) / 30
    timestamps_s = capture_times_s + np.pad([0.012, 0.03, 0.05, 0.02], (4, 112))
    crops, _ = plan_path(timestamps_s, create_translation(150 * capture_times_s), None)
    assert (crops == 1).all()


def test_strength_scales_time_constants():
    times_s = np.arange(900) / 30
    x_px = 5 * np.sin(3 * times_s)
    for strength in (0, 0.5, 1, 2):
        _, field_uv = plan_path(times_s, create_translation(x_px), 0.8, strength=strength)
        measured_gain = (x_px - 160 * field_uv[:, 0, 0])[300:600].std() / x_px[300:600].std()
        gain = 1 / (1 + (0.9 * strength) ** 2 + (2.7 * strength) ** 4)
        assert measured_gain == pytest.approx(gain, abs=0.03)


@pytest.mark.parametrize("crop", [None, 0.8])
def test_tripod_cancels_slow_drift(crop):
    times_s = np.arange(600) / 30
    x_px = 0.8 * times_s + 6 * np.sin(0.7 * times_s)
    _, field_uv = plan_path(times_s, create_translation(x_px), crop, tripod=True)
    assert np.ptp(x_px - 160 * field_uv[:, 0, 0]) < 0.05


def test_keyframe_matches_cancel_a_bias_in_the_pairs():
    times_s = np.arange(300) / 30
    x_px = 5 * np.sin(9 * times_s)
    pairs = list(generate_pairs(times_s, create_translation(x_px + 0.3 * times_s)))
    to_keyframe = create_translation(-x_px) * HALF_SIZE[0] / 160
    for index in range(0, len(pairs), 4):
        pairs[index] = pairs[index]._replace(keyframe_match=KeyframeMatch(0, to_keyframe[index]))
    warps = Planner(HALF_SIZE, 30, 0.9, SmoothingPolicy(tripod=True)).plan_warps(pairs)
    assert np.ptp(x_px - [160 * warp.field_uv[0, 0] for warp in warps]) < 0.3


@pytest.mark.parametrize(("range_px", "is_reported"), [(30, False), (40, True)])
def test_tripod_reports_a_range_that_exceeds_the_margins(range_px, is_reported, caplog):
    times_s = np.arange(150) / 30
    plan_path(times_s, create_translation(range_px * (times_s / 5) ** 3), 0.9, tripod=True)
    assert ("the margin of crop 0.90 runs out" in caplog.text) == is_reported


@pytest.mark.parametrize("fps", [30, 1000])
@pytest.mark.parametrize("policy", [{"tripod": True}, {"strength": 4}])
def test_strongest_smoothing_follows_pan_within_border(policy, fps):
    times_s = np.arange(900) / fps
    x_px = np.linspace(0, 400, 900) + 30 * np.sin(np.arange(900) / 40)
    _, field_uv = plan_path(times_s, create_translation(x_px), 0.9, fps, **policy)
    assert (
        0.99
        < np.abs(0.9 * BORDER_UV + fields.evaluate_basis(BORDER_UV) @ field_uv).max()
        < 1 + 1e-4
    )
