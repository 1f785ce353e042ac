"""Groups a clip's frames into spans, and selects the frame pair that fills each span's time."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxcam.interpolation.cadence import recover_cadence
from jaxcam.interpolation.config import EXTRAPOLATION_TIME
from jaxcam.interpolation.timeline import Timeline
from jaxcam.io.video.clip import Frame, VideoFormat
from jaxcam.io.video.planes import get_bit_depth
from jaxcam.shots.cut_detection import PROBABLE_CUT, classify_transitions
from jaxcam.shots.thumbnails import Thumbnail, create_thumbnail

# No frame is synthesized across a gap that exceeds both limits.
_MAX_GAP_S, _MAX_GAP_FRAMES = 0.5, 2.5


class Neighbour(NamedTuple):
    frame: Frame
    t: float
    """The frame's true time, on the scale where the pair's frames are at 0 and 1."""


class Span(NamedTuple):
    """Times are in source ticks. True times differ from timestamps only in padded video."""

    frames: list[Frame]
    """A source frame, followed by its repeats."""
    ends_shot: bool
    time_range: tuple[Fraction, Fraction]
    """From the true time of that frame to that of the next distinct one."""
    overlapping_frames: list[Frame]
    """The source frames whose durations overlap `time_range`."""
    pair: tuple[Frame, Frame] | None = None
    """That frame and the next or, to extrapolate, the previous one and that frame. None holds."""
    pair_times: tuple[Fraction, Fraction] = Fraction(0), Fraction(1)
    """The true times of `pair`."""
    before: Neighbour | None = None
    """The distinct frame before `pair`, if the motion from it is continuous."""
    after: Neighbour | None = None
    """The distinct frame after `pair`, if the motion to it is continuous."""


class _Run(NamedTuple):
    frames: list[Frame]
    """A source frame, followed by its repeats."""
    time: Fraction
    """The true time of the first frame."""
    starts_shot: bool
    is_continuous: bool
    """Whether frames are interpolated between the previous run and this one."""


def split_into_spans(
    frames: Iterable[Frame], video: VideoFormat, *, can_extrapolate: bool
) -> Generator[Span]:
    """Yields spans that cover `frames`, reading a bounded number of frames ahead."""
    window: deque[_Run | None] = deque([None] * 4, maxlen=5)
    for run in chain(_group_runs(frames, video), [None] * 2):
        window.append(run)
        if window[2]:
            yield _create_span(list(window), can_extrapolate)


def plan_outputs(
    span: Span, origin: int, timeline: Timeline
) -> Iterator[tuple[Fraction, Frame, float | None]]:
    """Yields each output's source time, source frame, and t in the pair (None copies the frame)."""
    first, (a_time, b_time) = span.frames[0], span.pair_times
    for overlapping in span.overlapping_frames:
        frame = next((x for x in reversed(span.frames) if x.pts <= overlapping.pts), first)
        for time in timeline.generate_times(origin, overlapping, span.time_range):
            if span.pair is None:
                yield time, frame, None
            elif timeline.is_at_timestamp(time, span.time_range[0]):
                yield time, first, None
            else:
                t = float((time - a_time) / (b_time - a_time))
                yield time, frame, min(t, EXTRAPOLATION_TIME)


def _group_runs(frames: Iterable[Frame], video: VideoFormat) -> Iterator[_Run]:
    max_gap = max(_MAX_GAP_S, _MAX_GAP_FRAMES / video.rate) / video.tick_s
    nominal_duration = 1 / (video.rate * video.tick_s)
    white_level = 2 ** get_bit_depth(video.pixel_format) - 1
    # `itertools.tee` would keep dozens of frames alive after their use.
    pending: deque[Frame] = deque()

    def generate_thumbnails() -> Iterator[tuple[float, Thumbnail]]:
        for frame in frames:
            pending.append(frame)
            yield float(frame.pts), create_thumbnail(frame.planes[0], white_level)

    run = None
    for is_repeat, delay, cut_certainty in recover_cadence(
        classify_transitions(generate_thumbnails())
    ):
        frame = pending.popleft()
        if run is None:
            run = _Run([frame], Fraction(frame.pts), starts_shot=True, is_continuous=False)
        elif is_repeat:
            run.frames.append(frame)
        else:
            yield run
            previous, starts_shot = run.frames[0], cut_certainty >= PROBABLE_CUT
            # Times keep increasing where the delay drops, at the end of a cycle.
            earliest = run.time + min(nominal_duration, Fraction(frame.pts - previous.pts)) / 2
            time = max(frame.pts + delay * nominal_duration, earliest)
            is_held = frame.pts - previous.pts > max_gap or _has_equal_pixels(previous, frame)
            run = _Run([frame], time, starts_shot, not starts_shot and not is_held)
    if run:
        yield run


def _create_span(window: list[_Run | None], can_extrapolate: bool) -> Span:
    """Returns the span of the middle one of five runs."""
    _, previous, run, following, _ = window
    assert run is not None
    stop = Fraction(run.frames[-1].pts + run.frames[-1].duration)
    if following:
        stop += following.time - following.frames[0].pts
    overlapping_frames = [
        frame
        for nearby in filter(None, window)
        for frame in nearby.frames
        if frame.pts < stop and frame.pts + frame.duration > run.time
    ]
    ends_shot = not following or following.starts_shot
    span = Span(run.frames, ends_shot, (run.time, stop), overlapping_frames)
    if following and following.is_continuous:
        return _add_pair(span, *window[1:])
    if ends_shot and can_extrapolate and previous and run.is_continuous:
        # Repeats that outlast the previous interval mean that the motion has stopped.
        is_moving = stop - run.time <= 1.5 * (run.time - previous.time)
        return _add_pair(span, *window[:4]) if is_moving else span
    return span


def _add_pair(
    span: Span, before: _Run | None, a: _Run | None, b: _Run | None, after: _Run | None
) -> Span:
    assert a is not None
    assert b is not None

    def locate_neighbour(run: _Run) -> Neighbour:
        return Neighbour(run.frames[0], float((run.time - a.time) / (b.time - a.time)))

    return span._replace(
        pair=(a.frames[0], b.frames[0]),
        pair_times=(a.time, b.time),
        before=locate_neighbour(before) if before and a.is_continuous else None,
        after=locate_neighbour(after) if after and after.is_continuous else None,
    )


def _has_equal_pixels(a: Frame, b: Frame) -> bool:
    return all(map(np.array_equal, a.planes, b.planes))
