"""Training examples and the training loss."""

import cv2
import jax
import numpy as np
import pytest

import jaxcam
from jaxcam.interpolation.datasets import Windows
from jaxcam.interpolation.flow_cache import FlowCache, flip_example
from jaxcam.interpolation.model import build_model
from jaxcam.interpolation.task import SYSTEM
from jaxcam.ops import warp_by_flow
from jaxcam.synthetic.sprites import RandomSampler, render_layered_frames
from jaxcam.synthetic.textures import generate_dead_leaves
from jaxcam.training.config import read_config
from tests.media import make_video

pytestmark = pytest.mark.unoptimized

TEXTURES = [
    generate_dead_leaves(np.random.default_rng(seed), 90, 400)[..., :3] for seed in range(3)
]


def create_task(*overrides):
    config = read_config("interpolation", ["task.crop=64", *overrides])
    return SYSTEM.build_task(config, config.task)


def measure_shift(frame, reference):
    cost = cv2.matchTemplate(frame, reference[:, 32:64], cv2.TM_SQDIFF_NORMED)[0]
    assert cost.min() < 0.002
    return cost.argmin() - 32


def test_video_windows_exclude_cuts_and_repeats_and_have_correct_times(tmp_path):
    shifts = [2 * i for i in range(72) for _ in range(1 + (i % 9 == 4))]
    frames = [TEXTURES[i // 17 % 2][:90, shift : shift + 128] for i, shift in enumerate(shifts)]
    make_video(tmp_path / "a.mp4", np.stack(frames), options={"crf": "0"})
    task = create_task(f"task.data={tmp_path}")
    windows = task._sample_windows(False, np.arange(80), False)
    assert 0 < (windows.t == 2).sum() < 40
    assert 0.1 < windows.gaps.mean() < 0.9
    for (a, *others), t, gaps in zip(*windows, strict=True):
        to_b, to_target, to_before, to_after = (measure_shift(x, a) for x in others)
        assert to_b != 0
        assert to_target == pytest.approx(t * to_b, abs=1e-4)
        assert (to_before, to_after) == (-gaps[0] * to_b, 2 * gaps[1] * to_b)


@pytest.mark.slow
def test_cached_fields_match_the_frames_after_cropping_and_flipping():
    def sample_windows(indices, _synthetic):
        prepared.extend(indices)
        # x = 3 t + t (t - 1) and y = -2 t, at t = 0, 1, the target's time, -1 and 2.
        origins = (0, 0), (3, -2), (0, 0), (-1, 2), (8, -4)
        frames = [TEXTURES[0][10 - y :, 10 - x :][:64, :64] for x, y in origins]
        count = len(indices)
        t, gaps = np.full(count, 0.5, np.float32), np.ones((count, 2), np.float32)
        return Windows(np.array([frames] * count), t, gaps)

    prepared = []
    cache = FlowCache(sample_windows, synthetic_share=0, size=8, reuse=4, seed=0, augments=False)
    crops = cache.sample_crops(np.arange(32), two_frame_share=0.5)
    assert prepared.count(0) == 1
    assert 0.2 < crops.gaps.mean() < 0.8
    np.testing.assert_array_equal(cache.sample_crops(np.arange(5, 7), 0.5).flows, crops.flows[5:7])
    keys = jax.random.split(jax.random.key(0), 32)
    flipped = jax.device_get(jax.jit(jax.vmap(flip_example))(crops, keys))
    motions = np.median(flipped.flows[..., :2], axis=(1, 2, 3)).round().astype(int)
    assert len(np.unique(motions, axis=0)) == 8
    for (a, b, _), motion, field in zip(flipped.frames, motions, flipped.curvature, strict=True):
        shifted = np.roll(b, -motion, axis=(1, 0))
        np.testing.assert_array_equal(shifted[4:-4, 4:-4], a[4:-4, 4:-4])
        expected = np.sign(motion) * (abs(motion) == 3)
        np.testing.assert_allclose(np.median(field[..., :2], axis=(0, 1, 2)), expected, atol=0.15)


def test_ground_truth_flow_aligns_layered_frames():
    textures = np.stack([cv2.blur(texture[:64, :64], (5, 5)) for texture in TEXTURES]) / np.float32(
        255
    )
    render = jax.jit(
        lambda key: render_layered_frames(RandomSampler(key), textures, np.float32([1, 0]))
    )
    warped_errors, unwarped_errors = [], []
    for seed in range(8):
        (later, first), motion = jax.device_get(render(jax.random.key(seed)))
        warped_errors.append(np.median(np.abs(warp_by_flow(later, motion) - first)))
        unwarped_errors.append(np.median(np.abs(later - first)))
    assert sum(warped_errors) < 0.25 * sum(unwarped_errors)


@pytest.mark.slow
def test_guided_gradient_reads_every_weight_and_lowers_for_cuda():
    guided = create_task(
        "task.crop=16",
        "task.tcl_alpha=0.1",
        "model.depths=[1,1,1,1]",
        "model.learns_path_trust=true",
    )
    batch, keys = guided.create_sample_batch(1), jax.random.split(jax.random.key(0), 1)
    variables = jax.eval_shape(guided.init_variables, keys[0])
    gradient = jax.jit(jax.grad(lambda variables: guided.compute_loss(variables, batch, keys).loss))
    exported = jax.export.export(gradient, platforms=["cuda"])(variables)
    # Unused arguments are pruned from the module.
    assert len(exported.module_kept_var_idx) == len(jax.tree.leaves(variables))


@pytest.mark.slow
def test_remat_checkpoints_each_level_and_keeps_the_parameter_paths():
    model, frames = jaxcam.load("interpolation"), np.zeros((16, 16, 3), np.float32)
    plain, rematerialized = (
        jax.make_jaxpr(build_model(model.config, remat=remat).apply)(model.params, frames, frames)
        for remat in (False, True)
    )
    counts = [
        sum("prevent_cse" in equation.params for equation in jaxpr.eqns)
        for jaxpr in (plain, rematerialized)
    ]
    assert counts == [0, len(model.config.widths)]
