"""Selects among discrete candidate flows, which finds motion that gradient descent cannot."""

from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.ops.flow.pyramid import Flow, Level, is_in_bounds
from jaxcam.ops.fusion import materialize
from jaxcam.ops.stencils import (
    apply_box_filter,
    compute_gradients,
    pad_interior,
    pad_planes,
    sum_windows,
)
from jaxcam.ops.windows import gather_along_axis

CostVolume = Float[Array, "rows columns shifts"]

# The matching cost is 0.5 at a gradient error of this constant plus this fraction of the gradient.
_GRADIENT_NOISE, _RELATIVE_GRADIENT_NOISE = 0.0018, 0.3

_SEARCH_RADIUS = 7
_SEARCH_SIDE = 2 * _SEARCH_RADIUS + 1
_SHIFTS_XY = np.indices((_SEARCH_SIDE,) * 2, np.int32).reshape(2, -1)[::-1] - _SEARCH_RADIUS
# An out-of-bounds match costs this far from a cell's minimum cost towards its mean.
_OUT_OF_BOUNDS_FRACTION = 0.5
_COST_PER_PIXEL = 0.01
_GLOBAL_PRIOR_WEIGHT, _NEIGHBOUR_WEIGHT = 0.3, 10.0
# The pairwise cost of shifts that differ by one pixel, and by more.
_STEP_COST, _JUMP_COST = 0.3, 7.0
_BELIEF_ITERATIONS = 3

_PROPAGATION_RADIUS = 2
_PROPAGATION_OUT_OF_BOUNDS_COST = 0.45
_PROPAGATION_DIRECTIONS_XY = np.array([[0, -1, 1, 0, 0], [0, 0, 0, -1, 1]], np.int32)


def search_integer_flow(level: Level) -> Flow:
    """Returns the best integer shift of each 2 x 2 cell, regularized by its neighbours."""
    height, width = level.a.shape
    cost, coverage = _compute_cost_volume(*lax.stop_gradient((level.a, level.b)))
    best = _run_belief_propagation(_add_priors(cost, coverage)).argmin(axis=-1)
    best = best.repeat(2, axis=0).repeat(2, axis=1)[:height, :width]
    return gather_along_axis(jnp.asarray(_SHIFTS_XY, jnp.float32), best, axis=1)


def propagate_flow(level: Level, flow: Flow, distances: tuple[int, ...]) -> Flow:
    """For each of `distances`, replaces a pixel's flow by a neighbour's that matches better.

    This sharpens motion boundaries, and repairs small regions that a coarser level got wrong.
    """
    height, width = level.a.shape
    rows, columns = np.indices((1, height, width), np.int32, sparse=True)[1:]
    x_directions, y_directions = _PROPAGATION_DIRECTIONS_XY[..., None, None]

    def select_candidates(flow: Flow, distance: Array) -> tuple[Flow, None]:
        x = jnp.clip(columns + distance * x_directions, 0, width - 1)
        y = jnp.clip(rows + distance * y_directions, 0, height - 1)
        candidates = materialize(gather_along_axis(flow.reshape(2, -1), y * width + x, axis=1))
        a = level.a[None]
        errors = compute_gradients(level.warp_b(candidates) - a)
        costs = pad_interior(_compute_matching_cost(errors, compute_gradients(a)), a.shape)
        costs = jnp.where(is_in_bounds(candidates), costs, _PROPAGATION_OUT_OF_BOUNDS_COST)
        costs = apply_box_filter(pad_planes(costs, _PROPAGATION_RADIUS), _PROPAGATION_RADIUS)
        min_cost = costs[:1]
        for index in range(1, len(costs)):
            cost = costs[index : index + 1]
            flow = jnp.where(cost < min_cost, candidates[:, index], flow)
            min_cost = jnp.minimum(cost, min_cost)
        return materialize(flow), None

    flow, _ = lax.scan(select_candidates, flow, jnp.array(distances), unroll=True)
    return flow


def _compute_matching_cost(errors: list[Array], gradients: list[Array]) -> Array:
    """Returns a cost in [0, 1). It compares image gradients, which exposure hardly changes."""
    error, magnitude = (abs(x) + abs(y) for x, y in (errors, gradients))
    return error / (error + (_GRADIENT_NOISE + _RELATIVE_GRADIENT_NOISE * magnitude))


def _compute_cost_volume(a: Array, b: Array) -> tuple[CostVolume, np.ndarray]:
    """Returns each 2 x 2 cell's cost over its in-bounds pixels, and the fraction that those are."""
    height, width = a.shape
    x = np.arange(width, dtype=np.int32)[None, :, None] + _SHIFTS_XY[0]
    y = np.arange(height, dtype=np.int32)[:, None, None] + _SHIFTS_XY[1]
    x_in_bounds, y_in_bounds = (x >= 0) & (x < width), (y >= 0) & (y < height)
    indices = jnp.add(y.clip(0, height - 1) * width, x.clip(0, width - 1))

    a_gradients, b_gradients = (
        materialize(compute_gradients(pad_planes(image, 1, "edge"))) for image in (a, b)
    )
    a_gradients = [gradient[..., None] for gradient in a_gradients]
    errors = [
        gather_along_axis(b_gradient.ravel(), indices) - a_gradient
        for a_gradient, b_gradient in zip(a_gradients, b_gradients, strict=True)
    ]
    # As in `propagate_flow`, the border of `a` costs nothing.
    is_interior = np.zeros((height, width, 1), bool)
    is_interior[1:-1, 1:-1] = True
    is_valid = jnp.logical_and(x_in_bounds, y_in_bounds) & is_interior
    cost = jnp.where(is_valid, _compute_matching_cost(errors, a_gradients), 0)

    even_padding = (0, height % 2), (0, width % 2), (0, 0)
    coverage = _average_cells(np.pad(x_in_bounds & y_in_bounds, even_padding).astype(np.float32))
    return _average_cells(jnp.pad(cost, even_padding)), coverage


def _average_cells(pixels: Any) -> Any:  # noqa: ANN401
    """Averages each 2 x 2 cell of a NumPy or JAX array."""
    return (pixels[::2, ::2] + pixels[1::2, ::2] + pixels[::2, 1::2] + pixels[1::2, 1::2]) / 4


def _add_priors(cost: CostVolume, coverage: np.ndarray) -> CostVolume:
    """Imputes the cost of out-of-bounds pixels, and favours short and globally good shifts."""
    cell_axes = 0, 1
    global_cost = cost.sum(cell_axes, keepdims=True)
    global_cost /= np.maximum(coverage.sum(cell_axes, keepdims=True), 1e-3)
    mean_cost = cost.sum(-1, keepdims=True) / coverage.sum(-1, keepdims=True)
    min_cost = (cost + (1 - coverage)).min(-1, keepdims=True)
    imputed = (1 - coverage) * (min_cost + _OUT_OF_BOUNDS_FRACTION * (mean_cost - min_cost))
    length = np.hypot(*_SHIFTS_XY, dtype=np.float32)[None, None]
    return cost + imputed + _GLOBAL_PRIOR_WEIGHT * global_cost + _COST_PER_PIXEL * length


def _run_belief_propagation(cost: CostVolume) -> CostVolume:
    """Min-sum belief propagation, simplified to one message from each cell to all around it."""

    def pad_shifts(belief: CostVolume) -> Array:
        return jnp.pad(belief, [(0, 0), (0, 0), (_SEARCH_SIDE,) * 2], constant_values=np.inf)

    def slice_shifts(padded: Array, offset: int) -> CostVolume:
        return padded[..., _SEARCH_SIDE + offset :][..., : _SEARCH_SIDE**2]

    def update_belief(_: int, padded: Array) -> Array:
        options = [slice_shifts(padded, 0)]
        for step in (-1, 1):
            # The shifts are flattened, so a step along x must not wrap into the next row.
            is_adjacent = abs(_SHIFTS_XY[0] + step) <= _SEARCH_RADIUS
            x_step_cost = np.where(is_adjacent, _STEP_COST, np.inf).astype(np.float32)[None, None]
            options.append(slice_shifts(padded, step) + x_step_cost)
            options.append(slice_shifts(padded, step * _SEARCH_SIDE) + _STEP_COST)
        message = reduce(jnp.minimum, options) - materialize(padded.min(-1, keepdims=True))
        message = jnp.pad(jnp.minimum(message, _JUMP_COST), [(1, 1), (1, 1), (0, 0)])
        return pad_shifts(
            cost + _NEIGHBOUR_WEIGHT / 9 * sum_windows(sum_windows(message, 1, 0), 1, 1)
        )

    return slice_shifts(lax.fori_loop(0, _BELIEF_ITERATIONS, update_belief, pad_shifts(cost)), 0)
