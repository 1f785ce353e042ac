"""The pixels that an interpolated position reads along one axis, and their weights.

A window that crosses the border is shifted inside, and its weights move to the pixels that the
border mode repeats. So no image is padded, and every tap is in bounds.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Method = Literal["bilinear", "cubic", "lanczos"]
Border = Literal["edge", "zero", "reflect"]

TAP_COUNTS: dict[Method, int] = {"bilinear": 2, "cubic": 4, "lanczos": 6}

# Keys' parameter, as in OpenCV.
_CUBIC_SHARPNESS = -0.75
# Larger float32 values have no fractional part.
_MAX_POSITION = 2.0**23


def _fit_lanczos_polynomials() -> list[list[float]]:
    """Fits a cubic in t to (Lanczos-3 weight - bilinear weight) / (t (1 - t)) for each tap.

    On a CPU, the polynomial is much faster than the sines.
    """
    t = np.linspace(0.01, 0.99, 50)[:, None]
    offsets = t - np.arange(-2, 4)
    weights = np.sinc(offsets) * np.sinc(offsets / 3)
    residuals = weights / weights.sum(axis=1, keepdims=True) - np.maximum(1 - abs(offsets), 0)
    return np.linalg.lstsq(t * (1 - t) * np.vander(t[:, 0], 4), residuals)[0].T.tolist()


_LANCZOS_POLYNOMIALS = _fit_lanczos_polynomials()


class Span(NamedTuple):
    """Consecutive in-bounds pixels: the index of the first, and the weight of each."""

    first: Int[Array, "*points"]
    weights: Sequence[Float[Array, "*points"]]


def compute_span(
    position: Float[Array, "*points"], size: int, method: Method, border: Border
) -> Span:
    """Returns the taps of each position on an axis of `size` pixels. NaN is treated as -inf."""
    for name, value, choices in (("method", method, Method), ("border", border, Border)):
        if value not in get_args(choices):
            raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}")
    tap_count = TAP_COUNTS[method]
    if (method, border) == ("bilinear", "edge") and size > 1:
        # Clamping the position is equivalent to moving the weights, in a third of the operations.
        position = _clamp_position(position, 0, size - 1)
        first = jnp.minimum(jnp.floor(position), size - 2)
        return Span(first.astype(jnp.int32), _compute_weights(position - first, tap_count))
    if border == "reflect":
        period = max(2 * size - 2, 1)
        position = jnp.abs(_clamp_position(position, -_MAX_POSITION, _MAX_POSITION))
        position -= period * jnp.floor(position / period)
        position = jnp.where(position < size - 1, position, 2 * size - 2 - position)
    position = _clamp_position(position, -tap_count, size + tap_count)
    floor = jnp.floor(position)
    weights = _compute_weights(position - floor, tap_count)

    start = floor.astype(jnp.int32) - (tap_count // 2 - 1)
    length = min(tap_count, size)
    first = jnp.clip(start, 0, size - length)
    if border == "edge":
        return Span(first, _accumulate_at_edges(weights, start - first, length))
    indices = [start + tap for tap in range(tap_count)]
    if border == "reflect":
        indices = [_reflect_index(index, size) for index in indices]
    moves = [(index - first, weight) for index, weight in zip(indices, weights, strict=True)]
    return Span(
        first,
        [
            sum_terms([jnp.where(target == tap, weight, 0) for target, weight in moves])
            for tap in range(length)
        ],
    )


def compute_padded_span(position: Float[Array, "*points"], size: int, tap_count: int) -> Span:
    """`compute_span` for an axis padded by `tap_count - 1` edge pixels, where no weights move."""
    position = _clamp_position(position, -(tap_count // 2), size + tap_count // 2 - 2)
    floor = jnp.floor(position)
    first = floor.astype(jnp.int32) + tap_count // 2
    return Span(first, _compute_weights(position - floor, tap_count))


def sum_terms(terms: Sequence[Array]) -> Array:
    """`sum` without its initial zero, which XLA may not remove from float additions."""
    return sum(terms[1:], terms[0])


def _clamp_position(position: Array, low: float, high: float) -> Array:
    """Unlike `clip`, maps NaN to `low`, and has a gradient of 1 at `low` and 0 at `high`."""
    return jnp.where(position >= low, jnp.where(position < high, position, high), low)


def _compute_weights(t: Array, tap_count: int) -> list[Array]:
    """`t` is the fractional part of the position."""
    if tap_count == 2:
        return [1 - t, t]
    if tap_count == 6:
        residuals = [
            t * (1 - t) * ((a * t + b) * t * t + (c * t + d)) for a, b, c, d in _LANCZOS_POLYNOMIALS
        ]
        return [*residuals[:2], 1 - t + residuals[2], t + residuals[3], *residuals[4:]]
    lobe = _CUBIC_SHARPNESS * t * (1 - t)
    before, after, smoothstep = lobe * (1 - t), lobe * t, t * t * (3 - 2 * t)
    return [before, 1 - smoothstep - after, smoothstep - before, after]


def _accumulate_at_edges(weights: Sequence[Array], overhang: Array, length: int) -> list[Array]:
    """Adds the weights of the `overhang` out-of-bounds taps to the edge pixel.

    Selecting among cumulative sums takes half the selections that moving each weight does.
    """
    totals = [*accumulate(weights[:-1]), 1.0]

    def sum_through(tap: int) -> Array:
        selected = jnp.zeros_like(weights[0])
        for source, total in enumerate(totals):
            selected = jnp.where(overhang <= tap - source, total, selected)
        return selected

    cumulative = [*map(sum_through, range(length - 1)), jnp.ones_like(weights[0])]
    return [cumulative[0], *(high - low for low, high in pairwise(cumulative))]


def _reflect_index(index: Array, size: int) -> Array:
    """`index` is at most 3 out of bounds, so it can need a second reflection on a short axis."""
    if size <= 2:
        return index % size
    return jnp.abs(size - 1 - jnp.abs(size - 1 - jnp.abs(index)))
