import cv2
import jax
import numpy as np
import pytest

from jaxcam.interpolation.planes import (
    FrameLayout,
    PlaneGroup,
    convert_to_rgb,
    convert_to_yuv,
    replace_colors,
)
from jaxcam.interpolation.synthesis import SynthesisParameters, synthesize_planes

pytestmark = pytest.mark.unoptimized

HEIGHT, WIDTH = 16, 24
LAYOUTS = {
    "grey with alpha": [PlaneGroup("ya")],
    "gbr": [PlaneGroup("gbr")],
    "yuva422": [PlaneGroup("y"), PlaneGroup("uv", (2, 1)), PlaneGroup("a")],
    "yuv410": [PlaneGroup("y"), PlaneGroup("uv", (4, 4))],
}


def generate_frames(groups, *batch_shape):
    rng = np.random.default_rng(0)
    return tuple(
        rng.integers(100, 156, (*batch_shape, len(names), HEIGHT // y, WIDTH // x), np.uint8)
        for names, (x, y) in groups
    )


@pytest.mark.parametrize("groups", LAYOUTS.values(), ids=LAYOUTS)
def test_rgb_round_trip_is_exact(groups):
    layout, frames = FrameLayout(tuple(groups), 255), generate_frames(groups, 2)
    actual = jax.jit(lambda x: replace_colors(x, convert_to_rgb(x, layout), layout, np.uint8))
    jax.tree.map(np.testing.assert_array_equal, actual(frames), frames)


def test_downscaled_luma_matches_opencv():
    groups = LAYOUTS["gbr"]
    frames, layout = generate_frames(groups, 1), FrameLayout(tuple(groups), 255)
    green, blue, red = frames[0][0] / 255
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    expected = cv2.resize(luma, (WIDTH // 4, HEIGHT // 4), interpolation=cv2.INTER_AREA)
    actual = jax.jit(lambda x: convert_to_yuv(x, layout, 4))(frames)
    np.testing.assert_allclose(actual[0, ..., 0], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["yuva422", "yuv410"])
def test_synthesis_shifts_all_planes_and_adds_the_residual_to_luma(name):
    groups, grid_shape = LAYOUTS[name], (1, 2, HEIGHT // 2, WIDTH // 2)
    layout, pairs = FrameLayout(tuple(groups), 255), generate_frames(groups, 1, 2)
    parameters = SynthesisParameters(
        np.full((*grid_shape, 2), 2, np.float32),
        np.broadcast_to(np.float32([0, 1]).reshape(1, 2, 1, 1, 1), (*grid_shape, 1)),
        np.full((1, HEIGHT, WIDTH, 1), 3 / 255, np.float32),
    )
    outputs = jax.jit(lambda *x: synthesize_planes(*x, layout=layout, cell=2, method="cubic"))(
        parameters, pairs, np.float32([0.5])
    )
    for output, pair, (names, (step_x, step_y)) in zip(outputs, pairs, groups, strict=True):
        shift_x, shift_y = 4 // step_x, 4 // step_y
        expected = pair[:, 1, :, shift_y:, shift_x:] + 3 * (names == "y")
        np.testing.assert_allclose(output[..., :-shift_y, :-shift_x], expected, atol=1e-3)
