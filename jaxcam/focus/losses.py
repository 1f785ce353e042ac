"""The two terms of the training loss, with one value per clip."""

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxcam.focus.config import DEFAULT_STRENGTH, TaskConfig
from jaxcam.focus.metrics import compute_travel
from jaxcam.focus.scenes import DIOPTRES
from jaxcam.focus.sharpness import interpolate_sharpness

_HUBER_DELTA_DIOPTRES = 0.2


def compute_position_loss(
    config: TaskConfig,
    lens: Float[Array, "n t"],
    targets: Float[Array, "n t"],
    curves: Float[Array, "n t k"] | None,
) -> Float[Array, "n"]:
    """Returns blur plus distance from `targets`, or a Huber loss if the teacher is a filter."""
    if config.teacher == "sharpness" and curves is not None:
        blur = 1 - interpolate_sharpness(curves, DIOPTRES, lens)
        return (blur + config.distance_cost * abs(lens - targets)).mean(axis=1)
    delta = _HUBER_DELTA_DIOPTRES
    return (optax.losses.huber_loss(lens / delta, targets / delta) * delta).mean(axis=1)


def compute_motion_loss(
    config: TaskConfig, lens: Float[Array, "n t"], strength: Float[Array, "n"] | float
) -> Float[Array, "n"]:
    """Returns the per-frame cost of travel, which is exponential in `strength`, and of speed."""
    travel_weight = config.travel_cost * config.travel_cost_range ** (strength - DEFAULT_STRENGTH)
    speed_loss = config.speed_cost * jnp.square(jnp.diff(lens)).sum(axis=1)
    return (travel_weight * compute_travel(lens) + speed_loss) / lens.shape[1]
