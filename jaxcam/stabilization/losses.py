"""Self-supervised losses on the network's warps. Each returns one value per clip."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.geometry import fields
from jaxcam.stabilization.config import CELL_SIZE
from jaxcam.stabilization.features import FlowFeatures, get_pixels_per_uv, interpolate_cells

Warps = Float[Array, "clips t rows columns 2"]

_CHARBONNIER_EPSILON_PX = 0.01
# A larger residual acceleration indicates foreground motion or a mismatch.
_OUTLIER_ACCELERATION_PX = 1.0


def compute_motion_loss(
    warps: Warps, fine_features: FlowFeatures, *, masked: bool = True
) -> Float[Array, "clips"]:
    """Returns the mean acceleration of points after `warps`, without the first and last frame.

    `fine_features` come from thumbnails of twice the size, in the pixels of `warps`. With a loss
    on its own input, the network would learn to turn that flow's errors into wobble. Unless
    `masked`, all cells have equal weight.
    """
    velocity, acceleration, weight = jnp.split(fine_features, 3, axis=-1)
    frame_count, rows, columns = fine_features.shape[1:4]
    uv = fields.compute_cell_centres(rows, columns).astype(np.float32)[None, None]
    velocity_uv = velocity / (get_pixels_per_uv(rows, columns)[None] / 2)
    middle_indices = np.arange(1, frame_count + 1)[:, None, None]
    interpolate_clips = jax.vmap(interpolate_cells, (0, None, 0))
    previous, current, following = (
        interpolate_clips(warps, middle_indices + lag, uv + lag * velocity_uv) for lag in (-1, 0, 1)
    )
    outlier_factor = 1 + (_compute_norm(acceleration) / _OUTLIER_ACCELERATION_PX) ** 2
    weight = weight.min(axis=-1) / outlier_factor
    weight = weight if masked else jnp.ones_like(weight)
    residual = _compute_norm(acceleration - (previous - 2 * current + following))
    return (weight * residual).sum(axis=(1, 2, 3)) / (weight.sum(axis=(1, 2, 3)) + 1)


def compute_shape_loss(warps: Warps, spacing: int) -> Float[Array, "clips"]:
    """Returns the mean stretch and shear of `warps`, whose samples are `spacing` cells apart."""
    along_x = jnp.diff(warps, axis=3)[:, :, 1:] / (spacing * CELL_SIZE)
    along_y = jnp.diff(warps, axis=2)[:, :, :, 1:] / (spacing * CELL_SIZE)
    strain = jnp.stack([along_x[..., 0] - along_y[..., 1], along_x[..., 1] + along_y[..., 0]], -1)
    return _compute_norm(strain, _CHARBONNIER_EPSILON_PX / CELL_SIZE).mean(axis=(1, 2, 3))


def compute_size_loss(warps: Warps) -> Float[Array, "clips"]:
    """Returns the mean length of `warps`, which keeps them at zero where the flow has no weight."""
    return _compute_norm(warps).mean(axis=(1, 2, 3))


def _compute_norm(xy: Array, epsilon: float = _CHARBONNIER_EPSILON_PX) -> Array:
    return jnp.sqrt(xy[..., 0] ** 2 + xy[..., 1] ** 2 + epsilon**2)
