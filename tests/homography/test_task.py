"""The training examples, the validation scores, and which parameters each step updates."""

import cv2
import jax
import numpy as np
import pytest

from jaxcam.homography.scene_rendering import render_examples
from jaxcam.homography.task import SYSTEM
from jaxcam.synthetic.planes import CATEGORIES, plane_pair
from jaxcam.synthetic.textures import generate_dead_leaves
from jaxcam.training.config import read_config
from tests.media import make_video

pytestmark = pytest.mark.unoptimized

TINY_OVERRIDES = [
    *("model.height=32", "model.width=48", "model.window=2", "model.channels=8", "task.margin=4"),
    *("model.depths=[[1],[0,0],[0,0,0]]", "model.heads=[1,1,1]", "model.decoder_heads=[1,1,1]"),
    *("model.mask_channels=8", "model.critic_channels=1", "task.masks=true"),
]
TEXTURE = generate_dead_leaves(np.random.default_rng(0), 120, 400)[..., :3]


def build_task(*overrides):
    config = read_config("homography_paper", [*TINY_OVERRIDES, *overrides])
    return SYSTEM.build_task(config, config.task)


def render_batch(task, scenes):
    keys = jax.random.split(jax.random.key(0), len(scenes.textures))
    return jax.device_get(jax.jit(render_examples, static_argnums=2)(scenes, keys, task.layout))


def measure_mismatch(a, b, b_from_a, mask):
    size_wh, flags = a.shape[1::-1], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpPerspective(np.float32(b), b_from_a, size_wh, flags=flags, borderValue=np.nan)
    mask = mask & np.isfinite(warped)
    return 1 - np.corrcoef(a[..., 0][mask], warped[mask])[0, 1]


@pytest.mark.parametrize("category", CATEGORIES)
def test_ground_truth_matrix_aligns_the_plane_but_not_the_foreground(category):
    plane_error, shifted_error, foreground_error = 0, 0, 0
    for seed in range(8):
        *views, matrix, plane_masks = plane_pair(
            np.random.default_rng(seed), 180, 320, category, [TEXTURE]
        )
        a, b = (cv2.GaussianBlur(np.float32(view), (0, 0), 1.5)[..., None] for view in views)
        interior = cv2.erode(plane_masks[0], np.ones((25, 25))) == 1
        plane_error += measure_mismatch(a, b, matrix, interior)
        shifted_error += measure_mismatch(
            a, b, matrix @ [[1, 0, 2], [0, 1, 2], [0, 0, 1]], interior
        )
        assert (plane_masks[0].min() < 0.01) == ("foreground" in category)
        if "foreground" in category:
            foreground_error += measure_mismatch(a, b, matrix, plane_masks[0] < 0.01)
    assert plane_error < 0.9 * shifted_error
    if "foreground" in category:
        assert foreground_error >= 3 * plane_error


def test_rendered_matrices_align_the_plane_but_not_the_foreground_in_both_directions():
    task = build_task("model.height=64", "model.width=96")
    # Three regular scenes, then three with a large foreground.
    examples = render_batch(task, task.load_batch(np.array([0, 5, 10, 4, 9, 14]), True))
    views, foreground_errors = examples.frames[:, :, 4:-4, 4:-4], []
    coverages = 1 - examples.plane_masks[:, 0].mean(axis=(1, 2, 3))
    assert (coverages[:3] == 0).all()
    assert ((coverages[3:] > 0.2) & (coverages[3:] < 0.47)).all()
    for frames, matrices, masks in zip(views, examples.matrices, examples.plane_masks, strict=True):
        for (a, b), matrix, mask in zip((frames, frames[::-1]), matrices, masks, strict=True):
            interior = cv2.erode(mask, np.ones((13, 13))) == 1
            assert measure_mismatch(a, b, matrix, interior) < 0.08
            if mask.min() == 0:
                foreground_errors.append(measure_mismatch(a, b, matrix, mask[..., 0] == 0))
    assert np.mean(foreground_errors) > 0.16


def test_pairs_from_a_video_are_a_few_frames_apart_and_share_their_crop(tmp_path):
    make_video(tmp_path / "a.mp4", np.stack([TEXTURE[:, i : i + 168] for i in range(72)]))
    task = build_task(f"task.data={tmp_path}")
    examples = render_batch(task, task.load_batch(np.arange(12), False))
    assert not examples.is_synthetic.any()
    for a, b in np.float32(examples.frames):
        correlations = cv2.matchTemplate(b, a[4:-4, 4:-4], cv2.TM_CCOEFF_NORMED)
        assert correlations.max() > 0.85
        assert correlations.argmax() // 9 == 4


def test_validation_scores_of_a_network_that_predicts_no_motion_and_no_plane():
    task = build_task("task.plane_cost=1")
    batch, keys = task.load_batch(np.array([0, 4]), True), jax.random.split(jax.random.key(0), 2)
    shapes = jax.eval_shape(task.init_variables, keys[0])
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    results = jax.device_get(jax.jit(task.evaluate_batch)(zeros, batch, keys))

    examples = render_batch(task, batch)
    points = np.dstack(np.indices((32, 48), np.float32)[::-1])[::8, ::8].copy()
    flows = [
        [cv2.perspectiveTransform(points, m) - points for m in pair] for pair in examples.matrices
    ]
    expected_errors = np.linalg.norm(flows, axis=-1).mean(axis=(1, 2, 3))
    np.testing.assert_allclose(results["error_px"], expected_errors, atol=1e-3)
    expected_iou = (examples.plane_masks <= 0.5).mean()
    assert expected_iou > 0.05
    assert task.summarize_results(results) == pytest.approx(
        {
            "loss": expected_errors.mean() + 1 - expected_iou,
            "error_px": expected_errors.mean(),
            "median_px": np.median(expected_errors),
            "plane_iou": 0,
            "rest_iou": expected_iou,
        },
        abs=1e-3,
    )


@pytest.mark.slow
def test_alternating_steps_update_generator_then_critic():
    task = build_task("task.alternate=true", "task.displacement_cost=1")
    batch, keys = task.load_batch(np.arange(2), False), jax.random.split(jax.random.key(0), 2)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(task.init_variables, keys[0])
    variables = jax.tree.map(lambda x: rng.normal(0.1, 0.3, x.shape).astype(x.dtype), shapes)

    @jax.jit
    @jax.grad
    def compute_gradients(params, update_count):
        inputs = variables | {"params": params, "turns": {"taken": update_count}}
        return task.compute_loss(inputs, batch, keys).loss

    generator_names = {"projector", "pyramid", "transformer", "masker"}
    for update_count, expected_names in enumerate((generator_names, {"critic"})):
        gradients = jax.device_get(compute_gradients(variables["params"], update_count))
        norms = {k: sum(abs(x).sum() for x in jax.tree.leaves(v)) for k, v in gradients.items()}
        assert np.isfinite(list(norms.values())).all()
        assert {name for name, norm in norms.items() if norm} == expected_names
