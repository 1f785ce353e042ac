"""Checkpoints in the authors' format, against outputs recorded from the authors' code."""

import json
import os

import cv2
import jax
import numpy as np
import pytest

import jaxcam
from jaxcam.homography.bases import compute_flow
from jaxcam.homography.network import HomoGAN
from jaxcam.homography.steps import Resize, convert_frames
from jaxcam.io.torch_checkpoints import read_torch_checkpoint
from jaxcam.io.weights import read_weights
from tests.commands import run_main
from tests.homography.checkpoints import (
    SHAPE_HW,
    build_checkpoint,
    build_images,
    build_network_state,
    encode_checkpoint,
)
from tests.io.test_fuzzing import ROUND_COUNT, mutate_bytes

pytestmark = pytest.mark.unoptimized

# megvii-research/HomoGAN at 9edc815, in PyTorch 2.11, for `build_checkpoint` and `build_images`.
AUTHORS_CORNER_FLOW = [
    [[-5.08198, -5.43071], [-2.25094, -2.36944]],
    [[-3.33600, 3.60979], [-6.07533, -1.93225]],
]
AUTHORS_MASK_SAMPLES = [
    [0.50455, 0.52461, 0.49756],
    [0.50901, 0.51589, 0.54914],
    [0.50094, 0.50910, 0.53630],
]


@pytest.fixture(scope="module")
def converted_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("conversion")
    (directory / "model.pth").write_bytes(encode_checkpoint(build_checkpoint()))
    result = run_main("convert", directory / "model.pth", "-o", directory / "model.safetensors")
    assert (result.returncode, result.stderr) == (0, "")
    return directory / "model.safetensors"


def test_converted_network_matches_the_authors_flow_and_mask(converted_path):
    model = jaxcam.load(converted_path)

    def predict_flow_and_mask(network, images):
        settings = {"network_hw": SHAPE_HW, "rgb_weights": model.config.rgb_weights}
        features = network.encode_images(
            convert_frames(None, images, Resize(), **settings).thumbnail
        )
        a, b = (jax.tree.map(lambda x, i=i: x[i : i + 1], features) for i in range(2))
        weights = network.transformer(a.pyramid, b.pyramid, False).level_weights[-1]
        return compute_flow(weights, SHAPE_HW)[0], network.predict_homography(a, b).mask[0]

    apply = jax.jit(HomoGAN(model.config).apply, static_argnames="method")
    flow, mask = jax.device_get(apply(model.params, build_images(), method=predict_flow_and_mask))
    np.testing.assert_allclose(flow[::31, ::47], AUTHORS_CORNER_FLOW, atol=1e-3)
    # Our mask is zero where the flow leaves the frame.
    is_in_bounds = mask[::15, ::23] > 0
    assert is_in_bounds.sum() >= 3
    np.testing.assert_allclose(
        mask[::15, ::23], is_in_bounds * np.array(AUTHORS_MASK_SAMPLES), atol=1e-4
    )


@pytest.mark.slow
def test_align_command_accepts_converted_weights(converted_path, tmp_path):
    for name, image in zip("ab", build_images((96, 128)), strict=True):
        cv2.imwrite(tmp_path / f"{name}.png", image)
    result = run_main("align", *sorted(tmp_path.iterdir()), "--weights", converted_path, "--json")
    assert result.returncode == 0
    matrix = np.array(json.loads(result.stdout)["images"][1]["matrix"])
    centre = cv2.perspectiveTransform(np.array([[[64.0, 48]]]), matrix)
    np.testing.assert_allclose(centre[0, 0], [65.5, 47], atol=0.1)


def test_legacy_format_without_a_critic_gives_the_same_network(converted_path, tmp_path):
    source, target = tmp_path / "model.pth", tmp_path / "model.safetensors"
    source.write_bytes(encode_checkpoint(build_network_state(), is_legacy=True))
    jaxcam.convert_homogan_checkpoint(source, target)
    actual, expected = (read_weights(path).variables for path in (target, converted_path))
    del actual["params"]["critic"], expected["params"]["critic"]
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    with pytest.raises(jaxcam.JaxcamError, match="exists; use --force"):
        jaxcam.convert_homogan_checkpoint(source, target)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_checkpoint_that_names_a_function_is_rejected_without_calling_it(tmp_path, is_legacy):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    source = tmp_path / "model.pth"
    source.write_bytes(encode_checkpoint({"step": DirectoryCreator()}, is_legacy))
    result = run_main("convert", source, "-o", tmp_path / "model.safetensors")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "mkdir' is not allowed" in result.stderr
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("fea_extra.3.weight", None, "has no tensor fea_extra.3.weight"),
        ("h_net.head1.weight", np.zeros(3, np.float32), "of rank 2"),
        ("h_net.basis", np.ones((1, 8, 3072), np.float32), "differs from HomoGAN's flow bases"),
        ("h_net.norm.bias", np.full(16, np.nan, np.float32), "NaN or infinity"),
    ],
)
def test_invalid_tensor_is_reported(tmp_path, key, value, message):
    checkpoint = build_checkpoint()
    checkpoint["HNet_state_dict"][f"module.{key}"] = value
    (tmp_path / "model.pth").write_bytes(encode_checkpoint(checkpoint))
    with pytest.raises(jaxcam.JaxcamError, match=message):
        jaxcam.convert_homogan_checkpoint(tmp_path / "model.pth", tmp_path / "model.safetensors")


@pytest.mark.parametrize("is_legacy", [False, True])
def test_corrupted_checkpoint_is_read_or_gives_a_one_line_error(tmp_path, is_legacy):
    tensor, path = np.arange(24, dtype=np.float32).reshape(2, 3, 4), tmp_path / "model.pth"
    path.write_bytes(data := encode_checkpoint({"weight": tensor}, is_legacy))
    np.testing.assert_array_equal(read_torch_checkpoint(path)["weight"], tensor)
    rng, messages = np.random.default_rng(0), []
    for _ in range(ROUND_COUNT):
        path.write_bytes(mutate_bytes(data, rng))
        try:
            read_torch_checkpoint(path)
        except jaxcam.JaxcamError as error:
            messages.append(str(error))
    assert messages
    assert not any("\n" in message for message in messages)
