import numpy as np
import pytest

from jaxcam.io.video.timestamps import repair_timestamps


def repair_to_list(timestamps):
    return list(repair_timestamps(timestamps, nominal_interval=100, min_interval=3))


@pytest.mark.parametrize(
    "timestamps",
    [[], [7], [-200, -100, 0], [0, 550, 650, 700, 800], [0, 100, 90_000, 90_100, 90_200]],
)
def test_valid_timestamps_are_unchanged(timestamps):
    assert repair_to_list(timestamps) == timestamps


@pytest.mark.parametrize(
    "timestamps",
    [
        [0, 300, 200, 400, 100, 500],
        [0, 100, 100, 300, 400, 500],
        [0, 200, 200, 300, 400, 500],
        [0, 100, 200, 200, 201, 500],
        [0, 100, None, 300, None, None],
        [None] * 6,
        [0] * 20,
        [0, 100, 99_999, 300, 400, 500],
        [*range(0, 2000, 100), 0, 2100, 2200],
        [*range(0, 2000, 100)] * 3,
    ],
)
def test_corrupted_constant_rate_timestamps_are_restored(timestamps):
    np.testing.assert_allclose(repair_to_list(timestamps), 100 * np.arange(len(timestamps)), atol=1)


def test_random_timestamps_become_increasing_and_keep_count():
    rng = np.random.default_rng(0)
    for _ in range(500):
        steps = rng.choice([-5000, -200, -1, 0, 0, 1, 100, 100, 100, 5000], rng.integers(1, 40))
        timestamps = [None if rng.random() < 0.1 else int(t) for t in np.cumsum(steps)]
        times = repair_to_list(timestamps)
        assert len(times) == len(timestamps)
        assert (np.diff(times) >= 3).all()
