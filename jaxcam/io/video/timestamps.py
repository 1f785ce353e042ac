"""Repairs timestamps that are missing, duplicated or out of order. Valid ones are unchanged."""

from bisect import insort
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, pairwise

DUPLICATE_TOLERANCE_S = Fraction(1, 1000)
# Exceeds the reordering depth of encoders in practice.
_LOOKAHEAD = 6


def repair_timestamps(
    timestamps: Iterable[int | None], *, nominal_interval: int, min_interval: int
) -> Iterator[int]:
    """Yields one strictly increasing timestamp for each input, with a bounded lookahead.

    Args:
        timestamps: In decoder output order, with None for a missing one.
        nominal_interval: The expected ticks per frame.
        min_interval: Timestamps closer than this are duplicates.
    """
    window: list[int] = []
    last = None
    for timestamp in chain(
        _remove_discontinuities(timestamps, nominal_interval), [None] * _LOOKAHEAD
    ):
        if timestamp is not None:
            insort(window, timestamp)
        if len(window) > (0 if timestamp is None else _LOOKAHEAD):
            last = (
                window[0]
                if last is None
                else _choose_next_timestamp(last, window, nominal_interval, min_interval)
            )
            del window[0]
            yield last


def _choose_next_timestamp(
    last: int, window: list[int], nominal_interval: int, min_interval: int
) -> int:
    head = window[0]
    is_distinct = head >= last + min_interval
    if is_distinct and (len(window) == 1 or window[1] >= head + min_interval):
        return head
    # Frames with the same timestamp divide the time until the next distinct one.
    for duplicate_count, timestamp in enumerate(window):
        if (
            timestamp >= max(head, last) + min_interval
            and timestamp - last >= (duplicate_count + 1) * min_interval
        ):
            interval = (timestamp - last) // (duplicate_count + 1)
            return min(last + interval, head if is_distinct else last + nominal_interval)
    return head if is_distinct else last + nominal_interval


def _remove_discontinuities(
    timestamps: Iterable[int | None], nominal_interval: int
) -> Iterator[int]:
    """Fills in missing timestamps, interpolates isolated outliers, and offsets clock resets."""
    max_jump = (_LOOKAHEAD + 2) * nominal_interval
    offset, previous = 0, None
    for timestamp, following in pairwise(chain(timestamps, [None])):
        if previous is None:
            previous = timestamp or 0
        elif timestamp is None:
            previous += nominal_interval
        elif (
            abs(timestamp - previous) > max_jump
            and following
            and 0 < following - previous <= max_jump
        ):
            previous = (previous + following) // 2
        else:
            if timestamp < previous - max_jump:
                offset += previous + nominal_interval - timestamp
            previous = timestamp
        yield previous + offset
