"""Scores of a smoothed lens path against the path that autofocus requested.

The paper's definitions were not available, so these are our own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float

_MAX_LAG_FRAMES = 45
_MIN_MOVE_DIOPTRES = 1e-4


class Scores(NamedTuple):
    """The field names are JSON keys. A percentage is NaN if its baseline is zero or unknown."""

    reduction: float
    """The reduction in travel, in percent."""
    move_reduction: float
    """The reduction in the number of frames with a move, in percent."""
    sharpness_change: float
    """In percent. It is positive if hunting blurs more than smoothing does."""
    error: float
    """The mean distance from the sharpest position, or from the requests if that is unknown."""
    lag_frames: float


def compute_travel(path: np.ndarray | Array) -> Any:  # noqa: ANN401
    """Returns the total variation along the last axis."""
    return abs(path[..., 1:] - path[..., :-1]).sum(axis=-1)


def compute_scores(
    requests: Float[np.ndarray, "clips t"],
    lens: Float[np.ndarray, "clips t"],
    best_positions: Float[np.ndarray, "clips t"] | None = None,
    sharpness: tuple[np.ndarray, np.ndarray] | None = None,
) -> Scores:
    """Sums over clips before dividing. `sharpness` is measured at `requests` and at `lens`."""
    paths = requests, lens
    move_masks = [np.abs(np.diff(path)) > _MIN_MOVE_DIOPTRES for path in paths]
    return Scores(
        reduction=-_compute_percent_change(*map(compute_travel, paths)),
        move_reduction=-_compute_percent_change(*move_masks),
        sharpness_change=_compute_percent_change(*sharpness) if sharpness else np.nan,
        error=float(np.abs(lens - (requests if best_positions is None else best_positions)).mean()),
        lag_frames=_estimate_lag(requests, lens),
    )


def find_pareto_front(scores_by_setting: Sequence[Scores]) -> list[Scores]:
    """Returns the scores that are Pareto-optimal in reduction and error, by rising reduction."""
    front: list[Scores] = []
    for scores in sorted(scores_by_setting, key=lambda s: (-s.reduction, s.error)):
        if not front or scores.error < front[-1].error:
            front.append(scores)
    return front[::-1]


def interpolate_error(scores_by_setting: Sequence[Scores], reduction: float) -> float:
    """Returns the Pareto front's error at `reduction`, or NaN if no setting reaches it."""
    front = find_pareto_front(scores_by_setting)
    reductions, errors = [s.reduction for s in front], [s.error for s in front]
    return float(np.interp(reduction, reductions, errors, right=np.nan))


def _compute_percent_change(before: np.ndarray, after: np.ndarray) -> float:
    return float(100 * (after.sum() / before.sum() - 1)) if before.sum() else np.nan


def _estimate_lag(requests: np.ndarray, lens: np.ndarray) -> float:
    """Returns the delay of `requests` that minimizes their squared difference from `lens`."""
    frame_count = requests.shape[-1]
    errors = [
        np.square(lens[..., lag:] - requests[..., : frame_count - lag]).mean()
        for lag in range(min(_MAX_LAG_FRAMES, frame_count // 2) + 1)
    ]
    return float(np.argmin(errors))
