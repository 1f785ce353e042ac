import numpy as np

from jaxcam.runtime.buckets import apply_in_bucket, get_bucket_shape


def test_sizes_map_to_few_buckets_and_common_sizes_are_unpadded():
    sizes = np.random.default_rng(0).integers(200, 641, (500, 2)).tolist()
    buckets = [get_bucket_shape(*size) for size in sizes]
    assert (np.array(buckets) >= sizes).all()
    assert len(set(buckets)) <= 25
    for size in ((360, 640), (480, 640), (720, 1280), (1080, 1920), (1920, 1080), (2160, 3840)):
        assert get_bucket_shape(*size) == size


def test_apply_in_bucket_crops_to_the_original_size():
    a, b = np.random.default_rng(0).random((2, 70, 100, 3))

    def subtract_images(a, b):
        assert a.shape == b.shape == (128, 128, 3)
        return a - b

    np.testing.assert_array_equal(apply_in_bucket(subtract_images, a, b), a - b)
