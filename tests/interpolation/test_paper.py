"""The paper's network: parameter count, training and inference."""

from fractions import Fraction
from types import SimpleNamespace

import cv2
import jax
import numpy as np
import pytest

import jaxcam
from jaxcam.interpolation import steps, tiling
from jaxcam.interpolation.model import ModelConfig, build_model
from jaxcam.interpolation.synthesizers import SynthesisRequest, create_synthesizer
from jaxcam.interpolation.task import SYSTEM
from jaxcam.io.video.clip import Frame, VideoFormat
from jaxcam.registry import Model
from jaxcam.runtime.executor import Executor, use_executor
from jaxcam.synthetic.textures import generate_dead_leaves
from jaxcam.training.config import read_config
from jaxcam.training.loop import run_training
from tests.media import make_video, probe_media

pytestmark = pytest.mark.unoptimized

TEXTURE = generate_dead_leaves(np.random.default_rng(0), 80, 80)[..., :3]


@pytest.mark.parametrize(("name", "millions"), [("interpolation", 28.9), ("extrapolation", 21.5)])
def test_recipes_have_the_published_parameter_counts(name, millions):
    network = build_model(SYSTEM.parse_model_config(read_config(f"{name}_paper")))
    leaves = jax.tree.leaves(jax.eval_shape(network.init_variables, jax.random.key(0)))
    assert round(sum(leaf.size for leaf in leaves) / 1e6, 1) == millions


@pytest.fixture
def averaging_model(monkeypatch):
    """Paper-kind weights whose network averages its inputs, in tiles of at most 32 pixels."""

    def average_tiles(_, a, b):
        assert max(a.shape[1:3]) <= 32
        return (a + b) / 2

    monkeypatch.setattr(tiling, "_TILE_SIZE", 32)
    monkeypatch.setattr(tiling, "_OVERLAP", 8)
    monkeypatch.setattr(steps, "build_model", lambda *_: SimpleNamespace(apply=average_tiles))
    # Traces are cached by config, and no real network in these tests has this one.
    return Model("interpolation", ModelConfig(kind="paper", blocks=199), average_tiles, {})


def test_tiling_and_bisection_reproduce_a_linear_blend(averaging_model):
    a, b = np.random.default_rng(0).random((2, 2, 75, 41, 4), np.float32)
    output = jaxcam.interpolate(a, b, 0.375, weights=averaging_model)
    np.testing.assert_allclose(output, 0.625 * a + 0.375 * b, atol=1e-5)
    with pytest.raises(jaxcam.JaxcamError, match="only interpolate"):
        jaxcam.extrapolate(a, b, weights=averaging_model)


def test_video_reuses_midpoints_within_a_pair(averaging_model):
    video = VideoFormat(16, 16, "yuv420p", Fraction(1), Fraction(1))
    a, b = (
        Frame(tuple(np.full((side, side), level, np.uint8) for side in (16, 8, 8)), pts, 1)
        for pts, level in enumerate((100, 140))
    )
    with use_executor(Executor(jax.devices()[:1])) as executor:
        synthesizer = create_synthesizer(video, averaging_model, "fast", "float32", 3)
    _, frames = next(
        synthesizer.synthesize_frames([SynthesisRequest(0, (a, b), [0.25, 0.5, 0.75])])
    )
    levels = [{int(x) for plane in planes for x in plane.flat} for planes in frames]
    assert levels == [{110}, {120}, {130}]
    # Two conversions to RGB, three network passes and three conversions back.
    assert executor.counts["dispatches"] == 2 + 3 + 3


@pytest.mark.slow
def test_small_network_trains_on_vimeo_triplets_and_interpolates_video(tmp_path):
    directory = tmp_path / "vimeo/sequences/00001/0001"
    directory.mkdir(parents=True)
    for index, gain in enumerate((1, 0.8, 1)):
        cv2.imwrite(
            str(directory / f"im{index + 1}.png"), np.uint8(gain * TEXTURE[:16, index:][:, :16])
        )
    (tmp_path / "vimeo/tri_trainlist.txt").write_text("00001/0001\n00001/0001\n\n")
    overrides = [
        *("model.channels=4", "model.groups=1", "model.blocks=1", "model.alignment=pcd"),
        *("steps=30", "batch=4", "dtype=float32", "optimizer.learning_rate=0.01", "task.crop=16"),
        *(f"task.data={tmp_path / 'vimeo'}", "task.validation_examples=4"),
        "optimizer.warmup_steps=5",
    ]
    weights = run_training(
        SYSTEM, read_config("interpolation_paper", overrides), tmp_path / "run"
    ).weights

    frames = np.stack([TEXTURE[:16, shift : shift + 16] for shift in (0, 2, 4)])
    make_video(tmp_path / "in.mp4", frames, options={"crf": "0"})
    jaxcam.interpolate_video(tmp_path / "in.mp4", tmp_path / "out.mp4", factor=4, weights=weights)
    brightness = probe_media(tmp_path / "out.mp4").rgb.mean(axis=(1, 2, 3)) / frames.mean()
    assert len(brightness) == 12
    # The training targets are darker than their inputs, and each bisection darkens again.
    assert brightness[2] == pytest.approx(0.8, abs=0.06)
    assert brightness[1] < 0.85 < brightness[0]
