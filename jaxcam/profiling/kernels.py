"""The kernels' workloads. Every array argument but the weights has a leading batch axis."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np

from jaxcam import ops
from jaxcam.ops.pixels import get_white_level
from jaxcam.profiling.workload import Size, Workload
from jaxcam.synthetic.layers import render_flow_pair

_FULL_HD, _FEATURE_SIZE, _CROP_SIZE = Size(1920, 1080), Size(112, 64), Size(128, 128)
_QUARTER_HD = Size(480, 270)
MESH_STEP = 16


def build_remap_workload(batch: int = 1, size: Size = _FULL_HD, dtype: str = "float32") -> Workload:
    """Bilinear resampling of RGB images through a smooth map."""
    return _build_warp_workload(
        ops.remap, batch, size, dtype, _add_sine_displacement(_build_pixel_grid(size))
    )


def build_remap_cubic_workload(
    batch: int = 1, size: Size = _FULL_HD, dtype: str = "float32"
) -> Workload:
    """Bicubic resampling of RGB images through a smooth map."""
    return build_remap_workload(batch, size, dtype)._replace(
        function=partial(ops.remap, method="cubic")
    )


def build_warp_by_flow_workload(
    batch: int = 1, size: Size = _FULL_HD, dtype: str = "float32"
) -> Workload:
    """Bilinear warp of RGB images by a smooth flow."""
    return _build_warp_workload(
        ops.warp_by_flow,
        batch,
        size,
        dtype,
        _add_sine_displacement(_build_pixel_grid(size)) - _build_pixel_grid(size),
    )


def build_warp_by_homography_workload(
    batch: int = 1, size: Size = _FULL_HD, dtype: str = "float32"
) -> Workload:
    """Bilinear warp of RGB images by a homography."""
    matrix = np.array([[1.02, 0.03, -9], [-0.02, 0.99, 5], [0.01 / size.width, 0, 1]])
    return _build_warp_workload(ops.warp_by_homography, batch, size, dtype, matrix)


def build_warp_by_mesh_workload(
    batch: int = 1, size: Size = _FULL_HD, dtype: str = "float32"
) -> Workload:
    """Bilinear warp of RGB images by a mesh with a node every 16 pixels."""
    nodes = MESH_STEP * _build_pixel_grid(Size(*(ops.mesh_nodes(side, MESH_STEP) for side in size)))
    return _build_warp_workload(
        partial(ops.warp_by_mesh, step=MESH_STEP), batch, size, dtype, _add_sine_displacement(nodes)
    )


def build_deform_conv_workload(
    batch: int = 1, size: Size = _FEATURE_SIZE, dtype: str = "float32"
) -> Workload:
    """3 x 3 deformable convolution of 64 channels in 8 groups."""
    grid_shape, channels, taps = (batch, size.height, size.width), 64, 9
    x, offsets, gates, kernel = _sample_normal(
        (*grid_shape, channels),
        (*grid_shape, 8, taps, 2),
        (*grid_shape, 8, taps),
        (3, 3, channels, channels),
    )
    arguments = x.astype(dtype), 2 * offsets, gates.astype(dtype), (kernel / 24).astype(dtype)
    return Workload(ops.deform_conv, arguments, batch, "images", 2 * x.size * taps * channels, (3,))


def build_census_transform_workload(
    batch: int = 8, size: Size = _CROP_SIZE, dtype: str = "float32"
) -> Workload:
    """3 x 3 census transform of RGB images."""
    return Workload(
        ops.census_transform, (_generate_images((batch,), size, dtype),), batch, "images"
    )


def build_census_match_workload(
    batch: int = 8, size: Size = _CROP_SIZE, dtype: str = "float32"
) -> Workload:
    """Census matching of RGB images against 7 x 7 candidates in each of two images."""
    images = _generate_images((batch, 3), size, dtype)
    return Workload(ops.census_match, (images[:, 0], images[:, 1:]), batch, "images")


def build_conv3d_workload(
    batch: int = 4, size: Size = _FEATURE_SIZE, dtype: str = "float32"
) -> Workload:
    """3 x 3 x 3 convolution of 9 frames with 32 channels."""
    channels = 32
    x, kernel = _sample_normal(
        (batch, 9, size.height, size.width, channels), (3, 3, 3, channels, channels)
    )
    arguments = x.astype(dtype), (kernel / 30).astype(dtype)
    return Workload(ops.conv3d, arguments, batch, "clips", 2 * x.size * 27 * channels, (1,))


def build_lstm_workload(batch: int = 4096, dtype: str = "float32") -> Workload:
    """Bidirectional LSTM of 32 units, over 20 steps of one feature."""
    steps, units = 20, 32
    shapes = (batch, steps, 1), (2, 1, 4 * units), (2, units, 4 * units), (2, 4 * units)
    x, *weights = _sample_normal(*shapes)
    arguments = x.astype(dtype), *((weight / 6).astype(dtype) for weight in weights)
    flops = 2 * batch * steps * weights[1].size
    return Workload(ops.lstm, arguments, batch, "windows", flops, (1, 2, 3))


def build_optical_flow_workload(
    batch: int = 1, size: Size = _QUARTER_HD, dtype: str = "uint8"
) -> Workload:
    """Dense optical flow between RGB images."""
    a, b, _ = render_flow_pair(0, size.height, size.width, max_motion_px=size.width / 30)
    pair = (_scale_to_dtype(np.stack([image / 255] * batch), dtype) for image in (a, b))
    return Workload(ops.optical_flow, tuple(pair), batch, "pairs")


def _build_warp_workload(
    function: Callable, batch: int, size: Size, dtype: str, motion: np.ndarray
) -> Workload:
    motions = np.stack([motion.astype(np.float32)] * batch)
    return Workload(function, (_generate_images((batch,), size, dtype), motions), batch, "images")


def _build_pixel_grid(size: Size) -> np.ndarray:
    return np.dstack(np.meshgrid(np.arange(size.width), np.arange(size.height)))


def _add_sine_displacement(xy: np.ndarray) -> np.ndarray:
    return xy + 6 * np.sin(xy[..., ::-1] / 50 + xy / 130)


def _generate_images(batch: tuple[int, ...], size: Size, dtype: str) -> np.ndarray:
    shape = *batch, size.height, size.width, 3
    return _scale_to_dtype(np.random.default_rng(0).random(shape, np.float32), dtype)


def _scale_to_dtype(values: np.ndarray, dtype: str) -> np.ndarray:
    return (values * get_white_level(jnp.dtype(dtype))).astype(dtype)


def _sample_normal(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


WORKLOADS: dict[str, Callable[..., Workload]] = {
    "remap": build_remap_workload,
    "remap_cubic": build_remap_cubic_workload,
    "warp_by_flow": build_warp_by_flow_workload,
    "warp_by_homography": build_warp_by_homography_workload,
    "warp_by_mesh": build_warp_by_mesh_workload,
    "deform_conv": build_deform_conv_workload,
    "census_transform": build_census_transform_workload,
    "census_match": build_census_match_workload,
    "conv3d": build_conv3d_workload,
    "lstm": build_lstm_workload,
    "optical_flow": build_optical_flow_workload,
}
