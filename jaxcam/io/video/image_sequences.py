"""Writes frames as numbered images, whose path is a pattern such as `frames/%04d.png`."""

# Only a sequence needs the image writer, which imports Pillow.
__lazy_modules__ = ["jaxcam.io.image_writer"]

import logging
import re
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.image_writer import ALPHA_SUFFIXES, HIGH_DEPTH_SUFFIXES, write_image
from jaxcam.io.images import WRITABLE_SUFFIXES
from jaxcam.io.outputs import check_not_inputs, check_target, stage_files
from jaxcam.io.video.clip import Frame, VideoFormat
from jaxcam.io.video.planes import (
    convert_to_displayed_image,
    get_bit_depth,
    has_alpha,
    has_transparent_pixel,
)
from jaxcam.io.video.projection import warn_projection_omitted

_log = logging.getLogger(__name__)

_PATTERN = re.compile(r"([^%]*)%(0[1-9])?d([^%]*)")
_FIRST_NUMBER = 1
_MAX_PENDING_FRAMES = 4
# AVColorTransferCharacteristic: PQ and HLG.
_HDR_TRANSFERS = 16, 18


def is_sequence_pattern(target: Path) -> bool:
    return target.suffix.lower() in WRITABLE_SUFFIXES and bool(_PATTERN.fullmatch(target.name))


def check_sequence_target(pattern: Path, *, force: bool, inputs: Sequence[Path]) -> None:
    """Applies `check_target` to each file that `pattern` can name. `inputs` may be directories."""
    if not pattern.parent.is_dir():
        return
    if any(path.is_dir() and path.samefile(pattern.parent) for path in inputs):
        raise JaxcamError(f"{pattern} would be written among the input images; give another -o")
    existing = [
        path for path in sorted(pattern.parent.iterdir()) if _matches_pattern(pattern, path)
    ]
    images = [file for path in inputs if path.is_dir() for file in path.iterdir()]
    check_not_inputs(existing, [*inputs, *images])
    for path in existing:
        check_target(path, force=force)


@contextmanager
def open_sequence_writer(
    pattern: Path, video: VideoFormat, *, force: bool, inputs: Sequence[Path]
) -> Generator[Callable[[Frame], None]]:
    """Yields a function that writes one frame. The images appear when the block succeeds."""
    check_sequence_target(pattern, force=force, inputs=inputs)
    converter, numbers = _FrameConverter(pattern, video), count(_FIRST_NUMBER)
    pending: deque[Future[None]] = deque()
    with stage_files(pattern, force=force) as staging_directory:

        def write_file(frame: Frame, number: int) -> None:
            write_image(staging_directory / (pattern.name % number), converter.convert_frame(frame))

        def write_frame(frame: Frame) -> None:
            converter.warn_about_losses(frame)
            # An empty context, because a batch must record the final paths, not the staged ones.
            pending.append(pool.submit(Context().run, write_file, frame, next(numbers)))
            if len(pending) > _MAX_PENDING_FRAMES:
                pending.popleft().result()

        with ThreadPoolExecutor(_MAX_PENDING_FRAMES) as pool:
            yield write_frame
            for future in pending:
                future.result()
    # The tail of a longer sequence that this one replaces would read as further frames.
    for path in takewhile(Path.is_file, (pattern.with_name(pattern.name % n) for n in numbers)):
        if force:
            path.unlink()


class _FrameConverter:
    def __init__(self, pattern: Path, video: VideoFormat) -> None:
        self._pattern, self._video, suffix = pattern, video, pattern.suffix.lower()
        is_high_depth = get_bit_depth(video.pixel_format) > 8
        self._is_16_bit = is_high_depth and suffix in HIGH_DEPTH_SUFFIXES
        self._has_alpha = has_alpha(video.pixel_format) and suffix in ALPHA_SUFFIXES
        self._may_drop_alpha, self._may_drop_timing = not self._has_alpha, True
        self._index, self._first_pts = 0, 0
        if suffix == ".pgm":
            raise JaxcamError(f"{pattern} cannot store colour")
        if is_high_depth and not self._is_16_bit:
            _log.warning("%s cannot store more than 8 bits; writing 8", pattern)
        if video.colour.color_trc in _HDR_TRANSFERS:
            _log.warning("%s: the images keep the HDR transfer curve, but not its tags", pattern)
        warn_projection_omitted(pattern, video)

    def convert_frame(self, frame: Frame) -> np.ndarray:
        return convert_to_displayed_image(
            frame.planes, self._video, is_16_bit=self._is_16_bit, alpha=self._has_alpha
        )

    def warn_about_losses(self, frame: Frame) -> None:
        """Expects every frame, in order, and warns once about each property that is omitted."""
        video = self._video
        if self._may_drop_alpha and has_transparent_pixel(frame.planes, video.pixel_format):
            self._may_drop_alpha = False
            _log.warning("%s cannot store transparency, which is omitted", self._pattern)
        self._first_pts = self._first_pts if self._index else frame.pts
        drift = (frame.pts - self._first_pts) * video.tick_s * video.rate - self._index
        self._index += 1
        if self._may_drop_timing and abs(drift) > 0.5:
            self._may_drop_timing = False
            _log.warning("%s cannot store the variable frame rate, which is omitted", self._pattern)


def _matches_pattern(pattern: Path, path: Path) -> bool:
    match = _PATTERN.fullmatch(pattern.name)
    assert match
    digits = path.name.removeprefix(match[1]).removesuffix(match[3])
    return digits.isdecimal() and path.name == pattern.name % int(digits)
