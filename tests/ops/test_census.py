import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from jaxcam.ops import census_match, census_transform

pytestmark = pytest.mark.unoptimized


def compute_census_bits(image, patch):
    padded = np.pad(image, [(patch // 2,) * 2] * 2 + [(0, 0)], mode="edge")
    windows = sliding_window_view(padded, (patch, patch), (0, 1)).reshape(*image.shape, -1)
    bits = np.delete(windows >= image[..., None], patch**2 // 2, axis=-1)
    return bits.reshape(*image.shape[:2], -1)


def search_by_brute_force(query, sources, patch, radius):
    """Returns, per pixel, the distance, squared length, source, dy and dx of the best candidate."""
    query_bits, source_bits = (
        compute_census_bits(query, patch),
        [compute_census_bits(image, patch) for image in sources],
    )
    height, width, _ = query.shape
    best = [
        min(
            (
                (query_bits[y, x] != bits[v, u]).sum(),
                (v - y) ** 2 + (u - x) ** 2,
                source,
                v - y,
                u - x,
            )
            for source, bits in enumerate(source_bits)
            for v in range(max(y - radius, 0), min(y + radius + 1, height))
            for u in range(max(x - radius, 0), min(x + radius + 1, width))
        )
        for y, x in np.ndindex(height, width)
    ]
    return np.reshape(best, (height, width, 5))


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("shape", "count", "patch", "radius", "dtype"),
    [
        ((11, 13, 3), 2, 3, 3, np.float32),
        ((9, 6, 2), 3, 5, 1, np.uint8),
        ((1, 7, 1), 1, 3, 6, np.uint16),
        ((4, 3, 4), 2, 3, 0, np.float32),
    ],
)
def test_transform_and_match_equal_brute_force_with_ties(
    select_platform, platform, shape, count, patch, radius, dtype
):
    select_platform(platform)
    query, *sources = np.random.default_rng(0).integers(0, 3, (count + 1, *shape)).astype(dtype)
    words = np.array(census_transform(query, patch=patch))
    bits = compute_census_bits(query, patch)
    unpacked = np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")
    np.testing.assert_array_equal(unpacked[..., : bits.shape[-1]], bits)
    assert not unpacked[..., bits.shape[-1] :].any()

    match = census_match(query, np.stack(sources), patch=patch, radius=radius)
    best = search_by_brute_force(query, sources, patch, radius)
    np.testing.assert_array_equal(match.distance, best[..., 0])
    np.testing.assert_array_equal(match.source, best[..., 2])
    np.testing.assert_array_equal(match.offset_xy, best[..., [4, 3]])


def test_batch_match_is_invariant_to_the_tone_curve():
    query, unrelated = np.random.default_rng(1).random((2, 4, 20, 24, 3), np.float32)
    match = census_match(query, np.stack([unrelated, np.roll(query, (-1, 2), (1, 2)) ** 2], axis=1))
    match = jax.device_get(match)
    inner = np.s_[:, 4:-4, 4:-4]
    assert not match.distance[inner].any()
    assert (match.source[inner] == 1).mean() > 0.99
    assert (match.offset_xy[inner] == np.array([2, -1])[None, None, None]).mean() > 0.99


def test_memory_does_not_grow_with_the_number_of_candidates():
    query, sources = np.zeros((256, 256, 3), np.float32), np.zeros((2, 256, 256, 3), np.float32)
    small_radius, large_radius = (
        census_match.lower(query, sources, radius=radius).compile().memory_analysis()
        for radius in (1, 12)
    )
    assert large_radius.temp_size_in_bytes < 1.2 * small_radius.temp_size_in_bytes


def test_match_distance_has_zero_gradient():
    def weight_by_distance(x):
        distance = census_match(x, image[None, ::-1]).distance
        return (x[..., 0] * distance).sum(), distance

    image = np.random.default_rng(0).random((6, 6, 3), np.float32)
    gradient, distance = jax.device_get(jax.jit(jax.grad(weight_by_distance, has_aux=True))(image))
    assert distance.any()
    np.testing.assert_array_equal(gradient[..., 0], distance)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"patch": 4}, "odd patch"), ({"radius": -1}, "negative"), ({"radius": 200}, "key bits")],
)
def test_invalid_options_raise_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        census_match(np.zeros((4, 4, 3)), np.zeros((2, 4, 4, 3)), **options)
