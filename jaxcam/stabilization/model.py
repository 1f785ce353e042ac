"""The occlusion-aware 3D CNN, which corrects motion that a smooth field cannot represent.

It reads the masked flow of nine frames and returns the middle frame's warp; consecutive windows
share their computation. It predicts a temporal filter for each cell, which is applied to that
point's own accelerations. So a static video is unchanged for any weights.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxcam.geometry import fields
from jaxcam.ops.batching import map_rows
from jaxcam.ops.convolution import conv3d
from jaxcam.ops.grids import average_pool
from jaxcam.stabilization.config import TEMPORAL_RADIUS, ModelConfig
from jaxcam.stabilization.features import FlowFeatures, get_pixels_per_uv, interpolate_cells

_MAX_WARP_PX = 1.0
# The correction that a triangular moving average applies, per unit of acceleration at each lag.
_TAP_SCALES = -np.array([0.04, 0.08, 0.16, 0.4, 0.8, 0.4, 0.16, 0.08, 0.04], np.float32)
_BLUR_LEVEL_COUNT = 3
_ACCELERATION_SCALE_PX, _PARALLAX_SCALE_PX = 0.1, 0.3
_WEIGHT_EPSILON = 0.03


class Conv(nn.Module):
    """A convolution and leaky ReLU: 3 x 3 in space, and `frames` long without padding in time."""

    features: int
    frames: int = 1
    stride: int = 1
    dilation: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "*batch t h w c"]) -> Array:
        shape = self.frames, 3, 3, x.shape[-1], self.features
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        y = conv3d(
            x,
            kernel,
            strides=(1, self.stride, self.stride),
            dilation=(1, self.dilation, self.dilation),
            padding=((0, 0), *[(self.dilation, self.dilation)] * 2),
        )
        return nn.leaky_relu(y + jnp.broadcast_to(bias.astype(y.dtype), y.shape), 0.1)


class RefinementNetwork(nn.Module):
    config: ModelConfig
    dtype: Any = jnp.float32
    remat: bool = False

    def init_variables(self, key: Key[Array, ""]) -> dict[str, Any]:
        return dict(self.init(key, jnp.zeros((2 * TEMPORAL_RADIUS + 1, 8, 8, 6))))

    @nn.compact
    def __call__(self, features: FlowFeatures) -> Float[Array, "*batch t-8 rows columns 2"]:
        """Returns backward warps in thumbnail pixels, which move no edge inward or outward."""
        config = self.config
        velocity, acceleration, weight = jnp.split(features.astype(jnp.float32), 3, axis=-1)
        weight = weight if config.masked else jnp.ones_like(weight)
        parallax = velocity - _blur_cells(velocity, [1])[..., 0, :]
        masked_inputs = [
            weight * jnp.arcsinh(acceleration / _ACCELERATION_SCALE_PX),
            weight * jnp.arcsinh(parallax / _PARALLAX_SCALE_PX),
        ]
        x = jnp.concatenate([*masked_inputs, 2 * weight - 1], axis=-1).astype(self.dtype)
        for _ in range(config.halvings - 1):
            x = Conv(config.channels // 2, stride=2)(x)
        x = Conv(config.channels, stride=2 if config.halvings else 1)(x)

        pool = partial(_downsample_cells, factor=2**config.halvings)
        weighted, weight = pool(weight * acceleration), pool(weight)
        mask = nn.sigmoid(nn.Dense(1, name="mask")(x)) if config.masked else 1.0
        blurred = _blur_cells(
            jnp.concatenate([weighted, weight], -1) * mask, range(_BLUR_LEVEL_COUNT)
        )
        averages = blurred[..., :2] / (blurred[..., 2:] + _WEIGHT_EPSILON)
        pixels_per_uv = get_pixels_per_uv(*velocity.shape[-3:-1]).reshape(*[1] * (x.ndim - 1), 2)
        velocity_uv = pool(velocity) / pixels_per_uv
        taps = _sample_along_tracks(averages.reshape(*averages.shape[:-2], -1), velocity_uv)

        head = nn.Dense(taps.shape[-1], kernel_init=nn.initializers.zeros, name="head")
        # `nn.remat(Conv)` would rename the layers, and so their stored parameter paths.
        encode = RefinementNetwork._encode_context
        gains = head((nn.remat(encode) if self.remat else encode)(self, x)).astype(jnp.float32)
        scales = np.repeat(_TAP_SCALES, _BLUR_LEVEL_COUNT)[:, None]
        warp = jnp.matmul(
            gains * taps, np.kron(scales, np.eye(2, dtype=np.float32)), precision="highest"
        )
        return _MAX_WARP_PX * jnp.tanh(mask_edge_motion(warp) / _MAX_WARP_PX)

    def _encode_context(self, x: Array) -> Array:
        width = self.config.channels
        is_3d = self.config.kind == "3d"
        first_frames, later_frames = (3, 3) if is_3d else (2 * TEMPORAL_RADIUS + 1, 1)
        skip = Conv(width, first_frames)(x)
        x = Conv(2 * width, later_frames, stride=2)(skip)
        for frames, dilation in ((later_frames, 1), (later_frames, 2), (1, 4)):
            residual = Conv(2 * width, frames, dilation=dilation)(x)
            x = _crop_frames(x, residual) + residual
        rows, columns = skip.shape[-3:-1]
        x = x.repeat(2, axis=-3).repeat(2, axis=-2)[..., :rows, :columns, :]
        return Conv(width)(jnp.concatenate([x, _crop_frames(skip, x)], axis=-1))


def build_model(
    config: ModelConfig,
    dtype: Any = jnp.float32,  # noqa: ANN401
    *,
    remat: bool = False,
) -> RefinementNetwork:
    """`dtype` is that of the activations. With `remat`, the backward pass recomputes them."""
    return RefinementNetwork(config, dtype, remat)


def mask_edge_motion[Warps: (Array, np.ndarray)](warp: Warps) -> Warps:
    """Zeroes the outermost cells' motion across their edge, so the border stays in the source."""
    mask = np.ones(warp.shape[-3:], np.float32)
    mask[:, [0, -1], 0] = mask[[0, -1], :, 1] = 0
    return warp * mask.reshape(*[1] * (warp.ndim - 3), *mask.shape)  # pyrefly: ignore


def _sample_along_tracks(
    values: Array, velocity_uv: Array
) -> Float[Array, "*batch t-8 rows columns taps"]:
    """Samples each frame of a window where a point of constant velocity would be."""
    if values.ndim > 4:
        return map_rows(_sample_along_tracks, values, velocity_uv)
    radius = TEMPORAL_RADIUS
    uv = fields.compute_cell_centres(*values.shape[1:3]).astype(np.float32)
    # Points are indexed by [frame, row, column, lag].
    lags = np.arange(-radius, radius + 1).reshape(1, 1, 1, -1)
    frame_indices = np.arange(radius, len(values) - radius)[:, None, None, None] + lags
    shift_uv = lags[..., None].astype(np.float32) * velocity_uv[radius:-radius, :, :, None]
    taps = interpolate_cells(values, frame_indices, uv[None, :, :, None] + shift_uv)
    return taps.reshape(*taps.shape[:3], -1)


def _crop_frames(x: Array, reference: Array) -> Array:
    """Returns as many middle frames of `x` as `reference` has."""
    margin = (x.shape[-4] - reference.shape[-4]) // 2
    return x[..., margin : x.shape[-4] - margin, :, :, :]


def _blur_cells(
    cells: Float[Array, "*frames rows columns c"], repeat_counts: Sequence[int]
) -> Float[Array, "*frames rows columns counts c"]:
    """Applies a 3 x 3 box filter with edge padding, for each of `repeat_counts` times.

    As matmuls, all of them take two kernels. Fused stencils would take seconds to compile.
    """

    def build_matrices(size: int) -> np.ndarray:
        padded = np.pad(np.eye(size), [(1, 1), (0, 0)], "edge")
        box = (padded[:-2] + padded[1:-1] + padded[2:]) / 3
        return np.array([np.linalg.matrix_power(box, count) for count in repeat_counts], np.float32)

    along_y, along_x = map(build_matrices, cells.shape[-3:-1])
    return jnp.einsum("kir,...rcx,kjc->...ijkx", along_y, cells, along_x, precision="highest")


def _downsample_cells(cells: Array, factor: int) -> Array:
    if factor == 1:
        return cells
    pooled = average_pool(cells.reshape(-1, *cells.shape[-3:]), factor)
    return pooled.reshape(*cells.shape[:-3], *pooled.shape[1:])
