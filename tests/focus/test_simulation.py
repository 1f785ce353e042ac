import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcam.focus.config import CONTROLLER_NAMES, HELD_OUT_CONTROLLER, TaskConfig
from jaxcam.focus.controllers import simulate_controller
from jaxcam.focus.metrics import compute_travel
from jaxcam.focus.optics import estimate_sharpness_curves, render_sharpness_curves
from jaxcam.focus.scenes import DIOPTRES, sample_scene
from jaxcam.focus.sharpness import FIXED_BOXES, measure_sharpness, select_region
from jaxcam.training.config import RECIPE_DIRECTORY, read_config

pytestmark = pytest.mark.unoptimized

KEY = jax.random.key(0)


def test_sharpness_matches_opencv_mean_squared_sobel():
    contrast = np.linspace(0, 1, 200, dtype=np.float32)
    stack = np.random.default_rng(0).random((2, 100, 200), np.float32) * contrast
    face_box = np.float32([0.1, 0.25, 0.4, 0.5])
    sharpness = jax.jit(measure_sharpness)(stack, face_box)
    assert sharpness.shape == (1 + 9 + 51 + 1, 2)
    boxes_px = np.round(np.vstack([FIXED_BOXES, face_box]) * [200, 100, 200, 100]).astype(int)
    for image, actual in zip(stack, sharpness.T, strict=True):
        energy = sum(cv2.Sobel(image, -1, *order) ** 2 for order in ((1, 0), (0, 1)))
        expected = [
            energy[max(top, 1) : min(bottom, 99), max(left, 1) : min(right, 199)].mean()
            for left, top, right, bottom in boxes_px
        ]
        np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_objective_selects_sharpest_of_its_regions():
    peaks = np.ones((1, 62), np.float32)
    peaks[0, [4, 30]] = 2, 3
    regions = [select_region(KEY, peaks, objective).item() for objective in range(4)]
    assert regions == [0, 4, 30, 61]


def test_rendered_face_sharpness_peaks_at_face_depth_and_matches_closed_form():
    render, estimate = jax.jit(render_sharpness_curves), jax.jit(estimate_sharpness_curves)
    scenes = jax.jit(jax.vmap(lambda key: sample_scene(key, 1)))(jax.random.split(KEY, 4))
    for index in range(4):
        scene = jax.tree.map(lambda field, index=index: np.array(field[index]), scenes)
        rendered, estimated = jax.device_get(
            (render(KEY, scene)[0, -1], estimate(KEY, scene, 3)[0])
        )
        assert DIOPTRES[rendered.argmax()] == pytest.approx(scene.dioptres[0, 2], abs=0.21)
        assert np.corrcoef(rendered, estimated)[0, 1] > 0.95
        assert estimated.max() == pytest.approx(rendered.max(), rel=0.5)


@pytest.mark.parametrize("name", CONTROLLER_NAMES)
def test_controller_converges_on_new_subject_and_hunts(name):
    subject = np.where(np.arange(400) < 100, 3.0, 4.6)
    curves = jnp.asarray(0.05 + 1 / (1 + (np.subtract.outer(subject, DIOPTRES) / 0.5) ** 2))
    simulate = jax.vmap(lambda key: simulate_controller(name, key, curves, DIOPTRES, 0.2))
    paths = np.asarray(jax.jit(simulate)(jax.random.split(KEY, 32)))
    assert np.median(paths[:, 200:]) == pytest.approx(4.6, abs=0.11)
    assert compute_travel(paths).mean() > 3 * 1.6
    assert DIOPTRES[0] - 1e-6 <= paths.min() <= paths.max() <= DIOPTRES[-1] + 1e-6


def test_no_recipe_trains_on_held_out_controller():
    for path in RECIPE_DIRECTORY.rglob("focus*.toml"):
        assert HELD_OUT_CONTROLLER not in TaskConfig(**read_config(path).task).controllers
