import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcam.ops import remap
from jaxcam.ops.sampling import sample_planes
from jaxcam.ops.taps import compute_span
from tests.gradients import assert_gradients_match

pytestmark = pytest.mark.unoptimized

METHODS = {"bilinear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
BORDERS = {"edge": "edge", "zero": "constant", "reflect": "reflect"}
WHITE_LEVELS = {np.uint8: 255, np.uint16: 65535, np.float32: 1}
EXTREME_POSITIONS = np.float32(
    [np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -3e9, 2**31, 2**24, -0.0]
)


def create_image_and_points(seed, shape, dtype):
    rng = np.random.default_rng(seed)
    image = (rng.random(shape) * WHITE_LEVELS[dtype]).astype(dtype)
    # Older OpenCV rounds positions to a 32nd of a pixel.
    xy = rng.integers(-9 * 32, (max(shape[:2]) + 9) * 32, (31, 29, 2)) / 32
    return image, xy.astype(np.float32)


def assert_matches_opencv(result, image, xy, method, border):
    # NumPy pads the border: OpenCV 5.1's cubic is incorrect after the second reflection.
    padded = np.pad(image, [(50, 50), (50, 50), (0, 0)], BORDERS[border])
    expected = cv2.remap(padded, xy + 50, None, METHODS[method])
    tolerance = 1e-5 if image.dtype == np.float32 else 1
    np.testing.assert_allclose(result, expected.reshape(result.shape).astype(float), atol=tolerance)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("method", METHODS)
def test_remap_matches_opencv_in_and_out_of_bounds(select_platform, platform, method, border):
    select_platform(platform)
    shapes = [(23, 17, 3), (1, 2, 1), (3, 1, 2), (2, 3, 4), (5, 4, 1), (13, 37, 3)]
    cases = list(enumerate(zip(shapes, 2 * list(WHITE_LEVELS), strict=True)))
    if platform != "cpu":
        # All forms share the border logic, so each shape needs only one border mode here.
        cases = cases[list(BORDERS).index(border) :: len(BORDERS)]
    for seed, (shape, dtype) in cases:
        image, xy = create_image_and_points(seed, shape, dtype)
        result = remap(image, xy, method=method, border=border)
        assert result.dtype == dtype
        assert_matches_opencv(result, image, xy, method, border)


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("shape", [(9, 14, 1), (2, 3, 1), (4, 1, 1)])
def test_lanczos_matches_windowed_sinc(shape, border):
    image, xy = create_image_and_points(0, shape, np.uint8)
    padded = np.pad(image[..., 0], 30, BORDERS[border])

    def compute_weights(positions, size):
        offsets = positions[..., None] + 30 - np.arange(size)
        lobes = np.sinc(offsets) * np.sinc(offsets / 3) * (abs(offsets) < 3)
        return lobes / lobes.sum(axis=-1, keepdims=True)

    x_weights, y_weights = (
        compute_weights(xy[..., axis], padded.shape[1 - axis]) for axis in (0, 1)
    )
    expected = np.einsum("ijy,yx,ijx->ij", y_weights, padded, x_weights, optimize=True)
    result = remap(np.float32(image), xy, method="lanczos", border=border)
    np.testing.assert_allclose(result[..., 0], expected, atol=0.5)
    if border == "edge":
        planes = jax.jit(sample_planes, static_argnums=3)(image.T.mT, *xy.T.mT[:, None], "lanczos")
        np.testing.assert_allclose(planes[0], expected, atol=0.5)


@pytest.mark.parametrize("dtype", WHITE_LEVELS)
@pytest.mark.parametrize("shape", [(9, 14), (2, 3), (4, 1)])
def test_sample_planes_does_not_mix_frames(shape, dtype):
    planes, xy = zip(
        *(create_image_and_points(seed, shape, dtype) for seed in range(3)), strict=True
    )
    result = jax.jit(sample_planes)(np.stack(planes), *np.moveaxis(xy, -1, 0))
    for index, plane in enumerate(planes):
        expected = cv2.remap(
            np.float32(plane), xy[index], None, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE
        )
        np.testing.assert_allclose(result[index], expected, atol=1e-5 * WHITE_LEVELS[dtype])


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 4099])
def test_no_position_reads_out_of_bounds(size, method, border):
    rng = np.random.default_rng(size)
    any_float = rng.integers(0, 2**32, 5000, np.uint32).view(np.float32)
    positions = np.concatenate([EXTREME_POSITIONS, any_float])
    first, weights = jax.device_get(
        jax.jit(compute_span, static_argnums=(1, 2, 3))(positions, size, method, border)
    )
    assert first.min() >= 0
    assert first.max() + len(weights) <= size
    assert np.isfinite(weights).all()
    if border != "zero":
        np.testing.assert_allclose(sum(weights), 1, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_non_finite_and_huge_coordinates_sample_the_border(method):
    image = np.arange(1, 13, dtype=np.uint8).reshape(3, 4, 1)
    xy = np.array([[np.nan, np.nan], [np.inf, -np.inf], [-1e30, 1e30], [3e9, 3e9]])
    assert remap(image, xy, method=method)[:, 0].tolist() == [1, 4, 9, 12]
    assert remap(image, xy, method=method, border="zero")[:, 0].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("border", BORDERS)
def test_gradients_are_finite_at_extreme_coordinates(border):
    image, xy = (
        np.ones((5, 6, 2), np.float32),
        np.stack([EXTREME_POSITIONS, EXTREME_POSITIONS[::-1]], axis=-1),
    )
    compute_gradients = jax.jit(
        jax.grad(lambda *arguments: remap(*arguments, border=border).sum(), (0, 1))
    )
    gradients = compute_gradients(image, xy)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize(
    ("platform", "method", "border"),
    [
        *(
            (platform, *options)
            for platform in ("cpu", "tpu")
            for options in [("bilinear", "zero"), ("bilinear", "edge"), ("cubic", "reflect")]
        ),
        ("cuda", "bilinear", "edge"),
    ],
)
def test_gradients_match_finite_differences(select_platform, platform, method, border):
    select_platform(platform)
    rng = np.random.default_rng(3)
    image = rng.random((7, 9, 2), np.float32)
    integer_xy = rng.integers(-2, 10, (40, 2)).astype(np.float32)

    def sample_points(image, xy):
        return remap(image, xy, method=method, border=border)

    assert_gradients_match(
        sample_points, (image, integer_xy + rng.uniform(0.1, 0.9, (40, 2)).astype("f"))
    )
    assert_gradients_match(sample_points, (image, integer_xy), step=2e-3, one_sided=True)


def test_gradient_at_an_integer_position_is_the_slope_of_a_ramp():
    y, x = np.mgrid[:6, :6]
    ramp = (2.0 * x + 5.0 * y)[..., None]
    gradient = jax.jit(jax.grad(lambda xy: remap(ramp, xy)[0]))(jnp.array([2.0, 3.0]))
    np.testing.assert_allclose(gradient, [2, 5])


def test_integer_image_has_a_zero_position_gradient():
    image, xy = np.arange(16, dtype=np.uint8).reshape(4, 4, 1), np.float32([[1.25, 2.5]])
    gradient = jax.jit(jax.grad(lambda xy: remap(image, xy).astype(np.float32).sum()))(xy)
    np.testing.assert_array_equal(gradient, [[0, 0]])


def test_batches_of_images_and_of_maps_broadcast():
    images, maps = zip(
        *(create_image_and_points(i, (6, 7, 3), np.uint8) for i in range(3)), strict=True
    )
    result = remap(np.stack(images)[:, None], np.stack(maps[:2]))
    assert result.shape == (3, 2, 31, 29, 3)
    for i, j in np.ndindex(3, 2):
        assert_matches_opencv(result[i, j], images[i], maps[j], "bilinear", "edge")


def test_bfloat16_image_is_sampled_at_float32_positions():
    stripes = (jnp.arange(4096) % 2).astype(jnp.bfloat16).reshape(1, -1, 1)
    result = remap(stripes, np.float32([[3001.25, 0]]))
    assert result.dtype == jnp.bfloat16
    assert result.item() == 0.75


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 4), {}, "H, W, C"),
        ((0, 4, 1), {}, "from 1 to"),
        ((4, 4, 1), {"method": "nearest"}, "nearest"),
        ((4, 4, 1), {"border": "wrap"}, "wrap"),
    ],
)
def test_invalid_arguments_raise_value_error(shape, options, message):
    with pytest.raises(ValueError, match=message):
        remap(np.zeros(shape), np.zeros((3, 2)), **options)
