"""The 3D CNN, its losses, and training it."""

import jax
import numpy as np
import pytest

import jaxcam
from jaxcam.geometry.lenses import Lens
from jaxcam.registry import load
from jaxcam.stabilization import losses
from jaxcam.stabilization.config import TEMPORAL_RADIUS, ModelConfig
from jaxcam.stabilization.metrics import measure_motion
from jaxcam.stabilization.model import build_model
from jaxcam.stabilization.task import SYSTEM
from jaxcam.synthetic.gyro_scene import GyroScene
from jaxcam.training.config import read_config
from jaxcam.training.loop import run_training
from tests.media import make_video, to_grey

MODEL = load("stabilization")
APPLY = jax.jit(MODEL.apply)


def create_features(frame_count=12):
    return (
        np.random.default_rng(0).random((frame_count, 12, 16, 6), np.float32)
        * np.float32(0.4)[None, None, None, None]
    )


@pytest.mark.unoptimized
def test_each_warp_depends_on_exactly_nine_frames():
    before, changed = create_features(), create_features()
    changed[9] += 0.1
    differs = np.abs(APPLY(MODEL.params, changed) - APPLY(MODEL.params, before)).max(axis=(1, 2, 3))
    assert differs[0] < 1e-6
    assert (differs[1:] > 1e-4).all()


@pytest.mark.unoptimized
def test_static_video_is_not_warped_and_edges_are_fixed():
    static = create_features()
    static[..., 2:4] = 0
    assert not np.asarray(APPLY(MODEL.params, static)).any()
    warps = np.asarray(APPLY(MODEL.params, 50 * create_features() - 10 * (np.arange(6) < 4)))
    assert 0.1 < np.abs(warps).max() <= 1
    assert not warps[:, :, [0, -1], 0].any()
    assert not warps[:, [0, -1], :, 1].any()


@pytest.mark.unoptimized
def test_motion_loss_is_minimal_for_the_cancelling_warp():
    path = np.random.default_rng(0).normal(0, 0.1, (1, 6, 1, 1, 2)).astype(np.float32)
    fine_features = np.zeros((1, 4, 8, 8, 6), np.float32)
    fine_features[..., 2:4], fine_features[..., 4:] = np.diff(path, 2, axis=1), 1
    warps = np.broadcast_to(path, (1, 6, 4, 4, 2))
    motion_loss = jax.jit(losses.compute_motion_loss, static_argnames="masked")
    assert motion_loss(warps, fine_features)[0] == pytest.approx(0.01, rel=0.01)
    expected = np.linalg.norm(fine_features[..., 2:4], axis=-1).mean()
    assert motion_loss(0 * warps, fine_features, masked=False)[0] == pytest.approx(
        expected, rel=0.01
    )


@pytest.mark.unoptimized
def test_shape_loss_penalizes_shear_but_not_similarity():
    y, x = np.indices((1, 1, 5, 5), np.float32)[2:] * 8
    similar, sheared = np.stack([x - y, x + y], -1) / 10, np.stack([y, 0 * y], -1) / 10
    shape_loss = jax.jit(losses.compute_shape_loss, static_argnums=1)
    assert shape_loss(similar, 1)[0] < 0.002
    assert shape_loss(sheared, 1)[0] == pytest.approx(0.1, rel=0.01)


@pytest.mark.parametrize("kind", ["3d", "2d"])
def test_paper_config_maps_nine_128x72_flows_to_one_warp(kind):
    network = build_model(ModelConfig(**read_config("stabilization_paper").model, kind=kind))
    variables = jax.eval_shape(network.init_variables, jax.random.key(0))
    flows = np.zeros((2, 2 * TEMPORAL_RADIUS + 1, 72, 128, 6), np.float32)
    assert jax.eval_shape(network.apply, variables, flows).shape == (2, 1, 18, 32, 2)


def test_shipped_network_reduces_parallax_jitter():
    static_log = np.array([-1.0, 3.0]), np.zeros((2, 3))
    scene = GyroScene(*static_log, 2**31, 320, 180, Lens((1.4, 1.4)), cutout_count=6, sway_m=0.015)
    frames = scene.render(np.arange(48) / 30)
    with_network, without_network = (
        measure_motion(to_grey(jaxcam.stabilize(frames, crop=0.9, weights=weights)), 30)
        for weights in (None, False)
    )
    assert with_network.jitter < 0.9 * without_network.jitter
    assert with_network.wobble < 0.95 * without_network.wobble


@pytest.mark.slow
def test_training_on_videos_reduces_loss_and_yields_usable_weights(shaky, tmp_path):
    (tmp_path / "videos").mkdir()
    make_video(tmp_path / "videos/a.mp4", np.concatenate([shaky, shaky[-2::-1][:10]]))
    overrides = [
        *("steps=20", "batch=4", "model.channels=2", "optimizer.learning_rate=0.02"),
        *("task.scenes=0", f"task.videos={tmp_path / 'videos'}", "task.validation_windows=4"),
    ]
    result = run_training(SYSTEM, read_config("stabilization", overrides), tmp_path / "run")
    assert result.after["motion_px"] < 0.99 * result.after["closed_form_px"]
    trained, baseline = (
        jaxcam.stabilize(shaky[:12], crop=0.9, weights=weights)
        for weights in (result.weights, False)
    )
    assert 0 < np.abs(trained.astype(int) - baseline).mean() < 1
