"""Recognizes a recorded location in metadata, and reports its omission."""

import logging
import re
from pathlib import Path

_log = logging.getLogger(__name__)

_LOCATION_KEY = re.compile(
    r"(?<![a-z])(location|loci|gps|geo|xyz|(lat|long?|alt|city|country)(?![a-z]))"
    r"|6709|latitude|longitude|altitude|coordinate",
    re.IGNORECASE,
)
_LOCATION_TEXT = re.compile(
    # ISO 6709, decimal degrees as a pair, degrees and minutes, and NMEA.
    r"[+-]\d{2,6}\.\d+[+-]\d{3,7}\.\d+"
    r"|\d\.\d{4,}°? ?[NS]?[,;] ?[+-]?\d{1,3}\.\d{4,}"
    r"|\d(°| deg) ?\d+['\u2032]|\$G[PN](RMC|GGA)"
    # XMP, and the subtitles of drones and dashcams.
    r"|GPS(Lat|Long|Coord)|(lat|long?)itude\W{0,3}[+-]?\d|GPS ?[(:] ?[+-]?\d"
    r"|photoshop:(City|State|Country)|Iptc4xmp\w+:Location",
    re.IGNORECASE,
)


def contains_location(text: str) -> bool:
    """Returns whether free text, such as a comment, a subtitle or XMP, has coordinates."""
    return bool(_LOCATION_TEXT.search(text))


def is_location_tag(key: str, value: str) -> bool:
    return bool(_LOCATION_KEY.search(key)) or contains_location(value)


def warn_location_omitted(source: Path) -> None:
    _log.warning(
        "%s records a location, which is omitted; use --keep-location (keep_location=True) to "
        "keep it",
        source,
    )
