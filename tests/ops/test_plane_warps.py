from functools import partial

import cv2
import jax
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from jaxcam.ops import mesh_nodes, remap, warp_by_mesh
from jaxcam.ops.plane_warps import upsample_to_plane, warp_planes_by_flow, warp_planes_by_mesh
from jaxcam.ops.sampling import sample_frames

pytestmark = pytest.mark.unoptimized


@pytest.mark.parametrize(
    ("platform", "dtype", "batch_size"),
    [("cpu", np.uint8, 1), ("cpu", np.uint16, 2), ("cpu", np.float32, 1), ("cuda", np.uint8, 1)],
)
def test_warp_planes_by_flow_matches_scipy(select_platform, platform, dtype, batch_size):
    select_platform(platform)
    rng = np.random.default_rng(0)
    planes = rng.integers(256, size=(batch_size, 2, 3, 6, 9)).astype(dtype)
    flow_xy = rng.normal(0, 3, (batch_size, 2, 2, 6, 9)).astype(np.float32)
    actual = np.asarray(jax.jit(lambda *x: warp_planes_by_flow(*x, "bilinear"))(planes, flow_xy))
    for index in np.ndindex(planes.shape[:3]):
        points_yx = np.indices((6, 9)) + flow_xy[index[:2]][::-1]
        expected = map_coordinates(planes[index], points_yx, float, order=1, mode="nearest")
        np.testing.assert_allclose(actual[index], expected, atol=1e-3)


def test_upsample_to_subsampled_plane_matches_opencv():
    fields = np.random.default_rng(0).random((1, 1, 3, 5), np.float32)
    actual = jax.jit(lambda x: upsample_to_plane(x, 8, (2, 2), (11, 20)))(fields)
    np.testing.assert_allclose(actual[0, 0], cv2.resize(fields[0, 0], (20, 12))[:11], atol=1e-6)


def test_planar_warp_matches_interleaved_warp():
    rng = np.random.default_rng(0)
    planes = rng.integers(0, 256, (2, 3, 10, 13), np.uint8)
    nodes_xy = 4 * np.indices((mesh_nodes(13, 4), mesh_nodes(10, 4))).T
    source_xy = (nodes_xy + rng.normal(0, 2, (2, *nodes_xy.shape))).astype(np.float32)
    actual = jax.jit(partial(warp_planes_by_mesh, step=4, method="bilinear"))(planes, source_xy)
    expected = warp_by_mesh(np.moveaxis(planes, 1, -1), source_xy, step=4)
    np.testing.assert_allclose(np.moveaxis(np.int32(actual), 1, -1), expected, atol=1)


def test_sample_frames_matches_remap_of_each_frame():
    rng = np.random.default_rng(0)
    frames, indices = rng.random((3, 4, 5, 2), np.float32), np.array([[2], [0], [1], [2]])
    xy = rng.uniform(-2, 7, (4, 9, 2)).astype(np.float32)
    actual = jax.jit(sample_frames)(frames, indices, xy[..., 0], xy[..., 1])
    np.testing.assert_allclose(actual, remap(frames[indices[:, 0]], xy[:, None])[:, 0], atol=1e-6)
