"""Symbolic batches, and exported artifacts against the array functions."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcam
from jaxcam import JaxcamError, ops
from jaxcam.ops import convolution
from jaxcam.synthetic.textures import generate_dead_leaves
from tests.commands import run_main

pytestmark = pytest.mark.unoptimized

TEXTURE = generate_dead_leaves(np.random.default_rng(0), 80, 96)[..., :3]
REQUESTS = np.float32(20 + np.random.default_rng(0).normal(0, 3, (3, 25)).cumsum(axis=1))
REQUESTS[0, :3] = REQUESTS[1, 7:9] = np.nan

# A None entry in `sys.modules` makes the import fail.
SERVER_SOURCE = """
import sys
sys.modules.update(jaxcam=None, flax=None)
import jax, numpy as np
with open("model.jax", "rb") as file:
    exported = jax.export.deserialize(bytearray(file.read()))
assert exported.platforms == ("cpu", "cuda", "tpu")
outputs = exported.call(*np.load("inputs.npz").values())
np.savez("outputs.npz", **outputs if isinstance(outputs, dict) else {"result": outputs})
"""

SYMBOLIC_CASES = {
    "remap": (ops.remap, (6, 8, 3), (4, 4, 2)),
    "warp_by_flow": (ops.warp_by_flow, (6, 8, 3), (6, 8, 2)),
    "warp_by_homography": (ops.warp_by_homography, (6, 8, 3), (3, 3)),
    "warp_by_mesh": (partial(ops.warp_by_mesh, step=8), (6, 8, 3), (2, 2, 2)),
    "optical_flow": (ops.optical_flow, (16, 16, 1), (16, 16, 1)),
    "deform_conv": (
        lambda *inputs: ops.deform_conv(*inputs, jnp.ones((3, 3, 4, 2))),
        *((6, 8, 4), (6, 8, 2, 9, 2), (6, 8, 2, 9)),
    ),
    "conv3d": (lambda x: ops.conv3d(x, jnp.ones((3, 3, 3, 16, 16)) / 400), (2, 16, 4, 16)),
    "lstm": (
        lambda x: ops.lstm(x, jnp.ones((2, 1, 8)), jnp.ones((2, 2, 8)), jnp.ones((2, 8))),
        (5, 1),
    ),
    "texture_consistency_loss": (
        lambda a, b: jaxcam.texture_consistency_loss(a, [b], radius=1),
        *((6, 8, 1), (6, 8, 1)),
    ),
    "smooth_lens": (partial(jaxcam.smooth_lens, fps=60), (5,)),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name == "optical_flow"))
        for name in SYMBOLIC_CASES
    ],
)
def test_symbolic_batch_matches_concrete_batch(name, monkeypatch):
    monkeypatch.setattr(convolution, "_BAND_VALUES", 2**10)
    function, *shapes = SYMBOLIC_CASES[name]
    rng = np.random.default_rng(0)
    inputs = tuple(rng.random((3, *shape), np.float32) for shape in shapes)
    export = jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])
    exported = export(*jax.export.symbolic_args_specs(inputs, "n, ..."))
    np.testing.assert_allclose(exported.call(*inputs), function(*inputs), atol=1e-4)


def crop_texture(shifts_x):
    return np.stack([TEXTURE[8:56, 16 + shift :][:, :64] for shift in shifts_x])


def serve_without_jaxcam(directory, arguments, *inputs):
    result = run_main("export", *arguments, "-o", directory / "model.jax")
    assert result.returncode == 0, result.stderr
    np.savez(directory / "inputs.npz", *inputs)
    subprocess.run([sys.executable, "-c", SERVER_SOURCE], cwd=directory, check=True)
    with np.load(directory / "outputs.npz") as outputs:
        return dict(outputs)


@pytest.mark.slow
def test_interpolator_runs_without_jaxcam(tmp_path):
    a, b, t = crop_texture([0, 0, 0]), crop_texture([4, 4, 2]), np.float32([0.25, 0.5, 2])
    arguments = "interpolation", "--size", "64x48", "--quality", "fast"
    frames = serve_without_jaxcam(tmp_path, arguments, a, b, t)["result"]
    assert frames.dtype == np.uint8
    errors = abs(np.float32(frames) - crop_texture([1, 2, 4]))[:, :, 8:-8]
    assert errors.mean(axis=(1, 2, 3)).max() < 0.25 * abs(np.float32(a) - b).mean()


@pytest.mark.slow
def test_aligner_runs_without_jaxcam(tmp_path):
    a, b = crop_texture([0, 0]), crop_texture([2, -1])
    outputs = serve_without_jaxcam(tmp_path, ("homography", "--size", "64x48"), a, b)
    assert set(outputs) == {"matrix", "mask", "confidence", "attention"}
    centres = outputs["matrix"] @ [32, 24, 1]
    np.testing.assert_allclose(centres[:, :2] / centres[:, 2:], [[30, 24], [33, 24]], atol=0.2)


def test_lens_smoother_runs_without_jaxcam(tmp_path):
    lens = serve_without_jaxcam(tmp_path, ("focus", "--strength", "0.8"), REQUESTS)["result"]
    np.testing.assert_allclose(lens, jaxcam.smooth_lens(REQUESTS, strength=0.8), atol=1e-4)


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ("focus", {"strength": 0.2}),
        ("focus", {"fps": 12.5, "steps_per_dioptre": 10, "step": 0.5}),
        ("focus_blstm10_ma", {"fps": 100, "steps_per_dioptre": 10}),
    ],
)
def test_streaming_step_matches_lens_stream(weights, options):
    artifact = jaxcam.export_model(weights, streaming=True, **options).serialize()
    exported = jax.export.deserialize(artifact)
    step, state = jax.jit(exported.call), np.zeros((3, exported.in_avals[0].shape[1]), np.float32)
    streams = [jaxcam.LensStream(weights=weights, **options) for _ in REQUESTS]
    for positions in REQUESTS.T:
        state, lens = step(state, positions)
        expected = [stream(position) for stream, position in zip(streams, positions, strict=True)]
        np.testing.assert_allclose(lens, expected, atol=1e-3)


@pytest.mark.parametrize("fps", [30, 60])
def test_windowed_lens_smoother_takes_any_frame_count(fps):
    exported = jaxcam.export_model("focus_ulstm20_ma", platforms=["cpu"], fps=fps)
    streams = [jaxcam.LensStream(fps, weights="focus_ulstm20_ma") for _ in REQUESTS]
    expected = [list(map(stream, row)) for stream, row in zip(streams, REQUESTS, strict=True)]
    np.testing.assert_allclose(exported.call(REQUESTS), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stabilization"], "no serving function"),
        (["focus", "--size", "8x8"], "focus has no option size"),
        (["focus", "--platforms", "gpu"], "unknown platform 'gpu'"),
        (["homography", "--size", "8x64"], "at least 16"),
        (["homography", "--weights", "focus"], "got weights for focus"),
    ],
)
def test_invalid_export_writes_nothing(tmp_path, arguments, message):
    result = run_main("export", *arguments, "-o", tmp_path / "model.jax")
    assert result.returncode == 1
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_export_never_overwrites_its_weights(tmp_path):
    jaxcam.save_model(jaxcam.load("focus"), path := tmp_path / "w.safetensors")
    assert (
        "is an input"
        in run_main("export", "focus", "--weights", path, "-o", path, "--force").stderr
    )


@pytest.mark.parametrize("size", [64, (64, 0), (64.5, 48), "64x48"])
def test_invalid_size_is_rejected(size):
    with pytest.raises(JaxcamError, match="two positive integers"):
        jaxcam.export_model("homography", size)
