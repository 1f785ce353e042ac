"""The types that describe a video, independent of its source and destination."""

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcam.errors import JaxcamError

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".tod", ".mod", ".mpg", ".mpeg", ".m2v", ".vob"),
    *(".mxf", ".wmv", ".asf", ".flv", ".ogv", ".dv", ".rm", ".rmvb", ".nut", ".ivf", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg"),
)
"""For finding videos in a directory. An explicit path can have any suffix."""

_UNSPECIFIED = 2

PlaneGeometry = tuple[tuple[int, int], tuple[float, float]]
"""A plane's sample spacing and the position of its first sample, as (x, y) in luma pixels."""
FULL_PLANE: PlaneGeometry = (1, 1), (0.0, 0.0)


class Frame(NamedTuple):
    """`[H, W]` planes, uint8 or uint16, without display rotation. Times are in ticks."""

    planes: tuple[np.ndarray, ...]
    pts: int
    duration: int


class DataPacket(NamedTuple):
    """A packet of a timed metadata track. `start_s` is relative to the first video frame."""

    start_s: float
    duration_s: float
    data: bytes


class Colour(NamedTuple):
    """FFmpeg's enumerations, under the names that its frames and codecs use."""

    color_range: int = 0
    colorspace: int = _UNSPECIFIED
    color_primaries: int = _UNSPECIFIED
    color_trc: int = _UNSPECIFIED


class Margins(NamedTuple):
    """The pixels outside a container's clean aperture."""

    top: int = 0
    bottom: int = 0
    left: int = 0
    right: int = 0


@dataclass(frozen=True)
class VideoFormat:
    """The properties that all frames of a video share."""

    width: int
    height: int
    pixel_format: str
    """A planar FFmpeg format in native byte order. Plane 0 is luma, or green."""
    tick_s: Fraction
    """The time base: the unit of `Frame.pts` and `Frame.duration`."""
    rate: Fraction
    """The nominal frame rate. The frames' timestamps take precedence."""
    pixel_aspect: Fraction = Fraction(1)
    colour: Colour = field(default_factory=Colour)
    chroma_location: int = 0
    side_data: Mapping[str, bytes] = field(default_factory=dict)
    """The display matrix, static HDR, spherical and stereo metadata, as FFmpeg's structures."""
    is_transparent: bool = False
    """Whether the first frame has a pixel that is not opaque."""
    margins: Margins = field(default_factory=Margins)
    """What the reader removes from the stored frames, which leaves `width` x `height`."""


@dataclass(frozen=True)
class ReadOptions:
    """Which frames of a clip to read, and on which device to decode them."""

    start: float | None = None
    """In seconds since the first frame."""
    end: float | None = None
    """Likewise, and exclusive."""
    hwaccel: str | None = None
    """One of FFmpeg's device types, such as "cuda". None decodes in software."""

    def __post_init__(self) -> None:
        if self.start is not None and not 0 <= self.start < math.inf:
            raise JaxcamError(f"start must be finite and at least 0 seconds, got {self.start:g}")
        if self.end is not None and not self.end > (self.start or 0):
            raise JaxcamError(
                f"end must be greater than start={self.start or 0:g}, got {self.end:g}"
            )

    @property
    def has_range(self) -> bool:
        return bool(self.start) or self.end is not None


class SeekPoint(NamedTuple):
    offset: int
    """A pts of the video stream, or a position in the file."""
    is_byte_offset: bool
    frame_index: int = 0
    """Of the key frame there, for messages."""


class Excerpt(NamedTuple):
    """The position in its source of a clip that was opened with `start` or `end`."""

    start_s: float
    """The time of the clip's first frame since the source's first frame."""
    first_index: int
    """The index of that frame. After a seek, it is exact only in MP4 and MOV or at a fixed rate."""
    source_frame_count: int
    """With the same accuracy."""
    offset_s: Fraction
    """The timestamp of that frame, which is subtracted from every track."""
    duration_s: float
    """Infinite if the clip extends to the end of the source."""
    track_seek_point: SeekPoint | None = None


@dataclass(frozen=True)
class Clip:
    """A video that can be read any number of times, with strictly increasing timestamps."""

    format: VideoFormat
    read_frames: Callable[[], Generator[Frame, None, None]]
    frame_count: int
    """From the packet count. Field-coded video and open GOPs can decode to fewer frames."""
    container_path: Path | None = None
    """The file whose audio, subtitles and tags accompany the frames. None for images."""
    excerpt: Excerpt | None = None
    first_time_s: Fraction = Fraction(0)
    """The timestamp of the first frame, which is 0 in an excerpt."""
    image_directory: Path | None = None
    seek_frames: Callable[[float], Generator[Frame]] | None = None
    """Like `read_frames`, but may skip frames before the given time. None if it cannot."""

    @property
    def source_paths(self) -> list[Path]:
        """The file or directory that the frames come from, which no output may replace."""
        return [path for path in (self.container_path, self.image_directory) if path]
