"""Applies the shared cut detector to the pairs that the flow matches worse than a neighbour."""

# Most clips have no such pair, and the detector imports OpenCV.
__lazy_modules__ = ["jaxcam.shots.cut_detection", "jaxcam.shots.thumbnails"]

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import jax

from jaxcam.shots.cut_detection import CERTAIN_CUT, PROBABLE_CUT, detect_cuts
from jaxcam.shots.thumbnails import create_thumbnail
from jaxcam.stabilization.analysis import PairMotion

CONTEXT_PAIRS = 3
"""The pairs on either side of a candidate that the detector is given."""

_MIN_NEIGHBOUR_MATCH_FRACTION = 0.2
_MAX_MATCH_RATIO = 0.7


def mark_cuts(pairs: Iterable[PairMotion]) -> Iterator[PairMotion | None]:
    """Yields `pairs` without their thumbnails, and None instead of each certain cut.

    A probable cut loses its support instead. Its motion is then interpolated and the correction
    stays continuous, which is harmless whether or not it is a cut.
    """
    iterator = iter(pairs)
    window, index = list(islice(iterator, CONTEXT_PAIRS + 1)), 0
    while index < len(window):
        pair = window[index]._replace(thumbnails=None)
        neighbours = window[max(index - 1, 0) : index] + window[index + 1 : index + 2]
        fractions = [neighbour.match_fraction for neighbour in neighbours] or [1.0]
        is_trackable = [fraction > _MIN_NEIGHBOUR_MATCH_FRACTION for fraction in fractions]
        if any(is_trackable) and pair.match_fraction < _MAX_MATCH_RATIO * max(fractions):
            certainty = _compute_cut_certainty(window, index)
            # After a blackout or a covered lens, the same view may return.
            if certainty >= CERTAIN_CUT and all(is_trackable):
                pair = None
            elif certainty >= PROBABLE_CUT:
                pair = pair._replace(velocity_support=0.0, acceleration_support=0.0)
        yield pair
        window.extend(islice(iterator, 1))
        if index < CONTEXT_PAIRS:
            index += 1
        else:
            del window[0]


def _compute_cut_certainty(window: Sequence[PairMotion], index: int) -> float:
    firsts, seconds = zip(*jax.device_get([pair.thumbnails for pair in window]), strict=True)
    times_s = [window[0].time_s, *(pair.time_s + pair.interval_s for pair in window)]
    thumbnails = (create_thumbnail(batch[0], 255) for batch in (firsts[0], *seconds))
    return next(islice(detect_cuts(zip(times_s, thumbnails, strict=True)), index + 1, None))
