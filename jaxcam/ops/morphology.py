"""Greyscale morphology of `[n, h, w, c]` arrays."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxcam.ops.fusion import materialize
from jaxcam.ops.grids import FeatureMap


def apply_closing(x: FeatureMap, window_size: int) -> FeatureMap:
    """Dilates and then erodes `x` by a square of odd side `window_size`, with zero padding."""
    for is_preferred in (jnp.greater, jnp.less):
        for axis in (1, 2):
            x = materialize(_select_extremum(x, window_size, is_preferred, axis))
    return x


def _select_extremum(
    x: FeatureMap, window_size: int, is_preferred: Callable[[Array, Array], Array], axis: int
) -> FeatureMap:
    padding = [(window_size // 2 * (index == axis),) * 2 for index in range(x.ndim)]
    padded, size = jnp.pad(x, padding), x.shape[axis]
    extremum = lax.slice_in_dim(padded, 0, size, axis=axis)
    for start in range(1, window_size):
        candidate = lax.slice_in_dim(padded, start, start + size, axis=axis)
        extremum = jnp.where(is_preferred(candidate, extremum), candidate, extremum)
    return extremum
