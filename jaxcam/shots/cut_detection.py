"""Classifies each frame of a stream as continuous motion, a repeat or the start of a shot."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from jaxcam.shots.cut_scores import CONTEXT_PAIRS, score_cut
from jaxcam.shots.frame_pairs import NOISE_LEVELS, FramePair
from jaxcam.shots.thumbnails import Thumbnail

PROBABLE_CUT = 0.5
"""From this certainty on, a pair's motion is not continuous."""
CERTAIN_CUT = 0.9
"""From this certainty on, a pair's frames are unrelated."""
MAX_REPEATS = 4
"""More consecutive repeats are a pause."""
LOOKAHEAD_FRAMES = (CONTEXT_PAIRS + 1) * (MAX_REPEATS + 1)
"""The most frames that are read after a frame before its result is yielded."""

# A repeat differs only by codec noise, which is far smaller than the motion around it.
_REPEAT_LEVELS, _REPEAT_RATIO = 16.0, 0.18


class Transition(NamedTuple):
    """How a frame follows the previous one."""

    pair: FramePair | None
    """None for a clip's first frame."""
    is_repeat: bool
    """Whether the frame repeats the previous one during motion. A static scene has no repeats."""
    cut_certainty: float
    """From 0 to 1. It is a score with the thresholds above, and not a probability."""


def detect_cuts(thumbnails: Iterable[tuple[float, Thumbnail]]) -> Iterator[float]:
    """Yields each frame's `Transition.cut_certainty`."""
    return (transition.cut_certainty for transition in classify_transitions(thumbnails))


def classify_transitions(thumbnails: Iterable[tuple[float, Thumbnail]]) -> Iterator[Transition]:
    """Yields a result for each of `thumbnails`, whose times increase and may have any unit."""
    before: deque[FramePair] = deque(maxlen=CONTEXT_PAIRS)
    runs, window = _group_repeats(_generate_pairs(thumbnails)), []
    while window := [*window, *islice(runs, CONTEXT_PAIRS + 1 - len(window))]:
        pair, *repeats = window.pop(0)
        after = [run[0] for run in window if run[0]]
        yield Transition(pair, False, score_cut(list(before), pair, after) if pair else 0.0)
        yield from (Transition(repeated, True, 0.0) for repeated in repeats)
        if pair:
            before.appendleft(pair)


def _generate_pairs(thumbnails: Iterable[tuple[float, Thumbnail]]) -> Iterator[FramePair | None]:
    previous_time, previous = 0.0, None
    for time, thumbnail in thumbnails:
        yield None if previous is None else FramePair(previous, thumbnail, time - previous_time)
        previous_time, previous = time, thumbnail


def _group_repeats(pairs: Iterator[FramePair | None]) -> Iterator[list[FramePair | None]]:
    """Yields the pair that ends at each distinct frame, followed by the pairs that repeat it."""
    window: list[FramePair | None] = []
    while window := [*window, *islice(pairs, MAX_REPEATS + 2 - len(window))]:
        count = 1 + _count_repeats(window)
        run, window = window[:count], window[count:]
        if window and window[0]:
            window[0].interval += sum(repeated.interval for repeated in run[1:] if repeated)
        yield run


def _count_repeats(pairs: Sequence[FramePair | None]) -> int:
    """Counts the first frame's repeats. Without motion on both sides, they are a pause instead."""
    incoming, *following = pairs
    for count in range(1, min(len(following), MAX_REPEATS) + 1):
        neighbours = filter(None, (incoming, *following[count : count + 1]))
        motion = min((neighbour.peak_difference for neighbour in neighbours), default=0.0)
        threshold = min(_REPEAT_LEVELS, _REPEAT_RATIO * (motion - NOISE_LEVELS))
        if all(pair.peak_difference < threshold for pair in filter(None, following[:count])):
            return count
    return 0
