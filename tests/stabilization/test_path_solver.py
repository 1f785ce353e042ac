import numpy as np
import pytest
from scipy.optimize import nnls

from jaxcam.stabilization.path_solver import (
    TimeConstants,
    fuse_with_differences,
    solve_constrained_correction,
    solve_correction,
)

CONSTANTS = TimeConstants(velocity_s=0.3, acceleration_s=0.4)


def smooth_path(path, times_s):
    return path + solve_correction(np.diff(path)[:, None], np.diff(times_s), CONSTANTS)[:, 0]


@pytest.mark.parametrize(("hertz", "gain"), [(0.2, 0.83), (0.5, 0.23), (1.0, 0.022)])
def test_sinusoid_gain_matches_analytic_response(hertz, gain):
    times_s = np.arange(1800) / 30
    result = smooth_path(np.sin(2 * np.pi * hertz * times_s), times_s)
    assert np.abs(result[600:1200]).max() == pytest.approx(gain, rel=0.03)


@pytest.mark.parametrize(("fps", "drop_fraction"), [(24, 0), (30, 0), (60, 0), (30, 0.1)])
def test_path_is_independent_of_frame_rate(fps, drop_fraction):
    def compute_position(t):
        return 0.2 * np.sin(0.9 * t) + 0.01 * np.sin(17 * t) + 0.005 * np.sin(29 * t + 1)

    fine_s, times_s = np.linspace(0, 10, 1201), np.linspace(0, 10, 10 * fps + 1)
    kept = np.random.default_rng(0).random(len(times_s)) >= drop_fraction
    kept[[0, -1]] = True
    times_s = times_s[kept]
    reference = np.interp(times_s, fine_s, smooth_path(compute_position(fine_s), fine_s))
    assert np.abs(smooth_path(compute_position(times_s), times_s) - reference).max() < 6e-4


def test_constrained_path_satisfies_kkt_conditions():
    rng = np.random.default_rng(0)
    displacements, intervals_s = rng.normal(0, 0.02, (39, 2)), rng.uniform(0.02, 0.05, 39)
    constraints = np.array([[1, 0.5], [-1, 0.3], [0.2, 1], [-0.1, -1]])
    bounds = rng.uniform(0.01, 0.02, (40, 4))
    correction = solve_constrained_correction(
        displacements, intervals_s, CONSTANTS, constraints, bounds
    )

    def compute_objective(d):
        durations_s = np.convolve(intervals_s, [0.5, 0.5])[:, None]
        velocity = (displacements + np.diff(d, axis=0)) / intervals_s[:, None]
        acceleration_cost = (np.diff(velocity, axis=0) ** 2 / durations_s[1:-1]).sum()
        velocity_cost = (intervals_s[:, None] * velocity**2).sum()
        return (durations_s * d**2).sum() + 0.3**2 * velocity_cost + 0.4**4 * acceleration_cost

    slack = (bounds - correction @ constraints.T).ravel()
    assert slack.min() > 0
    deltas = 1e-4 * np.eye(80).reshape(80, 40, 2)
    gradient = np.array(
        [compute_objective(correction + n) - compute_objective(correction - n) for n in deltas]
    )
    # Only active constraints have multipliers, and those are non-negative.
    active = np.kron(np.eye(40), constraints)[slack < 1e-6]
    assert len(active) > 3
    assert nnls(active.T, -gradient)[1] < 1e-4 * np.linalg.norm(gradient)


def test_fusing_consistent_measurements_is_the_identity():
    velocity = np.random.default_rng(0).normal(size=(9, 2))
    result = fuse_with_differences(
        velocity, np.diff(velocity, axis=0), np.ones(9), np.full(8, 20.0)
    )
    np.testing.assert_allclose(result, velocity)
