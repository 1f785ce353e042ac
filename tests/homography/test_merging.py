import tracemalloc

import numpy as np
import pytest

from jaxcam.homography import merging
from jaxcam.homography.merging import Layer, PixelFormat, merge_layers

METHODS = "mean", "median"


@pytest.fixture(autouse=True)
def use_small_strips(monkeypatch):
    monkeypatch.setattr(merging, "_STRIP_BYTES", 2**12)


def merge_images(images, masks, method, directory):
    formats = [PixelFormat(image.dtype, image.shape[2]) for image in images]
    return merge_layers(map(Layer, images, masks), method, formats, directory)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dtype", "channel_count"), [(np.uint8, 3), (np.uint16, 1)])
def test_merge_matches_masked_arrays(tmp_path, method, dtype, channel_count):
    rng = np.random.default_rng(0)
    images = rng.integers(np.iinfo(dtype).max + 1, size=(6, 37, 50, channel_count), dtype=dtype)
    masks = rng.random(images.shape[:3]) < 0.6
    masked = np.ma.array(images, float, mask=np.repeat(~masks[..., None], channel_count, axis=-1))
    actual = merge_images(images, masks, method, tmp_path)
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, np.rint(getattr(np.ma, method)(masked, axis=0).filled(0)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("method", "alpha"), [("mean", 43690), ("median", 65535)])
def test_formats_widen_and_transparent_pixels_add_no_colour(tmp_path, method, alpha):
    grey, rgb = np.uint8([[[10]]]), np.uint16([[[1430, 3430, 5430]]])
    images = grey, rgb, np.uint8([[[255, 255, 255, 0]]])
    actual = merge_images(images, np.ones((3, 1, 1), bool), method, tmp_path)
    assert actual.tolist() == [[[2000, 3000, 4000, alpha]]]


@pytest.mark.parametrize("method", METHODS)
def test_memory_is_independent_of_the_layer_count(tmp_path, method):
    layers = (
        Layer(np.full((64, 256, 1), value, np.uint8), np.ones((64, 256), bool))
        for value in range(201)
    )
    tracemalloc.start()
    try:
        merged = merge_layers(layers, method, [PixelFormat(np.dtype(np.uint8), 1)], tmp_path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (merged == 100).all()
    assert peak_bytes < 30 * merged.nbytes
