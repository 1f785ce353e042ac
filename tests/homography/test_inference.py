"""The shipped aligner against ground truth. Most pairs have one size, which compiles once."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import cv2
import jax
import numpy as np
import pytest

import jaxcam
from jaxcam.homography import features
from jaxcam.homography.metrics import compute_transfer_error
from jaxcam.homography.result import MIN_CONFIDENCE
from jaxcam.homography.working_size import build_conversion_item, get_working_shape
from jaxcam.runtime.executor import Executor, use_executor
from jaxcam.runtime.prefetch import bind_context
from jaxcam.runtime.programs import get_signature
from jaxcam.synthetic.planes import CATEGORIES, plane_pair
from jaxcam.synthetic.textures import generate_dead_leaves
from tests.homography.fakes import build_translation

pytestmark = pytest.mark.unoptimized

HEIGHT, WIDTH = 270, 480
POINTS = np.indices((HEIGHT, WIDTH))[::-1, 20:-20:20, 20:-20:20].reshape(2, -1).T[None] * 1.0
# A pair of this size counts for between 2**19 and 2**20 pixels.
PIXELS_PER_PAIR = 2**20


@cache
def render_pair(seed, category="regular"):
    return plane_pair(np.random.default_rng(seed), HEIGHT, WIDTH, category)


def measure_error(actual, expected):
    a, b = (cv2.perspectiveTransform(POINTS, np.float64(x))[0] for x in (actual, expected))
    return np.linalg.norm(a - b, axis=1).mean()


@cache
def generate_texture():
    return generate_dead_leaves(np.random.default_rng(5), 3 * HEIGHT, 3 * WIDTH)[..., :3]


def render_views(matrix, shape_hw=(HEIGHT, WIDTH)):
    """Returns two views of one large texture, of which the second has `shape_hw`."""
    texture, crop = generate_texture(), np.array([[1.0, 0, -WIDTH], [0, 1, -HEIGHT], [0, 0, 1]])
    b = cv2.warpPerspective(texture, matrix @ crop, shape_hw[::-1])
    return texture[HEIGHT:-HEIGHT, WIDTH:-WIDTH], b


@pytest.mark.parametrize("seed", [0, 2, 3])
@pytest.mark.parametrize("category", CATEGORIES)
def test_dominant_plane_has_subpixel_error(category, seed):
    a, b, expected, plane_masks = render_pair(seed, category)
    result = jaxcam.estimate_homography(a, b)
    assert measure_error(result.matrix, expected) < 0.2
    assert result.confidence > MIN_CONFIDENCE
    assert result.method == "network"
    assert ((result.mask > 0.5) == (plane_masks[0] > 0.5))[40:-40, 40:-40].mean() > 0.8


def test_large_foreground_with_similar_motion_costs_under_a_pixel():
    a, b, expected, _ = render_pair(1, "large foreground")
    assert measure_error(jaxcam.estimate_homography(a, b).matrix, expected) < 0.8


def test_network_stage_removes_most_of_the_error():
    a, b, expected, _ = map(np.stack, zip(*map(render_pair, range(6)), strict=True))
    result = jaxcam.estimate_homography(a, b, stages="network")
    identity_error = sum(measure_error(np.eye(3), matrix) for matrix in expected)
    assert sum(map(measure_error, result.matrix, expected)) < 0.2 * identity_error
    errors = np.array(list(map(measure_error, result.matrix, expected)))
    assert (result.confidence[errors < 1] > MIN_CONFIDENCE).all()
    a, b = render_views(np.vstack([cv2.getRotationMatrix2D((240, 135), 35, 1), [0, 0, 1]]))
    assert jaxcam.estimate_homography(a, b, stages="network").confidence < MIN_CONFIDENCE


def test_refinement_stage_converges_from_the_identity():
    expected = np.array([[1, 0.01, 3], [-0.01, 1, -2], [0, 0, 1]])
    result = jaxcam.estimate_homography(*render_views(expected), stages="refinement")
    assert measure_error(result.matrix, expected) < 0.05


def test_result_is_independent_of_dtype_channels_and_memory_layout():
    a, b, *_ = render_pair(0)
    expected = jaxcam.estimate_homography(a, b).matrix
    alpha = np.random.default_rng(0).integers(256, size=a.shape, dtype=np.uint8)
    variants = [a[..., 0], 257 * a.astype(np.uint16), a / 255, np.dstack([a, a, a, alpha])]
    for variant in (*variants, np.dstack([a, alpha]), np.asfortranarray(a)):
        assert measure_error(jaxcam.estimate_homography(variant, b).matrix, expected) < 1e-3


def test_device_arrays_are_not_copied_to_the_host(monkeypatch):
    a, b, *_ = render_pair(0)
    expected = jaxcam.estimate_homography(a, b).matrix
    read_sizes, read_arrays = [], Executor.read_arrays

    def record_read(executor, tree):
        read_sizes.extend(leaf.size for leaf in jax.tree.leaves(tree))
        return read_arrays(executor, tree)

    def reject_conversion(array, *_):
        raise AssertionError(f"a host copy of {array.shape} was padded")

    monkeypatch.setattr(Executor, "read_arrays", record_read)
    monkeypatch.setattr("jaxcam.homography.working_size.pad_to_shape", reject_conversion)
    result = jaxcam.estimate_homography(*jax.device_put((a, b)))
    assert measure_error(result.matrix, expected) < 1e-3
    assert 0 < max(read_sizes) < a.size / 4


def test_exposure_tone_curve_and_vignetting_are_tolerated():
    a, b, expected, _ = render_pair(1)
    y, x = np.indices((HEIGHT, WIDTH, 1))[:2] / WIDTH
    darker = 0.4 * (b / 255) ** 1.8 * (1 - (x - 0.5) ** 2 - (y - 0.3) ** 2)
    assert measure_error(jaxcam.estimate_homography(a, darker).matrix, expected) < 0.1


def test_identical_images_give_the_identity():
    result = jaxcam.estimate_homography(*[render_pair(0).a] * 2)
    assert measure_error(result.matrix, np.eye(3)) < 0.01
    assert result.confidence > 0.95


@pytest.mark.parametrize(("angle", "zoom"), [(35, 1), (180, 0.6), (-90, 1.8)])
def test_distant_views_fall_back_to_features(angle, zoom):
    expected = np.vstack([cv2.getRotationMatrix2D((250, 130), angle, zoom), [1e-4, 0, 1]])
    result = jaxcam.estimate_homography(*render_views(expected))
    assert result.method == "features"
    assert result.confidence > MIN_CONFIDENCE
    assert measure_error(result.matrix, expected) < 0.25


def test_neighbour_search_matches_opencv():
    rng = np.random.default_rng(0)
    table = rng.integers(90, size=(300, 128)).astype(np.float32)
    queries = np.float32(table[::-1] + np.rint(rng.normal(0, 36, table.shape)))
    matches = cv2.BFMatcher().knnMatch(queries, table, 2)
    expected = [(m.queryIdx, m.trainIdx) for m, n in matches if m.distance < 0.8 * n.distance]
    assert 30 < len(expected) < 270
    assert list(features._find_neighbours(queries, table)) == expected


@pytest.mark.parametrize(("zoom", "shape_hw"), [(1.5, (405, 720)), (1, (200, 300))])
def test_second_image_may_be_resized_or_cropped(zoom, shape_hw):
    expected = np.array([[zoom, 0, 4.3], [0, zoom, -2.6], [0, 0, 1]])
    result = jaxcam.estimate_homography(*render_views(expected, shape_hw))
    assert measure_error(result.matrix, expected) < 0.15


def test_large_image_is_pooled_without_bias():
    a, _ = render_views(np.eye(3))
    b = cv2.resize(a, (1921, 1081), interpolation=cv2.INTER_CUBIC)
    scale_x, scale_y = 1921 / WIDTH, 1081 / HEIGHT
    expected = [[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]]
    assert measure_error(jaxcam.estimate_homography(a, b).matrix, expected) < 0.1


@pytest.mark.parametrize(("height", "width"), [(270, 400), (2900, 4000)])
def test_similar_sizes_share_their_programs(height, width):
    signatures = set()
    for shape_hw in [(height, width), (height + 1, width + 31), (height + 17, width + 2)]:
        working_hw = get_working_shape(shape_hw)
        item = build_conversion_item(np.zeros((*shape_hw, 1), np.uint8), working_hw)
        signatures.add((working_hw, get_signature(item)))
    assert len(signatures) == 1


def add_noise(*images, sigma=2):
    rng = np.random.default_rng(0)
    return [(x + rng.normal(0, sigma, x.shape)).clip(0, 255).astype(np.uint8) for x in images]


def add_caption(image):
    image = image.astype(np.uint8)
    image[:25] = image[-55:] = 0
    for y, text in ((236, "Station 12, north entrance, 08:15"), (262, "Quick brown fox jumps by")):
        cv2.putText(image, text, (12, y), cv2.FONT_HERSHEY_SIMPLEX, 0.8, (255, 255, 255), 2)
    return image


def render_shifted_views(scene, x, y):
    """Returns two views of a grey `scene` like `generate_texture`, and their matrix."""
    views = (cv2.getRectSubPix(scene, (WIDTH, HEIGHT), (700 - i * x, 400 - i * y)) for i in (0, 1))
    return *views, build_translation(x, y)


def render_weak_pair(name):
    """Returns a pair whose evidence is scarce or misleading, and its matrix."""
    scene = generate_texture().mean(axis=-1, dtype=np.float32)
    shift = 5.5, -3.2
    if name == "narrow overlap":
        scene[:380], shift = 235, (-400.4, 3.3)
    elif name == "mostly blank":
        y, x = np.indices(scene.shape)
        scene[(x % 170 > 30) | (y % 110 > 30)] = 200
    elif name == "repeated pattern":
        scene, shift = 0.9 * np.tile(scene[:30, :36], (27, 40)) + 0.1 * scene, (41.5, 33.2)
    elif name == "caption":
        shift = 90.5, 20.2
    a, b, matrix = render_shifted_views(scene, *shift)
    if name == "photon noise":
        rng = np.random.default_rng(0)
        a, b = (rng.poisson(count * (x / 255) ** 2) for x, count in ((a, 200), (b, 34)))
        return a.astype(np.uint8), b.astype(np.uint8), matrix
    return *add_noise(*(map(add_caption, (a, b)) if name == "caption" else (a, b))), matrix


@pytest.mark.parametrize(
    "name", ["narrow overlap", "photon noise", "mostly blank", "repeated pattern", "caption"]
)
def test_weak_evidence_gives_an_accurate_and_trusted_matrix(name):
    a, b, expected = render_weak_pair(name)
    result = jaxcam.estimate_homography(a, b)
    assert compute_transfer_error(result.matrix, expected, a.shape, b.shape) < 0.5
    assert result.confidence > MIN_CONFIDENCE


def test_wrong_period_of_a_pattern_has_a_lower_confidence():
    a, b, expected = render_weak_pair("repeated pattern")
    result = jaxcam.estimate_homography(a, b, stages="refinement")
    assert measure_error(result.matrix, expected) > 20
    assert result.confidence < jaxcam.estimate_homography(a, b).confidence - 0.2


def generate_degenerate_pairs():
    rng, a = np.random.default_rng(0), render_pair(0).a
    blank = np.full_like(a, 90)
    yield "blank", blank, blank
    yield "black", 0 * blank, a
    yield "unrelated", a, render_pair(1).a
    yield "unrelated with one caption", add_caption(a), add_caption(render_pair(1).a)
    yield "noise", *rng.integers(256, size=(2, *a.shape), dtype=np.uint8)
    yield "stripes", *np.clip(a[100] + rng.normal(0, 1.5, (2, *a.shape)), 0, 255).astype(np.uint8)
    stripes = np.broadcast_to(a[100], a.shape)
    yield "noise-free stripes", stripes, np.roll(stripes, 3, axis=1)
    ramp = np.indices(a.shape).sum(axis=0) / 800
    yield "ramp", ramp, ramp + 0.01


@pytest.mark.parametrize(
    "images", [pytest.param(images, id=name) for name, *images in generate_degenerate_pairs()]
)
def test_degenerate_pairs_have_low_confidence_and_finite_results(images):
    result = jaxcam.estimate_homography(*images)
    assert result.confidence < MIN_CONFIDENCE
    assert all(np.isfinite(x).all() for x in (result.matrix, result.mask, result.attention))


def make_batch():
    """Returns a reference and a 2 x 2 batch: two translations, a rotation and a black frame."""
    a, rotated = render_views(np.vstack([cv2.getRotationMatrix2D((240, 135), 40, 1), [0, 0, 1]]))
    return a, np.array([[np.roll(a, 3, axis=0), rotated], [np.roll(a, -5, axis=1), 0 * a]])


def assert_results_match(actual, expected):
    np.testing.assert_array_equal(actual.method, expected.method)
    for index in np.ndindex(expected.confidence.shape):
        assert measure_error(actual.matrix[index], expected.matrix[index]) < 1e-3
    for name in ("mask", "confidence", "attention"):
        assert np.abs(getattr(actual, name) - getattr(expected, name)).max() < 1e-3


def test_leading_axes_broadcast_and_match_single_pairs():
    a, others = make_batch()
    references = np.stack([a, np.roll(a, 1, axis=1)])[:, None]
    batch = jaxcam.estimate_homography(references, others)
    assert batch.method[0].tolist() == ["network", "features"]
    for index in np.ndindex(2, 2):
        expected = jaxcam.estimate_homography(references[index[0], 0], others[index])
        for field, expected_field in zip(batch, expected, strict=True):
            np.testing.assert_array_equal(field[index], expected_field)


@pytest.mark.parametrize("batch_size", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_dispatch_and_host_read_counts_for_64_frames(batch_size):
    a = render_pair(0).a
    frames = np.stack([np.roll(a, index % 5, axis=1) for index in range(64)])
    with use_executor(Executor(jax.devices()[:1], batch_size * PIXELS_PER_PAIR)) as executor:
        result = jaxcam.estimate_homography(a, frames)
    np.testing.assert_allclose(result.matrix[:, 0, 2], np.arange(64) % 5, atol=0.05)
    # Three steps prepare the reference, and four steps align a batch.
    assert executor.counts == {"dispatches": 3 + 4 * 64 // batch_size, "host_reads": 64}


@pytest.mark.slow
@pytest.mark.parametrize(("device_count", "batch_size"), [(1, 4), (4, 1)])
def test_results_are_independent_of_batch_size_devices_and_other_threads(device_count, batch_size):
    a, others = make_batch()
    inputs = [(a, others), (np.roll(a, 2, axis=0), others.reshape(4, *a.shape)[:3])]
    expected = [jaxcam.estimate_homography(*pair) for pair in inputs]
    executor = Executor(jax.devices()[:device_count], batch_size * PIXELS_PER_PAIR)
    with use_executor(executor), ThreadPoolExecutor(2) as pool:
        actual = list(
            pool.map(bind_context(jaxcam.estimate_homography), *zip(*inputs, strict=True))
        )
    for actual_result, expected_result in zip(actual, expected, strict=True):
        assert_results_match(actual_result, expected_result)


@pytest.mark.slow
def test_bfloat16_changes_the_network_but_barely_the_result():
    a, b, *_ = render_pair(0)
    differences = [
        measure_error(
            jaxcam.estimate_homography(a, b, stages=stages, dtype="bfloat16").matrix,
            jaxcam.estimate_homography(a, b, stages=stages).matrix,
        )
        for stages in ("network", "both")
    ]
    assert 1e-3 < differences[0] < 1
    assert differences[1] < 0.01


def test_model_apply_aligns_a_batch_of_an_odd_size_under_jit():
    pairs = [plane_pair(np.random.default_rng(seed), 101, 75, "regular") for seed in range(2)]
    a, b, expected, _ = map(np.stack, zip(*pairs, strict=True))
    model = jaxcam.load("homography")
    actual = np.float64(jax.jit(model.apply)(model.params, a.repeat(3, axis=-1), b).matrix)
    point = np.array([60, 80, 1.0])
    actual_xy, expected_xy = ((x @ point)[:, :2] / (x @ point)[:, 2:] for x in (actual, expected))
    np.testing.assert_allclose(actual_xy, expected_xy, atol=0.3)


BLACK = np.zeros((32, 32, 3), np.uint8)


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (BLACK[:8], BLACK, {}, "16 pixels"),
        (BLACK, BLACK[:, :8], {}, "16 pixels"),
        (BLACK.T, BLACK, {}, "1 to 4 channels"),
        (BLACK.astype(int), BLACK, {}, "int64"),
        (BLACK + 255.0, BLACK, {}, r"\[0, 1\]"),
        (BLACK * np.nan, BLACK, {}, "NaN"),
        (np.stack([BLACK] * 2), np.stack([BLACK] * 3), {}, "must broadcast"),
        (BLACK, BLACK, {"stages": "all"}, "stages"),
        (BLACK, BLACK, {"dtype": "float16"}, "dtype"),
        (BLACK, BLACK, {"weights": "focus"}, "weights for focus"),
    ],
)
def test_invalid_arguments_raise(a, b, options, message):
    with pytest.raises(jaxcam.JaxcamError, match=message):
        jaxcam.estimate_homography(a, b, **options)
