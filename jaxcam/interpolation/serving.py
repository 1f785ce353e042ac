"""The exported interpolator: `(a, b, t)` as uint8 `[n, H, W, 3]` twice and float32 `[n]`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.interpolation.bisection import SUBDIVISIONS
from jaxcam.interpolation.config import NetworkDtype, Quality, check_inference_options
from jaxcam.interpolation.inference import extrapolate, interpolate
from jaxcam.interpolation.steps import Params, predict_frames
from jaxcam.ops.grids import FeatureMap
from jaxcam.ops.pixels import quantize_pixels
from jaxcam.registry import Model
from jaxcam.serving import ServingFunction, create_sample_pair


def build_serving_function(
    model: Model,
    *,
    size: tuple[int, int] = (448, 256),
    quality: Quality = "best",
    dtype: NetworkDtype = "float32",
) -> ServingFunction:
    """A network that only extrapolates takes `(a, b)`."""
    check_inference_options(quality, dtype)
    pair = create_sample_pair(size)

    def interpolate_pairs(params: Params, a: Array, b: Array, t: Array) -> Array:
        if model.config.kind == "guided":
            return interpolate(a, b, t, quality, weights=replace(model, params=params), dtype=dtype)
        predict = partial(predict_frames, params, config=model.config, dtype=dtype)
        return quantize_pixels(255 * _bisect_pairs(predict, a / 255, b / 255, t), a.dtype)

    def extrapolate_pairs(params: Params, a: Array, b: Array) -> Array:
        return extrapolate(a, b, weights=replace(model, params=params), dtype=dtype)

    if model.config.kind != "guided" and model.config.extrapolates:
        return ServingFunction(extrapolate_pairs, pair)
    return ServingFunction(interpolate_pairs, (*pair, np.float32([0.5])))


def _bisect_pairs(
    predict_midpoint: Callable[[FeatureMap, FeatureMap], FeatureMap],
    a: FeatureMap,
    b: FeatureMap,
    t: Float[Array, "n"],
) -> FeatureMap:
    """`Bisector` for a traced time in each row. It runs as many passes as the finest time needs."""

    def is_unresolved(state: tuple[Array, Array, Array]) -> Array:
        return (state[2] % 1 != 0).any()

    def halve_intervals(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, b, t = state
        middle, is_late = predict_midpoint(a, b), t > 0.5
        return jnp.where(is_late, middle, a), jnp.where(is_late, b, middle), 2 * t - is_late

    t = jnp.round(jnp.clip(jnp.nan_to_num(t), 0, 1) * SUBDIVISIONS) / SUBDIVISIONS
    a, b, t = lax.while_loop(is_unresolved, halve_intervals, (a, b, t.reshape(-1, 1, 1, 1)))
    return jnp.where(t == 0, a, b)
