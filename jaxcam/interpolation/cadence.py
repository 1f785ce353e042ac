"""Recovers the true frame times of video that was padded to a higher rate by repeating frames.

Padding repeats frames in a cycle, such as one in five for 24 to 30 fps. A hidden Markov model has a
state for each cycle and phase, and two for irregular repeats. Viterbi decoding with a fixed lag
carries the cycle through frames where codec noise hides a repeat, and follows a change of phase.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from jaxcam.shots.cut_detection import MAX_REPEATS, PROBABLE_CUT, Transition

_ORIGINAL_RATES = 10, 12, 15, 16, 18, 20, 24, 25, 30, 48, 50
_PADDED_RATES = 24, 25, 30, 50, 60
# The probability of a repeat in the states without a cycle: almost none, and hand-timed animation.
_IRREGULAR_PROBABILITIES = 0.003, 0.5
# The same where a cycle has a distinct frame, and a repeat. The first is below the irregular one,
# so that a cycle starts as early as the evidence allows.
_CYCLE_PROBABILITIES = 0.002, 0.99
# In nats. A lower cost finds cycles in the chance regularity of hand-timed animation.
_SWITCH_COST = 11.0
# Frames are decided this far behind the input. The longer lag applies while a repeat is pending.
_MIN_LAG, _MAX_LAG = MAX_REPEATS + 1, 24
# Below this peak difference in 8-bit levels, motion is indistinguishable from codec noise.
_MIN_MOTION_LEVELS = 4.0
# A frame's peak difference relative to the motion around it, and the probability of a repeat.
_DIFFERENCE_RATIOS, _REPEAT_PROBABILITIES = (0.3, 0.5, 0.75), (1.0, 0.5, 0.0)


class FrameTiming(NamedTuple):
    is_repeat: bool
    delay: Fraction
    """The frame's true time minus its timestamp, in frames. It is 0 for a repeat."""
    cut_certainty: float


class _Cycle(NamedTuple):
    """Shows `distinct_count` frames in every `length`, and starts `phase` frames into that."""

    distinct_count: int
    length: int
    phase: int

    def has_repeat(self, index: int) -> bool:
        return self._compute_remainder(index) >= self.distinct_count

    def compute_delay(self, index: int) -> Fraction:
        """Puts distinct frames on a uniform grid through the clip's first timestamp."""
        lead = self._compute_remainder(0) - self._compute_remainder(index)
        return Fraction(lead, self.distinct_count)

    def _compute_remainder(self, index: int) -> int:
        return (index + self.phase) * self.distinct_count % self.length


class _Observation(NamedTuple):
    transition: Transition
    repeat_probability: float | None
    """None in a static scene, which has no evidence."""


_RATIOS = {Fraction(low, high) for low in _ORIGINAL_RATES for high in _PADDED_RATES if low < high}
_CYCLES = [
    _Cycle(ratio.numerator, ratio.denominator, phase)
    # Ties go to the first state, and so to the shortest cycle.
    for ratio in sorted(_RATIOS, key=lambda ratio: (ratio.denominator, ratio))
    if ratio >= Fraction(1, MAX_REPEATS + 1)
    for phase in range(ratio.denominator)
]
_STATES = [*[None] * len(_IRREGULAR_PROBABILITIES), *_CYCLES]


def recover_cadence(transitions: Iterable[Transition]) -> Iterator[FrameTiming]:
    """Yields a result for each of `transitions`. Frames outside a cycle have no delay."""
    decoder = _CycleDecoder()
    pending: deque[_Observation] = deque()
    history: deque[_Observation] = deque(maxlen=_MAX_LAG)
    for observation in chain(_observe_repeats(transitions), [None]):
        if observation:
            pending.append(observation)
            decoder.add_frame(observation.repeat_probability)
        while pending and (observation is None or len(pending) > _select_lag(pending)):
            index = decoder.frame_count - len(pending)
            cycle = decoder.get_cycle(index)
            transition, repeat_probability = pending[0]
            is_repeat, delay = transition.is_repeat, Fraction(0)
            # With one distinct frame in a cycle, as on twos, the timestamps are already uniform.
            if cycle and cycle.distinct_count > 1 and repeat_probability is not None:
                nearby = [x.transition for x in (*history, *pending)]
                if _has_uniform_steps(nearby, cycle, index - len(history)):
                    is_repeat = cycle.has_repeat(index) and repeat_probability > 0
                    is_repeat &= transition.cut_certainty < PROBABLE_CUT
                    delay = Fraction(0) if is_repeat else cycle.compute_delay(index)
            yield FrameTiming(is_repeat, delay, transition.cut_certainty)
            history.append(pending.popleft())


class _CycleDecoder:
    """Keeps the most likely path into each state, over the last `_MAX_LAG + 1` frames."""

    def __init__(self) -> None:
        self.frame_count = 0
        self._cycles = _Cycle(*np.transpose(_CYCLES))
        self._scores = np.array([-_SWITCH_COST * bool(state) for state in _STATES])
        self._paths = np.zeros((len(_STATES), _MAX_LAG + 1), np.int16)

    def add_frame(self, repeat_probability: float | None) -> None:
        best = self._scores.argmax()
        self._scores -= self._scores[best]
        self._paths[self._scores < -_SWITCH_COST] = self._paths[best]
        self._scores = np.maximum(self._scores, -_SWITCH_COST)
        self._paths[:, self.frame_count % (_MAX_LAG + 1)] = np.arange(len(_STATES))
        if repeat_probability is not None:
            expected = np.take(_CYCLE_PROBABILITIES, self._cycles.has_repeat(self.frame_count))
            expected = np.concatenate([_IRREGULAR_PROBABILITIES, expected])
            agreement = expected * repeat_probability + (1 - expected) * (1 - repeat_probability)
            self._scores += np.log(agreement)
        self.frame_count += 1

    def get_cycle(self, index: int) -> _Cycle | None:
        return _STATES[self._paths[self._scores.argmax(), index % (_MAX_LAG + 1)]]


def _select_lag(pending: Iterable[_Observation]) -> int:
    has_repeat = any((x.repeat_probability or 0) > 0.5 for x in pending)
    return _MAX_LAG if has_repeat else _MIN_LAG


def _observe_repeats(transitions: Iterable[Transition]) -> Iterator[_Observation]:
    """Compares each frame's difference with the largest on each side of it."""
    radius = MAX_REPEATS
    window: deque[Transition | None] = deque([None] * radius, maxlen=2 * radius + 1)
    for newest in chain(transitions, [None] * radius):
        window.append(newest)
        if len(window) <= 2 * radius or not (transition := window[radius]):
            continue
        peaks = [x.pair.peak_difference if x and x.pair else None for x in window]
        sides = (
            [x for x in side if x is not None] for side in (peaks[:radius], peaks[radius + 1 :])
        )
        motion = min((max(side) for side in sides if side), default=0.0)
        probability = None
        if (peak := peaks[radius]) is not None and max(motion, peak) > _MIN_MOTION_LEVELS:
            ratio = peak / max(motion, peak)
            probability = float(np.interp(ratio, _DIFFERENCE_RATIOS, _REPEAT_PROBABILITIES))
        yield _Observation(transition, probability)


def _has_uniform_steps(transitions: Sequence[Transition], cycle: _Cycle, first_index: int) -> bool:
    """Tells padding from dropped frames, whose motion is proportional to the timestamps' steps."""
    distinct = [
        (index, transition.pair)
        for index, transition in enumerate(transitions, first_index)
        if transition.pair and not cycle.has_repeat(index)
    ]
    steps = [(stop - start, pair) for (start, _), (stop, pair) in pairwise(distinct)]
    # The exponent in motion = frames ** exponent is 0 for padding, and 1 for dropped frames.
    exponents = [
        math.log((a.match.distance + 1e-3) / (b.match.distance + 1e-3), a_frames / b_frames)
        for (a_frames, a), (b_frames, b) in pairwise(steps)
        if a_frames != b_frames
    ]
    return not exponents or bool(np.median(exponents) < 0.5)
