import numpy as np
from scipy.spatial.transform import Rotation

from jaxcam.geometry.rotations import integrate_rotation, rotate_vectors


def test_rotation_matches_scipy_down_to_zero_angle():
    vectors, axes = np.random.default_rng(0).normal(size=(2, 40, 3))
    rotations = axes * np.append(np.geomspace(1e-12, 2, 39), 0)[:, None]
    expected = Rotation.from_rotvec(rotations).apply(vectors)
    np.testing.assert_allclose(rotate_vectors(vectors, rotations), expected, atol=1e-12)


def test_integration_includes_the_coning_term():
    steps = np.linspace([0.1, 0, 0.02], [0, 0.1, -0.03], 1000) / 1000
    expected = Rotation.identity()
    for step in Rotation.from_rotvec(steps):
        expected *= step
    actual = integrate_rotation(steps[:500].sum(axis=0), steps[500:].sum(axis=0))
    assert np.abs(steps.sum(axis=0) - expected.as_rotvec()).max() > 8e-4
    np.testing.assert_allclose(actual, expected.as_rotvec(), atol=2e-5)
