"""Optical flow and its uncertainty, by coarse-to-fine patch alignment.

The image is tiled with square cells, each with one flow vector. The coarsest level is searched
exhaustively. On every finer one, a cell adopts a neighbour's vector if that matches better, and
Gauss-Newton steps then balance its matching error against an edge-preserving smoothness term.
Matching ignores a cell's mean brightness, so exposure changes do not appear as motion.

The last axis of every intermediate array holds the cells in row-major order, so that a sum over
a cell's pixels is a sum of vectors.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Real

from jaxcam.ops.fusion import materialize
from jaxcam.ops.platforms import repeat_step
from jaxcam.ops.stencils import blur_binomial, pad_planes, upsample_planes
from jaxcam.ops.taps import compute_padded_span, sum_terms
from jaxcam.ops.windows import gather_along_axis

Flow = Float[Array, "2 cells"]
Candidates = Float[Array, "2 *candidates cells"]

_MIN_CELL_SIZE = 4
_MAX_COARSEST_SIDE = 48
_SEARCH_RADIUS = 5
_COST_PER_PIXEL = 0.005
_OUT_OF_BOUNDS_COST = 0.4
_NOISE_VARIANCE = (1.0 / 255) ** 2
_SMOOTHNESS = 2.0
_SMOOTHNESS_THRESHOLD_PX = 0.1
_SWEEP_COUNT = 4
_STEP_COUNT = 2


class CellFlow(NamedTuple):
    """The flow of each cell of the first image, and measures of its reliability."""

    flow_xy: Float[Array, "2 rows columns"]
    variance_xy: Float[Array, "2 rows columns"]
    """Of the flow in px^2, from the cell's own pixels: large without texture, or along an edge."""
    mismatch: Float[Array, "rows columns"]
    """The residual's variance over the cell's brightness variance: 1 or more if occluded."""
    contrast: Float[Array, "rows columns"]
    """Standard deviation of the cell's brightness."""


class _Level(NamedTuple):
    """A pair of images at one scale. The per-pixel arrays have zero mean in each cell."""

    values: Float[Array, "pixels cells"]
    gradient_x: Float[Array, "pixels cells"]
    gradient_y: Float[Array, "pixels cells"]
    variance: Float[Array, "cells"]
    padded_b: Float[Array, "height width"]
    """With a margin of `cell_size` edge pixels."""
    cell_size: int
    grid_shape: tuple[int, int]


def estimate_cell_flow(
    a: Float[Array, "h w"],
    b: Float[Array, "h w"],
    *,
    cell_size: int,
    hint_xy: Float[Array, "2 rows columns"] | None = None,
) -> CellFlow:
    """Estimates the flow from `a` to `b` for each `cell_size` x `cell_size` tile of `a`.

    Args:
        a: The first grey image, in [0, 1].
        b: The second grey image.
        cell_size: The side of a cell in pixels: 4, 8, 16, and so on.
        hint_xy: A predicted flow. Cells adopt it where it matches better, which recovers regions
            that are too thin for the coarse levels.
    """
    levels = [_build_level(a, b, cell_size)]
    while max(a.shape) > _MAX_COARSEST_SIDE:
        a, b = blur_binomial(a, stride=2), blur_binomial(b, stride=2)
        levels.append(_build_level(a, b, max(_MIN_CELL_SIZE, levels[-1].cell_size // 2)))

    result = _refine_flow(levels[-1], _search_integer_flow(levels[-1]), _STEP_COUNT)
    for index, level in reversed(list(enumerate(levels[:-1]))):
        flow = 2 * result.flow_xy
        if level.cell_size != levels[index + 1].cell_size:
            # The same cells at a higher resolution, so their flow is already close.
            result = _refine_flow(level, flow.reshape(2, -1), 1)
            continue
        flow = upsample_planes(flow, 2, level.grid_shape).reshape(2, -1)
        # This sharpens motion boundaries, which the coarser level blurred over about two cells.
        candidates = _gather_neighbourhoods(level, flow, 2)
        if hint_xy is not None and hint_xy.shape[1:] == level.grid_shape:
            candidates = jnp.concatenate([candidates, hint_xy.reshape(2, 1, -1) / 2**index], axis=1)
        best = _compute_pooled_cost(level, candidates).argmin(axis=0)
        flow = jnp.take_along_axis(candidates, best[None, None], 1, "promise_in_bounds")[:, 0]
        result = _refine_flow(level, flow, _STEP_COUNT)
    return result


def _build_level(a: Array, b: Array, cell_size: int) -> _Level:
    height, width = a.shape
    grid_shape = -(-height // cell_size), -(-width // cell_size)
    left, top = _compute_cell_origins(grid_shape, cell_size)
    # Each cell with a margin of one pixel, for the central differences.
    offsets = np.arange(-1, cell_size + 1, dtype=np.int32)[:, None]
    x, y = (left + offsets).clip(0, width - 1), (top + offsets).clip(0, height - 1)
    windows = materialize(gather_along_axis(a.ravel(), jnp.add(y[:, None] * width, x[None])))
    gradient_x = (windows[1:-1, 2:] - windows[1:-1, :-2]) / 2
    gradient_y = (windows[2:, 1:-1] - windows[:-2, 1:-1]) / 2
    planes = materialize((windows[1:-1, 1:-1], gradient_x, gradient_y))
    values, gradient_x, gradient_y = (
        lax.collapse(plane - plane.mean(axis=(0, 1), keepdims=True), 0, 2) for plane in planes
    )
    variance, padded_b = (values * values).mean(axis=0), pad_planes(b, cell_size, "edge")
    return _Level(values, gradient_x, gradient_y, variance, padded_b, cell_size, grid_shape)


def _compute_cell_origins(grid_shape: tuple[int, int], cell_size: int) -> np.ndarray:
    """Returns the x and y of each cell's first pixel."""
    return cell_size * np.indices(grid_shape, np.int32).reshape(2, -1)[::-1]


def _gather_neighbourhoods(
    level: _Level, values: Float[Array, "n cells"], distance: int
) -> Float[Array, "n 5 cells"]:
    """Returns each cell's value, then its four neighbours' at `distance`, with edge padding."""
    rows, columns = level.grid_shape
    x, y = _compute_cell_origins(level.grid_shape, 1)
    x = np.clip([x, x - distance, x + distance, x, x], 0, columns - 1)
    y = np.clip([y, y, y, y - distance, y + distance], 0, rows - 1)
    return materialize(gather_along_axis(values, y * columns + x, axis=1))


def _sample_patches(
    padded: Float[Array, "h w"],
    left: Real[Array, "*patches"],
    top: Real[Array, "*patches"],
    side: int,
) -> Float[Array, "side side *patches"]:
    """Samples square patches with their first pixel at (`left`, `top`), bilinearly.

    A patch's pixels share their weights and most of their taps: a third of `remap`'s reads.
    `padded` has a margin of `side` edge pixels. Integer positions need no interpolation.
    """
    height, width = padded.shape
    column, x_weights = compute_padded_span(left + (side - 1.0), width - side - 1, 2)
    row, y_weights = compute_padded_span(top + (side - 1.0), height - side - 1, 2)
    corners = jnp.stack([row.ravel(), column.ravel()], axis=-1)
    axes = lax.GatherDimensionNumbers((0, 1), (), (0, 1))
    taps = lax.gather(padded, corners, axes, (side + 1,) * 2, mode="promise_in_bounds")
    taps = materialize(taps).reshape(side + 1, side + 1, *left.shape)
    if jnp.issubdtype(left.dtype, jnp.integer):
        return taps[:-1, :-1]
    west, east, north, south = (weight[None, None] for weight in (*x_weights, *y_weights))
    rows = taps[:, :-1] * west + taps[:, 1:] * east
    return rows[:-1] * north + rows[1:] * south


def _compute_residuals(
    level: _Level, flow: Candidates
) -> tuple[Float[Array, "pixels *cells"], Float[Array, "*cells"], Bool[Array, "*cells"]]:
    """Returns each pixel's residual, its variance in each cell, and which cells stay in bounds."""
    side, candidate_axes = level.cell_size, range(1, flow.ndim - 1)
    origins = _compute_cell_origins(level.grid_shape, side)
    left, top = flow + np.expand_dims(origins, tuple(candidate_axes))
    values = level.values.reshape(side, side, *[1] * len(candidate_axes), -1)
    patches = _sample_patches(level.padded_b, left, top, side)
    residuals = lax.collapse(materialize(patches - values), 0, 2)
    variance = jnp.maximum((residuals * residuals).mean(axis=0) - residuals.mean(axis=0) ** 2, 0)
    max_top, max_left = (side * (count - 1) + 1 for count in level.grid_shape)
    return residuals, variance, (jnp.minimum(left, top) > -1) & (left < max_left) & (top < max_top)


def _compute_pooled_cost(level: _Level, candidates: Candidates) -> Float[Array, "candidates cells"]:
    """Returns each candidate's matching cost in [0, 1], averaged with the adjacent cells'."""
    _, variance, in_bounds = _compute_residuals(level, candidates)
    cost = variance / (variance + (level.variance[None] + 4 * _NOISE_VARIANCE))
    cost = jnp.where(in_bounds, cost, _OUT_OF_BOUNDS_COST)
    centre, *neighbours = jnp.unstack(_gather_neighbourhoods(level, cost, 1), axis=1)
    return (2 * centre + sum_terms(neighbours)) / 6


def _search_integer_flow(level: _Level) -> Flow:
    """Returns each cell's best integer shift, with a prior for short and globally good shifts."""
    side = 2 * _SEARCH_RADIUS + 1
    shifts = np.indices((side, side), np.int32).reshape(2, -1)[::-1] - _SEARCH_RADIUS
    candidates = jnp.broadcast_to(shifts[..., None], (*shifts.shape, len(level.variance)))
    cost = _compute_pooled_cost(level, candidates)
    cost += (
        cost.mean(axis=1, keepdims=True)
        + _COST_PER_PIXEL * np.hypot(*shifts, dtype=np.float32)[:, None]
    )
    return gather_along_axis(jnp.asarray(shifts, jnp.float32), cost.argmin(axis=0), axis=1)


def _refine_flow(level: _Level, flow: Flow, step_count: int) -> CellFlow:
    """Takes `step_count` Gauss-Newton steps, with the gradients of `a` as the Jacobian."""
    gradient_x, gradient_y = level.gradient_x, level.gradient_y
    xx, xy, yy = (
        (gradient_x * gradient_x).sum(axis=0),
        (gradient_x * gradient_y).sum(axis=0),
        (gradient_y * gradient_y).sum(axis=0),
    )

    def run_step(_: int, state: tuple[Flow, Array]) -> tuple[Flow, Array]:
        flow = state[0]
        residuals, variance, in_bounds = _compute_residuals(level, flow)
        target_x = xx * flow[0] + xy * flow[1] - (gradient_x * residuals).sum(axis=0)
        target_y = xy * flow[0] + yy * flow[1] - (gradient_y * residuals).sum(axis=0)
        weight = in_bounds / (variance + _NOISE_VARIANCE)
        data_term = weight[None] * jnp.stack([xx, xy, yy, target_x, target_y])
        return _solve_flow(level, flow, data_term), jnp.where(in_bounds, variance, 1.0)

    flow, variance = lax.fori_loop(0, step_count, run_step, (flow, jnp.zeros_like(xx)))
    # Gives a textureless cell a large but finite variance.
    floor = 1e-3 * _NOISE_VARIANCE
    xx, yy = xx + floor, yy + floor
    scale = (variance + _NOISE_VARIANCE) / jnp.maximum(xx * yy - xy * xy, floor**2)
    result = CellFlow(
        flow_xy=flow,
        variance_xy=jnp.stack([scale * yy, scale * xx]),
        mismatch=variance / (level.variance + floor),
        contrast=jnp.sqrt(level.variance),
    )
    return jax.tree.map(lambda field: field.reshape(*field.shape[:-1], *level.grid_shape), result)


def _solve_flow(level: _Level, flow: Flow, data_term: Float[Array, "5 cells"]) -> Flow:
    """Runs Jacobi sweeps on u^T A u - 2 b^T u + the total variation of u.

    `data_term` holds xx, xy and yy of the matrix A, then the vector b.
    """
    differences = _gather_neighbourhoods(level, flow, 1)[:, 1:] - flow[:, None]
    variation = differences[0] ** 2 + differences[1] ** 2 + _SMOOTHNESS_THRESHOLD_PX**2
    weights = _SMOOTHNESS * lax.rsqrt(variation)
    diagonal = sum_terms(list(weights))
    xx, xy, yy = data_term[0] + diagonal, data_term[1], data_term[2] + diagonal
    inverse = jnp.stack([yy, -xy, xx]) / (xx * yy - xy * xy)[None]

    def run_sweep(flow: Flow) -> Flow:
        weighted = weights[None] * _gather_neighbourhoods(level, flow, 1)[:, 1:]
        total = data_term[3:] + sum_terms(jnp.unstack(weighted, axis=1))
        return materialize(inverse[:2] * total[:1] + inverse[1:] * total[1:])

    return repeat_step(run_sweep, flow, _SWEEP_COUNT)
