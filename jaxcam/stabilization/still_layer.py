"""Weights the cells that stand still in the frame while others move.

Those are either the background of a fixed camera, or a burned-in overlay such as a caption. A
background holds two edges of the frame, or one edge and a large area. Behind an overlay, the moving
layer reaches opposite edges and shakes as a whole. If neither holds, no weight changes.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.stabilization.background_fit import compute_squared_length

_STILL_SPEED_PX = 0.1
_MOVING_SPEED_PX = 0.3
# A cell's vote saturates above this weight, so that area counts and contrast does not.
_HALF_VOTE_WEIGHT = 0.02
# A frame's evidence saturates above this fraction of moving cells.
_HALF_EVIDENCE_FRACTION = 0.03
_DECAY_PER_FRAME = 0.85
_EDGE_CELLS = 2
_MIN_WEIGHT_FACTOR = 1e-3
# Shares are relative to at least this fraction of a region, so that a logo on sky has a low one.
_MIN_EDGE_VOTES, _MIN_FRAME_VOTES = 0.25, 0.6
_ACCELERATION_NOISE_PX = 0.03

# Over each of these ranges, a condition goes from false to true.
_MATCH_FRACTION_RANGE = (0.05, 0.2)
_STILL_TIME_RANGE = (0.6, 0.85)
_BACKGROUND_EDGE_RANGE = (0.45, 0.6)
_BACKGROUND_AREA_RANGE = (0.24, 0.32)
_MOVING_EDGE_RANGE = (0.1, 0.25)
_COHERENCE_RANGE = (0.15, 0.35)


class StillHistory(NamedTuple):
    """Exponentially decaying sums over frames, at fixed positions in the frame."""

    votes: Float[Array, "*clips 4 rows columns"]
    """For standing still, in total, in total from corners only, and a constant's sum."""
    shake: Float[Array, "*clips 2"]
    """The moving cells' squared mean acceleration, and their mean squared acceleration."""


def compute_layer_weights(
    history: StillHistory,
    vectors: Float[Array, "pairs 2 2 rows columns"],
    weights: Float[Array, "pairs 2 2 rows columns"],
    match_fraction: Float[Array, "pairs"],
) -> tuple[StillHistory, Float[Array, "pairs rows columns"], Float[Array, "pairs"]]:
    """Returns the new history, a factor for each cell's weight, and whether the camera is fixed.

    The axes of `vectors` and `weights` are [pair, velocity or acceleration, component, ...].
    """
    history_by_pair = _accumulate_evidence(history, vectors, weights, match_fraction)
    still_votes, votes, corner_votes, max_votes = jnp.unstack(history_by_pair.votes, axis=1)
    is_still = apply_ramp(still_votes / (votes + 1e-6), _STILL_TIME_RANGE)

    # An edge, such as that of a letterbox bar, shows only one component, so only corners vote here.
    coverage = corner_votes / (max_votes + 1e-6)
    layers = jnp.stack([coverage * is_still, coverage * (1 - is_still)])
    regions = _build_region_masks(*is_still.shape[1:])
    areas = jnp.einsum("lprc,krc->lkp", layers, regions, precision="highest")
    min_votes = np.array([*[_MIN_EDGE_VOTES] * 4, _MIN_FRAME_VOTES], np.float32)[:, None]
    still, moving = areas / jnp.maximum(areas[0] + areas[1], min_votes)[None]

    # Banners at the top and bottom are common, so those edges count as one.
    left, right, horizontal = still[0], still[1], jnp.maximum(still[2], still[3])
    second_edge = jnp.clip(horizontal, jnp.minimum(left, right), jnp.maximum(left, right))
    # Captions can be large, but are near the bottom.
    is_large = apply_ramp(still[4], _BACKGROUND_AREA_RANGE) * apply_ramp(
        still[:3].max(axis=0), _BACKGROUND_EDGE_RANGE
    )
    is_background = jnp.maximum(apply_ramp(second_edge, _BACKGROUND_EDGE_RANGE), is_large)
    span = jnp.maximum(jnp.minimum(moving[0], moving[1]), jnp.minimum(moving[2], moving[3]))
    coherence = history_by_pair.shake[:, 0] / (history_by_pair.shake[:, 1] + 1e-9)
    is_overlay = (
        (1 - is_background)
        * apply_ramp(span, _MOVING_EDGE_RANGE)
        * apply_ramp(coherence, _COHERENCE_RANGE)
    )
    # The flow of an overlay's neighbours is a mixture of both layers.
    near_still = lax.reduce_window(is_still, -jnp.inf, lax.max, (1, 3, 3), (1, 1, 1), "same")
    is_excluded = (
        is_background[:, None, None] * (1 - is_still) + is_overlay[:, None, None] * near_still
    )
    last_history = StillHistory._make(sums[-1] for sums in history_by_pair)
    return last_history, _MIN_WEIGHT_FACTOR**is_excluded, is_background


def _accumulate_evidence(
    history: StillHistory, vectors: Array, weights: Array, match_fraction: Array
) -> StillHistory:
    """Returns the history after each pair. A pair in which nothing moves adds no evidence."""
    weight_xy, acceleration = weights[:, 0], vectors[:, 1]
    squared_speed = compute_squared_length(vectors[:, 0], weight_xy)
    is_still = 1 / (1 + (squared_speed / _STILL_SPEED_PX**2) ** 2)
    vote, corner_vote = (
        weight / (weight + _HALF_VOTE_WEIGHT) for weight in (weight_xy.max(1), weight_xy.min(1))
    )
    is_moving = 1 - 1 / (1 + (squared_speed / _MOVING_SPEED_PX**2) ** 2)
    moving_fraction = (vote * is_moving).mean(axis=(1, 2))
    evidence = moving_fraction**2 / (moving_fraction**2 + _HALF_EVIDENCE_FRACTION**2)
    votes = jnp.stack([vote * is_still, vote, corner_vote, jnp.ones_like(vote)], axis=1)

    moving_weight = weights[:, 1] * is_moving[:, None]
    total, first, second = (
        x.sum(axis=(2, 3))
        for x in (moving_weight, moving_weight * acceleration, moving_weight * acceleration**2)
    )
    noise = total * _ACCELERATION_NOISE_PX**2
    shake = jnp.stack([first**2 / (total + 1e-9), second + noise], axis=1).sum(axis=2)

    # An unmatched pair, such as at a cut, clears the history.
    retention = jnp.maximum(apply_ramp(match_fraction, _MATCH_FRACTION_RANGE), 1e-3)
    log_decay = jnp.cumsum(jnp.pad(jnp.log(_DECAY_PER_FRAME * retention), (1, 0)))
    decay = jnp.tril(jnp.exp(jnp.minimum(log_decay[:, None] - log_decay[None], 0)))[1:]
    terms = (evidence * retention)[:, None, None, None] * votes, retention[:, None] * shake
    return StillHistory._make(
        jnp.tensordot(decay, jnp.concatenate([previous[None], term]), 1, precision="highest")
        for previous, term in zip(history, terms, strict=True)
    )


def _build_region_masks(rows: int, columns: int) -> Float[np.ndarray, "5 rows columns"]:
    """Returns averaging weights for the left, right, top and bottom edge, and the whole frame."""
    y, x = np.indices((rows, columns))
    distances = np.stack([x, columns - 1 - x, y, rows - 1 - y, 0 * x])
    masks = (distances < _EDGE_CELLS).astype(np.float32)
    return masks / masks.sum(axis=(1, 2), keepdims=True)


def apply_ramp(values: Array, limits: tuple[float, float]) -> Array:
    """Returns 0 below `limits`, rising linearly to 1 above them."""
    return jnp.clip((values - limits[0]) / (limits[1] - limits[0]), 0, 1)
