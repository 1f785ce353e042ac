import numpy as np
import pytest

from jaxcam.focus.metrics import Scores, compute_scores, interpolate_error


def test_scores_match_known_values():
    requests, lens = np.array([[0, 2, 0, 2, 2, 2.0]]), np.array([[0, 0, 0, 1, 1, 1.0]])
    scores = compute_scores(requests, lens, sharpness=(np.array([2, 2]), np.array([1, 2])))
    assert scores[:4] == pytest.approx((100 * 5 / 6, 100 * 2 / 3, -25, 5 / 6))
    assert np.isnan(compute_scores(0 * requests, lens).reduction)


def test_lag_equals_applied_delay():
    paths = np.random.default_rng(0).normal(3, 1, (2, 200))
    assert compute_scores(paths, np.roll(paths, 7, axis=1)).lag_frames == 7


def test_baseline_error_is_interpolated_on_pareto_front():
    scores = [Scores(reduction, 0, 0, error, 0) for reduction, error in [(40, 1), (50, 9), (60, 3)]]
    assert [interpolate_error(scores, reduction) for reduction in (10, 50)] == [1, 2]
    assert np.isnan(interpolate_error(scores, 70))
