import numpy as np
import pytest
from scipy.ndimage import uniform_filter1d
from scipy.signal import lfilter, savgol_filter

from jaxcam.focus import filters

pytestmark = pytest.mark.unoptimized

PATHS = np.random.default_rng(0).normal(3, 1, (2, 200)).astype(np.float32)


def test_teacher_filters_match_scipy():
    expected = uniform_filter1d(PATHS, 41, mode="nearest")
    np.testing.assert_allclose(filters.apply_moving_average(PATHS), expected, atol=1e-5)
    expected = savgol_filter(PATHS.astype(float), 141, 3, mode="nearest")
    np.testing.assert_allclose(filters.apply_savitzky_golay(PATHS), expected, atol=1e-5)


def test_weighted_moving_average_lags_ramp_by_third_of_window():
    ramp = np.arange(60, dtype=np.float32)
    lag = ramp - filters.apply_weighted_moving_average(ramp)
    np.testing.assert_allclose(lag[19:], 19 / 3, atol=1e-4)


def test_one_euro_is_low_pass_with_speed_dependent_cutoff():
    gain, offsets = 1 / (1 + 30 / (2 * np.pi * 0.7)), PATHS - PATHS[:, :1]
    expected = lfilter([gain], [1, gain - 1], offsets)
    np.testing.assert_allclose(filters.apply_one_euro(offsets, 0.7, 0.0), expected, atol=1e-5)
    # After a unit step, the speed is 30 per second, low-passed at 1 Hz.
    cutoff_hz = 0.7 + 2 * 30 / (1 + 30 / (2 * np.pi))
    step_response = filters.apply_one_euro(np.float32([0, 1]), 0.7, 2.0)
    assert step_response[1] == pytest.approx(1 / (1 + 30 / (2 * np.pi * cutoff_hz)))


def test_dead_band_holds_then_converges_to_quarter_band():
    lens = filters.apply_dead_band(np.float32([0, 0.9, 2, 2, 2, 2, 2]), 1.0, 0.5)
    assert lens.tolist() == [0, 0, 1, 1.5, 1.75, 1.75, 1.75]


def test_quantization_has_hysteresis():
    lens = filters.quantize_path(np.float32([4.2, 4.6, 4.4, 4.8, 4.4, 7.1]), 1)
    assert lens.tolist() == [4, 4, 4, 5, 5, 7]
