"""Arithmetic on SMPTE timecode labels."""

import re
from fractions import Fraction

_TIMECODE = re.compile(r"(\d+):(\d\d):(\d\d)([:;.])(\d+)")
_MAX_RATE = 120
_SECONDS_PER_DAY = 24 * 3600


def convert_timecode(
    timecode: str, source_rate: Fraction, rate: Fraction, elapsed_s: float
) -> str | None:
    """Returns the label, at `rate`, of the frame `elapsed_s` after `timecode` at `source_rate`.

    Only an integer multiple of the rate has a label for the same instant. Otherwise, or if
    `timecode` is malformed, the result is None.
    """
    match, ratio = _TIMECODE.fullmatch(timecode), rate / source_rate
    if not match or ratio.denominator != 1 or rate > _MAX_RATE:
        return None
    *time_fields, separator, frame_field = match.groups()
    hours, minutes, seconds = map(int, time_fields)
    fps = max(round(source_rate), 1)
    # Drop-frame timecode skips the first labels of each minute, except every tenth.
    skip_count = 2 * (fps // 30) if separator != ":" and fps % 30 == 0 else 0
    minutes += 60 * hours
    index = (60 * minutes + seconds) * fps + int(frame_field)
    index += round(elapsed_s * source_rate) - skip_count * (minutes - minutes // 10)

    block_count, remainder = divmod(index, 600 * fps - 9 * skip_count)
    skipping_minutes = 9 * block_count + max(remainder - skip_count, 0) // (60 * fps - skip_count)
    seconds, frames = divmod(index + skip_count * skipping_minutes, fps)
    minutes, seconds = divmod(seconds % _SECONDS_PER_DAY, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{separator}{frames * int(ratio):02}"
