"""Bidirectional optical flow of a frame pair, and the motion candidates derived from it."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.interpolation.config import SCALES
from jaxcam.interpolation.pairs import map_over_pair
from jaxcam.layers import concatenate_channels
from jaxcam.ops.flow.dense import optical_flow
from jaxcam.ops.grids import FeatureMap, average_pool, splat_by_flow, upsample_nearest
from jaxcam.ops.plane_warps import warp_features_by_flow
from jaxcam.ops.stencils import sum_windows

FlowPyramid = dict[int, Float[Array, "n 2 _rows _columns 7"]]
"""By scale, on each frame's grid: YUV, the motion in pixels from the first frame to the second,
the photometric error and the round-trip error. It does not depend on the output time."""

# Typical magnitudes, which normalize the network's inputs.
COLOR_SCALE = 0.02
MOTION_SCALE_PX = 0.5

FLOW_SIGNS = np.float32([1, -1]).reshape(1, 2, 1, 1, 1)
"""Converts between each frame's flow to the other, and the motion from the first to the second."""


def estimate_bidirectional_flow(
    luma: Float[Array, "n 2 h w 1"], cell: int
) -> Float[Array, "n 2 h w 2"]:
    """Returns the flow from each frame of a pair to the other. It has no gradient."""
    luma = lax.stop_gradient(luma)
    return map_over_pair(partial(optical_flow, cell=cell), luma, luma[:, ::-1])


def score_flow(
    color: Float[Array, "n 2 h//2 w//2 3"], flow_xy: Float[Array, "n 2 h w 2"]
) -> Float[Array, "n 2 h//2 w//2 4"]:
    """Returns the motion and its two errors, which are the last channels of a `FlowPyramid`."""
    flow_xy = map_over_pair(partial(average_pool, factor=2), flow_xy)
    source = concatenate_channels(color[..., :1], flow_xy)
    matched = map_over_pair(warp_features_by_flow, source[:, ::-1], flow_xy / 2)
    round_trip_xy = abs(flow_xy + matched[..., 1:])
    errors = concatenate_channels(
        abs(matched[..., :1] - color[..., :1]) / COLOR_SCALE,
        (round_trip_xy[..., :1] + round_trip_xy[..., 1:]) / MOTION_SCALE_PX,
    )
    return concatenate_channels(flow_xy * FLOW_SIGNS, compress_range(errors))


def build_flow_pyramid(
    color: Float[Array, "n 2 rows columns 3"], scored_flow: Float[Array, "n 2 rows columns 4"]
) -> FlowPyramid:
    pyramid = {2: concatenate_channels(color, scored_flow)}
    for scale in SCALES[-2::-1]:
        pyramid[scale] = map_over_pair(partial(average_pool, factor=2), pyramid[scale // 2])
    return pyramid


def splat_motion(pyramid: FlowPyramid, t: Float[Array, "n"]) -> Float[Array, "n 2 rows columns 3"]:
    """Forward-warps each frame's motion to time `t` at scale 4, and appends the density."""
    elapsed = jnp.stack([t, t - 1], axis=1).reshape(-1, 2, 1, 1, 1)
    return map_over_pair(_splat_frame_motion, pyramid[4], elapsed)


def resize_to_scales(x: FeatureMap) -> dict[int, FeatureMap]:
    """Returns a map of scale 4 at each of `SCALES`."""
    maps = {2: upsample_nearest(x, 2), 4: x}
    for scale in (8, 16):
        maps[scale] = average_pool(maps[scale // 2], 2)
    return maps


def blur_features(x: FeatureMap, radius: int) -> FeatureMap:
    """Averages square windows, with edge padding."""
    x = jnp.pad(x, [(0, 0), (radius, radius), (radius, radius), (0, 0)], "edge")
    return sum_windows(sum_windows(x, radius, 1), radius, 2) / (2 * radius + 1) ** 2


def compress_range(x: Array) -> Array:
    """Is linear near zero and a fourth root far from it, which costs less than a logarithm."""
    return x * lax.rsqrt(lax.sqrt(1 + x * x)) * lax.rsqrt(lax.sqrt(1 + abs(x)))


def _splat_frame_motion(level: FeatureMap, elapsed: Float[Array, "n 1 1 1"]) -> FeatureMap:
    # Vectors with low errors dominate where several land in one cell, which resolves occlusion.
    motion_xy, weight = level[..., 3:5], jnp.exp(-2 * level[..., 5:6] - level[..., 6:])
    terms = concatenate_channels(weight * motion_xy, weight, jnp.ones_like(weight))
    sums = splat_by_flow(terms, elapsed * motion_xy / 4)
    mean_xy = (sums[..., :2] + 1e-5 * motion_xy) / (sums[..., 2:3] + 1e-5)
    return concatenate_channels(mean_xy, compress_range(sums[..., 3:] - 1))
