"""Variational sub-pixel flow: robust gradient constancy, regularized by total variation.

The energy is Brox et al.'s (2004), with the data term normalized as in Zimmer et al. (2011) and
pooled over a small window as in Bruhn et al. (2005).
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.ops.flow.pyramid import Flow, Level, is_in_bounds
from jaxcam.ops.fusion import materialize
from jaxcam.ops.platforms import repeat_step
from jaxcam.ops.stencils import (
    apply_box_filter,
    compute_gradients,
    pad_interior,
    pad_planes,
    slice_neighbours,
)
from jaxcam.ops.taps import sum_terms

PaddedFlow = Float[Array, "2 h+2 w+2"]
Edges = Float[Array, "2 *planes h+1 w+1"]
"""A value for the edge to the left of each pixel, and one for the edge above it."""

# The data penalty turns from quadratic to linear at this flow error, plus this gradient noise.
_DATA_THRESHOLD_PX, _GRADIENT_NOISE = 0.2, 0.0007
_MIN_CURVATURE = 1.2e-4
# The smoothness penalty does so at this difference between adjacent vectors.
_SMOOTHNESS_THRESHOLD_PX = 0.037
# The brightness difference that halves the smoothness weight between two pixels.
_EDGE_CONTRAST = 0.2
# Differs so much from any pixel that edges across the border have negligible weight.
_BORDER_BRIGHTNESS = 1e8
_MOMENTUM = 0.78
# Keeps the system regular for a pixel that has no texture and no neighbours.
_DAMPING = 1e-4


def refine_flow(
    level: Level, flow: Flow, smoothness: float, warp_count: int, sweep_count: int
) -> Flow:
    """Linearizes around the flow `warp_count` times, with `sweep_count` Jacobi sweeps for each."""
    contrast = _compute_differences(jnp.pad(level.a, 1, constant_values=_BORDER_BRIGHTNESS))
    affinity = smoothness / (1 + (contrast / _EDGE_CONTRAST) ** 2)

    def update_flow(_: int, padded: PaddedFlow) -> PaddedFlow:
        variation = abs(_compute_differences(padded))
        weights = affinity / (variation[:, 0] + variation[:, 1] + _SMOOTHNESS_THRESHOLD_PX)
        data_term = _linearize_data_term(level, padded[:, 1:-1, 1:-1])
        return _solve_flow(padded, data_term, weights, sweep_count)

    padded = lax.fori_loop(0, warp_count, update_flow, pad_planes(flow, 1))
    return padded[:, 1:-1, 1:-1]


def _compute_differences(padded: Float[Array, "*planes h+2 w+2"]) -> Edges:
    pixels = padded[..., 1:, 1:]
    return jnp.stack([pixels - padded[..., 1:, :-1], pixels - padded[..., :-1, 1:]])


def _stack_gradients(planes: Float[Array, "n h w"]) -> Float[Array, "2 n h w"]:
    return pad_interior(jnp.stack(compute_gradients(planes)), planes.shape)


def _linearize_data_term(level: Level, flow: Flow) -> Float[Array, "5 h w"]:
    """Returns each pixel's normal equations: the adjugate's yy, -xy and xx; the right side."""
    # The mean of the two images, and their difference.
    b_weights, a_weights = np.array([[0.5, 1], [0.5, -1]], np.float32)[..., None, None]
    images = b_weights * level.warp_b(flow)[None] + a_weights * level.a[None]
    # From here, the first axis holds the two constancy constraints: of d/dx and of d/dy.
    gradients = _stack_gradients(images)
    x, y = _stack_gradients(gradients[:, 0])
    error = gradients[:, 1]
    curvature = jnp.sqrt(x * x + y * y + _MIN_CURVATURE**2)
    scale = curvature * (abs(error) + _DATA_THRESHOLD_PX * curvature + _GRADIENT_NOISE)
    weight = materialize(is_in_bounds(flow)[None] / scale)
    target = x * flow[:1] + y * flow[1:] - error
    terms = [weight * term for term in (y * y, -x * y, x * x, x * target, y * target)]
    terms = pad_planes(jnp.stack([term[0] + term[1] for term in terms]), 1)
    return apply_box_filter(terms, 1)


def _solve_flow(
    padded: PaddedFlow, data_term: Float[Array, "5 h w"], weights: Edges, sweep_count: int
) -> PaddedFlow:
    """Runs Jacobi sweeps with momentum, which converge much faster across textureless regions."""

    def slice_weights() -> list[Array]:
        horizontal, vertical = weights[0, :-1], weights[1, :, :-1]
        return [horizontal[:, :-1], horizontal[:, 1:], vertical[:-1], vertical[1:]]

    diagonal = sum_terms(slice_weights()) + _DAMPING
    determinant = (data_term[0] + diagonal) * (data_term[2] + diagonal) - data_term[1] ** 2
    gain = (1 + _MOMENTUM) / jnp.maximum(determinant, diagonal**2)
    is_diagonal = np.array([1, 0, 1], np.float32)[:, None, None]
    inverse = (data_term[:3] + is_diagonal * diagonal[None]) * gain[None]
    right_side = data_term[3:] + _DAMPING * padded[:, 1:-1, 1:-1]

    def run_sweep(state: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
        current, previous = state
        x, y = (
            force + sum_terms(list(map(jnp.multiply, slice_weights(), slice_neighbours(plane))))
            for force, plane in zip(right_side, current, strict=True)
        )
        solution = inverse[0] * x + inverse[1] * y, inverse[2] * y + inverse[1] * x
        pairs = zip(solution, previous, strict=True)
        return [pad_planes(new, 1) - _MOMENTUM * old for new, old in pairs], current

    # With x and y in separate arrays, a GPU fuses consecutive sweeps into one kernel.
    return jnp.stack(repeat_step(run_sweep, (list(padded), list(padded)), sweep_count)[0])
