"""Maps output frames to their timestamps and to the source times that they show."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from jaxcam.errors import JaxcamError
from jaxcam.io.video.clip import Frame, VideoFormat

_MIN_RATE, _MAX_RATE = 0.01, 1000
_MAX_FACTOR = 100
# Matroska and WebM round timestamps to milliseconds.
_TIME_TOLERANCE_S = Fraction(1, 1000)
# Some MP4 fields hold tick counts in 32 bits.
_FALLBACK_TICKS_PER_S, _MAX_TICKS_PER_S = 90_000, 1_000_000

Rate = float | Fraction | str


@dataclass(frozen=True)
class Retiming:
    """The requested change of timing. `factor` applies only if `rate` is None."""

    factor: Fraction
    rate: Fraction | None
    slowdown: Fraction


def parse_retiming(factor: float | None, fps: Rate | None, slow: float | None) -> Retiming:
    if factor is not None and fps is not None:
        raise JaxcamError(f"factor={factor} and fps={fps} are mutually exclusive")
    if factor is None:
        factor = 2 if slow is None else 1
    return Retiming(
        _parse_factor("factor", factor),
        None if fps is None else parse_frame_rate(fps),
        _parse_factor("slow", 1 if slow is None else slow),
    )


def parse_frame_rate(fps: Rate) -> Fraction:
    """Accepts numbers and ratios such as "60000/1001". Rounded NTSC rates become exact."""
    numerator, slash, denominator = str(fps).partition("/")
    try:
        value = float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not _MIN_RATE <= value <= _MAX_RATE:
        raise JaxcamError(
            f"fps must be from {_MIN_RATE} to {_MAX_RATE}, such as 60 or 60000/1001, got {fps}"
        )
    ntsc = Fraction(6000 * round(value / 6), 1001)
    return ntsc if abs(value - ntsc) < 0.005 else Fraction(value).limit_denominator(1001)


def _parse_factor(name: str, value: float) -> Fraction:
    if not 1 <= value <= _MAX_FACTOR:
        raise JaxcamError(f"{name} must be from 1 to {_MAX_FACTOR}, got {float(value):g}")
    return Fraction(float(value)).limit_denominator(1000)


class Timeline:
    """The output's timing. Source times are in source ticks, and `origin` is the first pts.

    An integer factor subdivides each source frame's duration, which keeps every source frame even
    at a variable rate. Any other retiming samples a uniform grid that starts at `origin`.
    """

    def __init__(self, source: VideoFormat, retiming: Retiming) -> None:
        rate = retiming.rate or source.rate * retiming.factor
        if rate > _MAX_RATE:
            raise JaxcamError(f"the output rate of {float(rate):g} fps exceeds {_MAX_RATE}")
        self.frame_count_ratio = retiming.slowdown * rate / source.rate
        self._subdivides = retiming.rate is None and self.frame_count_ratio.denominator == 1
        if self._subdivides:
            nominal_duration = max(round(1 / (source.rate * source.tick_s)), 1)
            tick_s = source.tick_s / (nominal_duration / retiming.factor).denominator
        else:
            tick_s = _select_tick(rate, source.tick_s)
        self.format = replace(source, rate=rate, tick_s=tick_s)
        self._slowdown, self._tick_ratio = retiming.slowdown, source.tick_s / tick_s
        self._step = 1 / (rate * retiming.slowdown * source.tick_s)
        self._tolerance = min(_TIME_TOLERANCE_S / source.tick_s, self._step / 4)

    def generate_times(
        self, origin: int, frame: Frame, time_range: tuple[Fraction, Fraction]
    ) -> Iterator[Fraction]:
        """Yields the outputs' source times within both `frame` and the half-open `time_range`."""
        start, stop = max(frame.pts, time_range[0]), min(frame.pts + frame.duration, time_range[1])
        if self._subdivides:
            count = int(self.frame_count_ratio)
            times = (frame.pts + Fraction(frame.duration * index, count) for index in range(count))
            yield from (time for time in times if start <= time < stop)
            return
        first, end = (self._count_steps(time - origin) for time in (start, stop))
        yield from (origin + index * self._step for index in range(first, end))

    def is_at_timestamp(self, time: Fraction, pts: Fraction | int) -> bool:
        return time == pts if self._subdivides else abs(time - pts) <= self._tolerance

    def to_output_pts(self, origin: int, time: Fraction | int) -> int:
        elapsed = (time - origin) * self._slowdown
        return round(origin * self._tick_ratio) + round(elapsed * self._tick_ratio)

    def _count_steps(self, ticks: Fraction | int) -> int:
        # The first source frame is output however short it is.
        return max(math.ceil((ticks - self._tolerance) / self._step), int(ticks > 0))


def _select_tick(rate: Fraction, source_tick_s: Fraction) -> Fraction:
    """Returns a tick that divides the frame duration and, if possible, the source's tick."""
    ticks_per_s = math.lcm(rate.numerator, source_tick_s.denominator)
    if ticks_per_s <= _MAX_TICKS_PER_S:
        return Fraction(1, ticks_per_s)
    return Fraction(1, rate.numerator * math.ceil(_FALLBACK_TICKS_PER_S / rate.numerator))
