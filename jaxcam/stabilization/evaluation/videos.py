"""Reads videos as grey frames, in their display orientation."""

import struct
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.video.clip import ReadOptions
from jaxcam.io.video.planes import to_av_frame
from jaxcam.io.video.reader import open_clip
from jaxcam.stabilization.metrics import GreyImage

_LONG_SIDE = 640


class GreyVideo:
    """A video or a directory of images, which can be read any number of times."""

    def __init__(self, path: Path, options: ReadOptions | None = None) -> None:
        self.path, self.clip = path, open_clip(path, options=options or ReadOptions())
        video = self.clip.format
        self.fps = float(video.rate)
        self.stored_width = float(video.width * video.pixel_aspect)
        """In square pixels, before any rotation."""
        matrix = video.side_data.get("DISPLAYMATRIX")
        # A stored point (x, y) is displayed at (a x + c y, b x + d y).
        a, b, _, c, d = struct.unpack("9i", matrix)[:5] if matrix else (1, 0, 0, 0, 1)
        self._transposed = abs(b) > abs(a)
        x_scale, y_scale = (c, b) if self._transposed else (a, d)
        self._flips = np.s_[:: -1 if y_scale < 0 else 1, :: -1 if x_scale < 0 else 1]
        self.size = (self.stored_width, video.height)[:: -1 if self._transposed else 1]
        """The displayed (width, height)."""

    def read_frames(self, stride: int = 1) -> Generator[GreyImage]:
        """Yields every `stride`-th frame upright, at 8 bits and the stored resolution."""
        with closing(self.clip.read_frames()) as frames:
            for frame in islice(frames, 0, None, stride):
                grey = to_av_frame(frame.planes, self.clip.format).to_ndarray(format="gray")
                grey = cv2.transpose(grey) if self._transposed else grey
                yield np.ascontiguousarray(grey[self._flips], np.uint8)

    def read_resized_frames(self, stride: int = 1) -> Iterator[GreyImage]:
        return map(self.resize_frame, self.read_frames(stride))

    def resize_frame(self, frame: GreyImage) -> GreyImage:
        """Resizes to square pixels and a fixed long side, so that all scores are comparable."""
        width, height = (max(round(side * _LONG_SIDE / max(self.size)), 1) for side in self.size)
        method = cv2.INTER_AREA if width < frame.shape[1] else cv2.INTER_CUBIC
        return cv2.resize(frame, (width, height), interpolation=method)

    @cached_property
    def frame_count(self) -> int:
        """Counted by decoding, since a packet need not produce a frame."""
        return sum(1 for _ in self.clip.read_frames())


def open_result(path: Path, source: GreyVideo, options: ReadOptions) -> GreyVideo:
    """Applies the range of `options`, unless `path` already is that excerpt of the source."""
    result = GreyVideo(path, ReadOptions(hwaccel=options.hwaccel))
    if options.has_range and result.frame_count != source.frame_count:
        result = GreyVideo(path, options)
    check_frame_counts(source, result)
    return result


def check_frame_counts(source: GreyVideo, result: GreyVideo) -> None:
    if source.frame_count != result.frame_count:
        raise JaxcamError(
            f"{source.path} has {source.frame_count} frames, "
            f"but {result.path} has {result.frame_count}"
        )
