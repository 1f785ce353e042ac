"""Estimates the background's motion from thumbnails: flow, masking and a robust fit.

Textureless, occluded and out-of-frame cells are masked by the flow's confidence, and foreground
cells by the fit. The fitted field then replaces the flow of all cells.

Acceleration is fitted separately from velocity. Objects at different depths, or in uniform motion,
differ in velocity but share the camera's acceleration. So a velocity fit that switches between
them is discontinuous, and an acceleration fit is not.

With a gyro, its predicted flow is subtracted before the fit, and the background is the region that
has agreed with the gyro best, however small it is.

Only the selection of the background layer, whose weights include a running average of its own
inliers, and the gyro deviation are sequential. Everything else is computed for all pairs at once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, UInt8

from jaxcam.geometry import fields
from jaxcam.ops.flow.cells import estimate_cell_flow
from jaxcam.ops.sampling import sample_image
from jaxcam.ops.stencils import blur_binomial
from jaxcam.ops.taps import sum_terms
from jaxcam.stabilization.background_fit import (
    compute_squared_length,
    fit_background_field,
    select_dominant_layer,
)
from jaxcam.stabilization.config import CELL_SIZE
from jaxcam.stabilization.still_layer import StillHistory, apply_ramp, compute_layer_weights

# A cell's weight halves at this standard deviation of its flow, and again at this mismatch.
_HALF_WEIGHT_STD_PX = 0.06
_HALF_WEIGHT_MISMATCH = 0.4
_MIN_TEXTURE_CONTRAST = 2.0 / 255
# A pixel counts as half textured at this difference from the pixel half a cell away.
_HALF_TEXTURE_DIFFERENCE = 6.0 / 255
# As the textured fraction of a frame falls through this range, it is denoised and amplified.
_LOW_CONTRAST_RANGE = (0.15, 0.3)
_LOW_CONTRAST_GAIN = 4.0
# Of the two images' squared gradients.
_DETAIL_RATIO_RANGE = (1.2, 2.0)
# Below this RMS, a fit to the background of a fixed camera is noise.
_FIXED_CAMERA_NOISE_RANGE_PX = (0.1, 0.2)

# The weight at the frame's centre, and the exponent of its rise to 1 at the edge.
_EDGE_PRIORS = ((0.02, 8), (0.3, 2))
# Relative to an established background cell.
_NEW_CELL_WEIGHT = 0.02
# The background score. Rates are per frame.
_SCORE_RATE = 0.15
_PERSISTENT_OUTLIER_SCORE = 0.08
_OUTLIER_RISE_FACTOR = 0.25
_FULL_CONFIDENCE_WEIGHT = 0.3
_BACKGROUND_TOLERANCE_PX = 0.4

# What the gyro leaves is small, so its fit is regularized more than the full flow's.
_GYRO_RESIDUAL_WEIGHT = 0.25
_DEVIATION_RATE = 0.25
# Of velocity and of acceleration.
_DEVIATION_UNIT_PX = np.array([0.15, 0.07], np.float32)[:, None, None]
_MAX_TOLERANCE_RISE = 0.1
_MIN_AGREEING_CELLS = 5.0


class PairFlow(NamedTuple):
    """The flow from one thumbnail to the next, in thumbnail pixels."""

    flow_xy: Float[Array, "*pairs 2 rows columns"]
    weight_xy: Float[Array, "*pairs 2 rows columns"]
    match_fraction: Float[Array, "*pairs"]
    """The fraction of textured cells that have a match in the second thumbnail."""


class GyroFlow(NamedTuple):
    """The flow that the gyro predicts. It is zero where the log has no samples."""

    flow_xy: Float[Array | np.ndarray, "*pairs 2 rows columns"]
    is_valid: Bool[Array | np.ndarray, "*pairs"]


class MotionState(NamedTuple):
    """What the fit carries over from the previous pair, at the cells of that pair's first frame."""

    previous_pair: Float[Array, "*clips 6 rows columns"]
    """In x and y: the flow, the flow minus the gyro's, and the weight."""
    background_score: Float[Array, "*clips 1 rows columns"]
    """A running average of membership in the background, from 0 to 1."""
    gyro_deviation: Float[Array, "*clips 2 rows columns"]
    """A running average of the log squared distance from the gyro, in velocity and acceleration."""
    gyro_tolerance: Float[Array, "*clips 2 1 1"]
    """The background's `gyro_deviation`."""
    still_history: StillHistory


class FittedMotion(NamedTuple):
    """The background's motion minus the gyro's, in thumbnail pixels. Index 0 of the axis of
    length 2 is velocity (the displacement to the next frame), and index 1 is acceleration (that
    plus the displacement to the previous frame).
    """

    coefficients: Float[Array, "*pairs 2 terms 2"]
    support: Float[Array, "*pairs 2"]
    """The weighted fraction of the frame that follows the field."""
    match_fraction: Float[Array, "*pairs"]


Cells = Float[Array, "*pairs rows columns 6"]
"""In x and y: the flow, the residual of the acceleration fit, and the weight of that residual."""


def create_motion_state(rows: int, columns: int) -> MotionState:
    """Returns the state before a clip's first pair, as one row of host arrays."""
    shapes = (6, rows, columns), (1, rows, columns), (2, rows, columns), (2, 1, 1)
    *arrays, votes, shake = (
        np.zeros((1, *shape), np.float32) for shape in (*shapes, (4, rows, columns), (2,))
    )
    return MotionState._make([*arrays, StillHistory._make([votes, shake])])


def estimate_pair_flow(
    first: UInt8[Array, "h w"],
    second: UInt8[Array, "h w"],
    hint_xy: Float[Array, "2 rows columns"] | None,
) -> PairFlow:
    """Returns the flow between two thumbnails, whose sides are multiples of `CELL_SIZE`."""
    images = _filter_pair(jnp.stack([first, second]).astype(jnp.float32) / 255)
    flow = estimate_cell_flow(*images, cell_size=CELL_SIZE, hint_xy=hint_xy)
    visibility = 1 / (1 + (flow.mismatch / _HALF_WEIGHT_MISMATCH) ** 4)
    weight_xy = visibility[None] / (1 + flow.variance_xy / _HALF_WEIGHT_STD_PX**2)
    is_textured = flow.contrast > _MIN_TEXTURE_CONTRAST
    match_fraction = (visibility * is_textured).sum() / (is_textured.sum() + 1)
    return PairFlow(flow.flow_xy, weight_xy, match_fraction)


def fit_clip_motion(
    state: MotionState, flows: PairFlow, gyro: GyroFlow | None
) -> tuple[MotionState, tuple[FittedMotion, Cells]]:
    """Fits consecutive pairs of one clip."""
    velocity = flows.flow_xy - gyro.flow_xy if gyro else flows.flow_xy
    pairs = jnp.concatenate([flows.flow_xy, velocity, flows.weight_xy], axis=1)
    previous_pairs = jnp.concatenate([state.previous_pair[None], pairs[:-1]])
    source_xy = jax.vmap(_invert_flow)(previous_pairs[:, :2])
    previous = jax.vmap(_sample_cells)(previous_pairs[:, 2:], source_xy)

    # Axes are [pair, velocity or acceleration, component, row, column].
    vectors = jnp.stack([velocity, velocity - previous[:, :2]], axis=1)
    weights = jnp.stack([flows.weight_xy, jnp.minimum(flows.weight_xy, previous[:, 2:])], axis=1)
    still_history, factor, is_fixed = compute_layer_weights(
        state.still_history, vectors, weights, flows.match_fraction
    )
    layer_weights = weights * factor[:, None, None]
    gyro_state, has_gyro = (state.gyro_deviation, state.gyro_tolerance), None
    if gyro:
        gyro_state, agreement = lax.scan(
            _update_gyro_agreement, gyro_state, (source_xy, vectors, weights)
        )
        has_gyro = jnp.asarray(gyro.is_valid)
        layer_weights = jnp.where(
            has_gyro[:, None, None, None, None], weights * agreement[:, :, None], layer_weights
        )
        is_fixed = jnp.where(has_gyro, 0, is_fixed)
    weights = layer_weights

    frames = source_xy, vectors[:, 0], weights[:, 0], has_gyro
    score, (priors, layers) = lax.scan(_track_background, state.background_score, frames)
    if has_gyro is not None:
        # The gyro's agreement has already selected the cells of each fit.
        layers = jnp.where(has_gyro[:, None, None], 1, layers)
    fits = jax.vmap(jax.vmap(fit_background_field, (0, 0, None)))(
        vectors, weights * priors[:, None], layers
    )

    support = (weights * fits.membership[:, :, None]).mean(axis=(2, 3, 4))
    rms_px = jnp.sqrt((fits.coefficients**2).sum(axis=(2, 3), keepdims=True))
    is_noise = is_fixed[:, None, None, None] * (
        1 - apply_ramp(rms_px, _FIXED_CAMERA_NOISE_RANGE_PX)
    )
    motion = FittedMotion(fits.coefficients * (1 - is_noise), support, flows.match_fraction)
    cells = jnp.concatenate([flows.flow_xy, fits.residual_xy[:, 1], weights[:, 1]], axis=1)
    state = MotionState(pairs[-1], score, *gyro_state, still_history)
    return state, (motion, jnp.moveaxis(cells, 1, -1))


def fit_keyframe_flow(
    flow: PairFlow, cells: Cells, background_xy: Float[Array, "rows columns 2"]
) -> tuple[Float[Array, "terms 2"], Float[Array, ""]]:
    """Returns the coefficients and the support of a fit to the `flow` from a frame to a keyframe.

    Only those of the frame's `cells` count whose flow to the next frame is near `background_xy`.
    """
    flow_xy, _, weight_xy = jnp.split(jnp.moveaxis(cells, -1, 0), 3)
    squared = compute_squared_length(flow_xy - jnp.moveaxis(background_xy, -1, 0), weight_xy)
    membership = 1 / (1 + squared / _BACKGROUND_TOLERANCE_PX**2) ** 2
    weight_xy = jnp.minimum(flow.weight_xy, weight_xy) * membership[None]
    edge_prior = _compute_edge_priors(*membership.shape)[0]
    fit = fit_background_field(flow.flow_xy, weight_xy, jnp.asarray(edge_prior))
    return fit.coefficients, (weight_xy * fit.membership[None]).mean()


def _filter_pair(images: Float[Array, "2 h w"]) -> Float[Array, "2 h w"]:
    """Blurs both images where their fine detail cannot be matched, and amplifies low contrast.

    In fog or darkness that detail is noise. If one image has more motion blur, it lacks the detail.
    """
    lag = CELL_SIZE // 2
    samples = images[:, ::lag, ::lag]
    squared = (samples[0, 1:, 1:] - samples[0, :-1, :-1]) ** 2
    textured_fraction = (squared / (squared + _HALF_TEXTURE_DIFFERENCE**2)).mean()
    is_faint = 1 - apply_ramp(textured_fraction, _LOW_CONTRAST_RANGE)
    neighbours = images[:, 1::lag, ::lag], images[:, ::lag, 1::lag]
    detail = sum_terms([(x - samples) ** 2 for x in neighbours]).mean(axis=(1, 2)) + 1e-9
    is_unequal = apply_ramp(detail.max() / detail.min(), _DETAIL_RATIO_RANGE)
    blurred = jax.vmap(lambda x: blur_binomial(blur_binomial(x, stride=1), stride=1))(images)
    gain = 1 + is_faint * (_LOW_CONTRAST_GAIN - 1)
    return gain * (images + jnp.maximum(is_faint, is_unequal) * (blurred - images))


def _track_background(score: Array, frame: tuple) -> tuple[Array, tuple[Array, Array]]:
    """Returns the new background score, and the prior and initial membership for the fits."""
    source_xy, velocity, flow_weight_xy, has_gyro = frame
    score = _sample_cells(score, source_xy)
    # Weight cells by their score, so that new foreground cannot dominate the fit.
    priors = (_NEW_CELL_WEIGHT + score) * _compute_edge_priors(*score.shape[1:])
    weight = flow_weight_xy.sum(axis=0, keepdims=True)
    priors *= weight.sum() / ((weight * priors).sum(axis=(1, 2), keepdims=True) + 1e-9)
    priors = priors if has_gyro is None else jnp.where(has_gyro, _GYRO_RESIDUAL_WEIGHT, priors)
    weight_xy = flow_weight_xy * priors[:1]
    membership = select_dominant_layer(velocity, weight_xy, jnp.ones_like(score[0]))[None]
    confidence = jnp.minimum(jnp.maximum(*flow_weight_xy) / _FULL_CONFIDENCE_WEIGHT, 1)[None]
    # Persistent outliers gain a little. Otherwise a logo that was alone on a dark screen would
    # remain the background permanently.
    rate = jnp.where(score < _PERSISTENT_OUTLIER_SCORE, _OUTLIER_RISE_FACTOR, 1)
    outlier_score = score + rate * (_PERSISTENT_OUTLIER_SCORE - score)
    target = confidence * (membership + (1 - membership) * outlier_score)
    return score + _SCORE_RATE * (target - score), (priors[1:], membership[0])


def _update_gyro_agreement(
    state: tuple[Array, Array], frame: tuple[Array, Array, Array]
) -> tuple[tuple[Array, Array], Float[Array, "2 rows columns"]]:
    """Returns the new deviation and tolerance, and each cell's weight in the two fits."""
    (history, tolerance), (source_xy, vectors, weights) = state, frame
    history = _sample_cells(history, source_xy)
    weight = weights[:, 0] + weights[:, 1] + 1e-9

    current = jnp.log((vectors[:, 0] ** 2 + vectors[:, 1] ** 2) / _DEVIATION_UNIT_PX**2 + 1)
    # Subtract the background's own deviation, which is camera translation or gyro error.
    background = weight * _compute_agreement(history, tolerance) + 1e-12
    count = background.sum((1, 2), keepdims=True)
    confidence = count**2 / (count**2 + _MIN_AGREEING_CELLS**2)
    current = jnp.maximum(current - _compute_soft_minimum(current, background) * confidence, 0)
    deviation = (history + current) / 2
    # The limit keeps a subject from replacing a background that is briefly occluded or blurred.
    tolerance = jnp.minimum(
        _compute_soft_minimum(deviation, weight), tolerance + _MAX_TOLERANCE_RISE
    )
    velocity, acceleration = _compute_agreement(deviation, tolerance)
    # An object in uniform motion still shows the camera's acceleration.
    agreement = jnp.stack([velocity * acceleration, acceleration])
    return (history + _DEVIATION_RATE * (current - history), tolerance), agreement


def _compute_agreement(deviation: Array, tolerance: Array) -> Array:
    return 1 / (1 + jnp.exp(2 * (deviation - tolerance)) / 4) ** 2


def _compute_soft_minimum(logs: Array, weight: Array) -> Array:
    """Returns the log of the harmonic mean, which is near the minimum even if few cells have it."""
    sums = (x.sum((1, 2), keepdims=True) for x in (weight, weight * jnp.exp(-logs)))
    return jnp.subtract(*map(jnp.log, sums))


def _compute_edge_priors(rows: int, columns: int) -> Float[np.ndarray, "2 rows columns"]:
    """Returns weights for selecting the background layer, and for fitting it.

    Both favour the frame's edge, because the background is the layer that surrounds the others.
    """
    u, v = np.unstack(fields.compute_cell_centres(rows, columns), axis=-1)
    # Subjects often stand on the bottom edge, so that edge does not count in the selection.
    distances = np.maximum(np.abs(u), [-v, np.abs(v)])
    centre_weights, powers = np.transpose(_EDGE_PRIORS)[..., None, None]
    return (centre_weights + (1 - centre_weights) * distances**powers).astype(np.float32)


def _invert_flow(flow_xy: Float[Array, "2 rows columns"]) -> Float[Array, "2 rows columns"]:
    """Returns the position, in cells, that flows to each cell: two fixed-point iterations."""
    cell_xy = jnp.indices(flow_xy.shape[1:], jnp.float32)[::-1]
    return cell_xy - _sample_cells(flow_xy, cell_xy - flow_xy / CELL_SIZE) / CELL_SIZE


def _sample_cells(planes: Float[Array, "n rows columns"], xy: Array) -> Array:
    return jnp.moveaxis(sample_image(jnp.moveaxis(planes, 0, -1), xy[0], xy[1]), -1, 0)
