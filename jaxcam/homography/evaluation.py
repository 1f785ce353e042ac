"""Scores homography estimators, beside the identity and OpenCV's feature matching."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcam.homography.evaluation_pairs import EvaluationPair, open_evaluation_set
from jaxcam.homography.features import match_images
from jaxcam.homography.greyscale import convert_to_grey
from jaxcam.homography.metrics import compute_mask_iou
from jaxcam.homography.result import MIN_CONFIDENCE, Alignment, Matrix
from jaxcam.io.progress import create_progress_bar
from jaxcam.io.video.clip import ReadOptions

Estimator = Callable[[np.ndarray, np.ndarray], Alignment]


class Scores(NamedTuple):
    """Errors are in pixels. The field names are JSON keys."""

    groups: dict[str, float]
    mean: float
    """The unweighted mean of the groups' means, as is reported for CA-Unsupervised."""
    median: float
    """Of all pairs."""
    milliseconds: float
    """The median time for a pair."""
    given_up: int
    """The number of pairs with a low confidence, or with no matrix and scored as the identity."""
    mask_iou: float | None


class Evaluation(NamedTuple):
    layout: str
    pair_count: int
    scores: dict[str, Scores]
    """The baselines first, then the estimators."""


class _Estimate(NamedTuple):
    matrix: Matrix
    is_trusted: bool
    mask: np.ndarray | None = None


class _Measurement(NamedTuple):
    group: str
    error: float
    seconds: float
    is_trusted: bool
    mask_iou: float | None


_Method = Callable[[np.ndarray, np.ndarray], _Estimate]


def evaluate_estimators(
    path: Path | None,
    estimators: Mapping[str, Estimator],
    *,
    max_pair_count: int | None = None,
    read_options: ReadOptions | None = None,
) -> Evaluation:
    """Scores `estimators` on the pairs that `open_evaluation_set` finds at `path`."""
    layout, pair_count, pairs = open_evaluation_set(path, max_pair_count, read_options)
    methods: dict[str, _Method] = {
        "identity": _estimate_identity,
        "SIFT + MAGSAC": _estimate_by_sift,
    }
    methods |= {name: partial(_run_estimator, estimate) for name, estimate in estimators.items()}
    measurements = {name: [] for name in methods}
    for pair in create_progress_bar(pair_count, "pair", iterable=pairs):
        for name, method in methods.items():
            if not measurements[name]:
                # An untimed call, which loads and compiles.
                method(pair.a, pair.b)
            measurements[name].append(_measure_method(method, pair))
    scores = {name: _summarize_measurements(rows) for name, rows in measurements.items()}
    return Evaluation(layout, pair_count, scores)


def _estimate_identity(a: np.ndarray, b: np.ndarray) -> _Estimate:
    # A mask of all ones is the baseline for the mask's IoU.
    return _Estimate(np.eye(3), True, np.broadcast_to(1.0, a.shape[:2]))


def _estimate_by_sift(a: np.ndarray, b: np.ndarray) -> _Estimate:
    matrix = match_images(convert_to_grey(a), convert_to_grey(b))
    return _Estimate(np.eye(3), False) if matrix is None else _Estimate(matrix, True)


def _run_estimator(estimate: Estimator, a: np.ndarray, b: np.ndarray) -> _Estimate:
    alignment = estimate(a, b)
    return _Estimate(alignment.matrix, bool(alignment.confidence >= MIN_CONFIDENCE), alignment.mask)


def _measure_method(method: _Method, pair: EvaluationPair) -> _Measurement:
    start = time.perf_counter()
    matrix, is_trusted, mask = method(pair.a, pair.b)
    seconds = time.perf_counter() - start
    iou = (
        None if mask is None or pair.plane_mask is None else compute_mask_iou(mask, pair.plane_mask)
    )
    return _Measurement(pair.group, pair.compute_error(matrix), seconds, is_trusted, iou)


def _summarize_measurements(rows: Sequence[_Measurement]) -> Scores:
    groups = {
        group: float(np.mean([row.error for row in rows if row.group == group]))
        for group in dict.fromkeys(row.group for row in rows)
    }
    ious = [row.mask_iou for row in rows if row.mask_iou is not None]
    return Scores(
        groups,
        mean=float(np.mean(list(groups.values()))),
        median=float(np.median([row.error for row in rows])),
        milliseconds=1000 * float(np.median([row.seconds for row in rows])),
        given_up=sum(not row.is_trusted for row in rows),
        mask_iou=float(np.mean(ious)) if ious else None,
    )
