"""Scores one frame pair as a cut, against the motion before and after it."""

from collections.abc import Sequence
from itertools import islice, product

import cv2
import numpy as np

from jaxcam.shots.frame_pairs import FramePair, Match

CONTEXT_PAIRS = 3
"""The number of pairs that `score_cut` reads on each side, and the longest flash in frames."""

# The pairs on each side that show what continuous motion looks like.
_BASELINE_PAIRS = 2
_MAX_UNCERTAIN_SCORE = 0.85
_UNRELATED_MISMATCH = 0.45
# Below this fraction of the frame's standard deviation, a difference still grows with motion.
_SATURATED_DIFFERENCE = 0.5
# The noise in a pair's difference, mismatch, residual and unmatched area.
_MEASURE_FLOORS = np.array([0.2, 0.02, 0.05, 0.004])
_MAX_OVERLAY_AREA = 0.2
_MOTION_LEVELS = 2
_MAX_COARSE_FRACTION = 0.3
# In thumbnail pixels. Without it, any small jolt of a fixed camera would be a jump.
_MIN_BASELINE_DISTANCE = 1.2
_MIN_FLASH_LEVELS = 6
_MAX_BLANK_STD, _MAX_BLANK_MEAN, _MIN_BLANK_STEP_LEVELS = 2, 225, 16


def score_cut(before: Sequence[FramePair], pair: FramePair, after: Sequence[FramePair]) -> float:
    """Returns the certainty of a cut in `pair`. `before` and `after` start next to it."""
    neighbours = [*before[:_BASELINE_PAIRS], *after[:_BASELINE_PAIRS]]
    if not _is_candidate(pair, neighbours):
        return 0.0
    score = _score_against_neighbours(pair, before, after)
    if score < _MAX_UNCERTAIN_SCORE and pair.match.mismatch > _UNRELATED_MISMATCH:
        # The two cuts around a shot of one or two frames hide each other.
        other = max(neighbours, key=lambda neighbour: neighbour.match.mismatch, default=None)
        if other and other.match.mismatch > _UNRELATED_MISMATCH:
            sides = ([x for x in side if x is not other] for side in (before, after))
            score = min(_score_against_neighbours(pair, *sides), _MAX_UNCERTAIN_SCORE)
    if score and _differs_only_in_detail(pair):
        # A fence in front of a scene defeats the flow at some phases only. A cut separates every
        # earlier frame from every later one.
        firsts = [pair.first, *(x.first for x in before[:_BASELINE_PAIRS])]
        seconds = [pair.second, *(x.second for x in after[:_BASELINE_PAIRS])]
        for first, second in islice(product(firsts, seconds), 1, None):
            wider = FramePair(first, second, pair.interval)
            score = score and min(score, _score_against_neighbours(wider, before, after))
    return 0.0 if score and _is_flash(before, pair, after) else score


def _is_candidate(pair: FramePair, neighbours: Sequence[FramePair]) -> bool:
    """Rejects most pairs without optical flow: a cut differs more than continuous motion does."""
    largest = max((neighbour.difference for neighbour in neighbours), default=0.0)
    if pair.difference > 1.1 * largest + _MEASURE_FLOORS[0] / 2:
        return True
    return pair.difference > _SATURATED_DIFFERENCE * cv2.meanStdDev(pair.first)[1].item()


def _differs_only_in_detail(pair: FramePair) -> bool:
    first, second = (cv2.GaussianBlur(x, (0, 0), 4) for x in (pair.first, pair.second))
    return cv2.mean(cv2.absdiff(first, second))[0] < _MAX_COARSE_FRACTION * pair.difference


def _score_against_neighbours(
    pair: FramePair, before: Sequence[FramePair], after: Sequence[FramePair]
) -> float:
    neighbours = [*before[:_BASELINE_PAIRS], *after[:_BASELINE_PAIRS]]

    def score_match(match: Match) -> float:
        score = _score_unrelated_frames(match, neighbours)
        # With one side unknown, a jump is indistinguishable from motion that starts or stops.
        return max(score, _score_jump(pair, match, neighbours)) if before and after else score

    score = score_match(pair.match)
    if score > 0:
        shifts_xy = [neighbour.match.shift_xy for neighbour in (*before[:1], *after[:1])]
        score = score_match(pair.search_match(shifts_xy))
    return max(score, _score_blank_frame(pair, neighbours))


def _score_unrelated_frames(match: Match, neighbours: Sequence[FramePair]) -> float:
    """Blur and spray can also defeat the flow, but they do so over several pairs."""
    score = np.interp(match.mismatch, (0.32, 0.46), (0, 1))
    if not score:
        return 0.0
    baseline = max((neighbour.match.mismatch for neighbour in neighbours), default=0.0)
    ratio = match.mismatch / (baseline + _MEASURE_FLOORS[1])
    return float(min(score, np.interp(ratio, (1.1, 1.9), (0, 1))))


def _score_jump(pair: FramePair, match: Match, neighbours: Sequence[FramePair]) -> float:
    """Scores a skip of time within one scene, where the background may still match."""

    def collect_measures(pair: FramePair, match: Match) -> np.ndarray:
        measures = pair.difference, match.mismatch, match.residual, match.unmatched_area
        return measures + _MEASURE_FLOORS

    baseline = np.max([collect_measures(x, x.match) for x in neighbours], axis=0)
    change_ratio = np.exp(np.log(collect_measures(pair, match) / baseline).mean())
    # Dropped frames leave a longer interval, in which more change is expected.
    interval_ratio = max(pair.interval / max(x.interval for x in neighbours), 1)
    scores = 0, 0.5, _MAX_UNCERTAIN_SCORE
    subject_score = np.interp(change_ratio / interval_ratio, (1.5, 2, 4), scores)
    if subject_score and match.unmatched_area < _MAX_OVERLAY_AREA:
        subject_score *= not _has_continuous_motion(pair, neighbours)
    distance = max(_MIN_BASELINE_DISTANCE, *(x.match.distance for x in neighbours))
    camera_score = np.interp(match.distance / distance / interval_ratio, (2.5, 3.5, 8), scores)
    return float(max(subject_score, camera_score))


def _has_continuous_motion(pair: FramePair, neighbours: Sequence[FramePair]) -> bool:
    """Whether what moves in `neighbours` keeps its speed in `pair`, as when a caption appears."""
    change, *changes = (
        cv2.boxFilter(x.difference_map, cv2.CV_32F, (9, 9)) for x in (pair, *neighbours)
    )
    baseline = np.max(changes, axis=0)
    is_moving = baseline > _MOTION_LEVELS
    return bool(is_moving.any() and np.median(change[is_moving] / baseline[is_moving]) < 1.1)


def _score_blank_frame(pair: FramePair, neighbours: Sequence[FramePair]) -> float:
    """Scores a step to or from a frame without detail. A white frame is overexposure instead."""
    baseline = max((neighbour.difference for neighbour in neighbours), default=0.0)
    if pair.difference < max(_MIN_BLANK_STEP_LEVELS, 3 * baseline):
        return 0.0
    statistics = map(cv2.meanStdDev, (pair.first, pair.second))
    is_blank = any(mean < _MAX_BLANK_MEAN and std < _MAX_BLANK_STD for mean, std in statistics)
    return float(is_blank)


def _is_flash(before: Sequence[FramePair], pair: FramePair, after: Sequence[FramePair]) -> bool:
    """Whether `pair` starts or ends a few brighter frames, on both sides of which is one scene."""
    frames = [pair.first, pair.second, *(x.second for x in after)]
    if pair.first.mean() > pair.second.mean():
        frames = [pair.second, pair.first, *(x.first for x in before)]
    means = [frame.mean() for frame in frames]
    return any(
        min(means[1:stop]) > max(means[0], means[stop]) + _MIN_FLASH_LEVELS
        and FramePair(frames[0], frames[stop], 1.0).search_match(()).mismatch < _UNRELATED_MISMATCH
        for stop in range(2, len(frames))
    )
