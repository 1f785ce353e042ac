"""Selects the tags of a source that are true of the output, and safe to share."""

import logging
from collections.abc import Mapping
from fractions import Fraction

from jaxcam.io.location import is_location_tag
from jaxcam.io.video.clip import Clip
from jaxcam.io.video.timecode import convert_timecode

_log = logging.getLogger(__name__)

# These describe the source's encoding or its companion files, so they are wrong for the output.
_SOURCE_ONLY_PREFIXES = (
    *("major_brand", "minor_version", "compatible_brands", "encoder", "vendor_id", "duration"),
    *("bps", "number_of_", "_statistics_", "com.apple.quicktime.live-photo"),
    *("com.apple.quicktime.content.identifier", "com.apple.quicktime.spatial"),
)
# The writer derives these from the frames of the video that it encodes.
FRAME_FORMAT_KEYS = "alpha_mode", "stereo_mode"
_RATE_KEYS = "com.android.capture.fps", "com.apple.quicktime.full-frame-rate-playback-intent"


class TagFilter:
    """Filters the tags of each part of `source`: its container, streams and chapters.

    Args:
        source: The clip whose file the tags come from.
        rate: The frame rate of the output.
        keep_location: Whether tags with a location are kept.
        retimed: Whether the output plays at another speed than the source.
    """

    def __init__(self, source: Clip, rate: Fraction, *, keep_location: bool, retimed: bool) -> None:
        self.keep_location = keep_location
        self.has_omitted_location = False
        self._source, self._retimed = source.container_path, retimed
        self._rates = source.format.rate, rate
        self._start_s = source.excerpt.start_s if source.excerpt else 0
        self._has_omitted_timecode = False

    def filter_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        is_rate_changed = self._retimed or self._rates[0] != self._rates[1]
        kept = {}
        for key, value in tags.items():
            name = key.lower()
            if name.startswith(_SOURCE_ONLY_PREFIXES) or (is_rate_changed and name in _RATE_KEYS):
                continue
            if not self.keep_location and is_location_tag(key, value):
                self.has_omitted_location = True
            elif name != "timecode" or not (is_rate_changed or self._start_s):
                kept[key] = value
            elif timecode := self._convert_timecode(value):
                kept[key] = timecode
        return kept

    def _convert_timecode(self, timecode: str) -> str | None:
        converted = convert_timecode(timecode, *self._rates, self._start_s)
        if converted and not self._retimed:
            return converted
        if not self._has_omitted_timecode:
            message = "%s: timecode %s has no equivalent at the new rate or speed, and is omitted"
            _log.warning(message, self._source, timecode)
        self._has_omitted_timecode = True
        return None
