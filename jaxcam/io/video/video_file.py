"""Decodes a probed video file into frames of one format, with repaired timestamps."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from threading import Event

import av

from jaxcam.io.video.clip import Frame, SeekPoint, VideoFormat
from jaxcam.io.video.containers import get_video_stream, open_container, seek_container
from jaxcam.io.video.decoding import decode_stream
from jaxcam.io.video.deinterlace import deinterlace_frames
from jaxcam.io.video.planes import convert_frames, crop_margins, get_planes
from jaxcam.io.video.timestamps import DUPLICATE_TOLERANCE_S, repair_timestamps
from jaxcam.runtime.cancellation import check_cancelled


@dataclass(frozen=True)
class VideoFile:
    """A pts is in ticks of `format` and on the clock of `Frame.pts`, unless it is the stream's."""

    path: Path
    format: VideoFormat
    ticks_per_stream_tick: int
    origin: int
    """Subtracted from the stream's timestamps."""
    warn_concealed: Callable[[], None]
    is_interlaced: bool
    first_pts: int = 0
    hwaccel: str | None = None

    def from_stream_pts(self, stream_pts: int) -> int:
        return stream_pts * self.ticks_per_stream_tick - self.origin

    def to_stream_pts(self, pts: float) -> float:
        return (pts + self.origin) / self.ticks_per_stream_tick

    def seek_frames(self, time_s: float) -> Generator[Frame]:
        """Yields the frames from the key frame before `time_s` on."""
        stream_pts = int(self.to_stream_pts(time_s / self.format.tick_s))
        return self.read_frames(SeekPoint(stream_pts, is_byte_offset=False) if time_s > 0 else None)

    def read_frames_covering(
        self, first_pts: float, end_pts: float, seek_point: SeekPoint | None
    ) -> Generator[Frame]:
        """Like `read_frames`, but starts no later than `first_pts`."""
        if seek_point:
            with closing(self.read_frames(seek_point, end_pts)) as frames:
                # With periodic intra refresh, a decoder omits the frames after a "key frame".
                if (first := next(frames, None)) and first.pts <= first_pts:
                    yield from chain([first], frames)
                    return
        yield from self.read_frames(None, end_pts)

    def read_frames(
        self, seek_point: SeekPoint | None = None, end_pts: float = math.inf
    ) -> Generator[Frame]:
        """Yields the frames from `seek_point` until a few frames after `end_pts`."""
        video, has_ended = self.format, Event()
        nominal_interval = max(1, round(1 / (video.rate * video.tick_s)))
        min_interval = max(1, min(int(DUPLICATE_TOLERANCE_S / video.tick_s), nominal_interval // 4))
        decoded_times: deque[tuple[int | None, int]] = deque()
        pending_frames: deque[tuple[av.VideoFrame, int]] = deque()
        with open_container(self.path, hwaccel=self.hwaccel) as container:
            stream = get_video_stream(container, self.path)
            stream_end = self.from_stream_pts((stream.start_time or 0) + (stream.duration or 0))
            if seek_point:
                # Only the first frame has the encoder's version, which enables decoder workarounds.
                next(decode_stream(stream, self.path, use_threads=True), None)
                seek_container(container, stream, seek_point)

            def iter_decoded_frames() -> Iterator[av.VideoFrame]:
                for frame in decode_stream(
                    stream,
                    self.path,
                    use_threads=True,
                    first_index=seek_point.frame_index if seek_point else 0,
                    should_stop=has_ended.is_set,
                ):
                    # The frames before an excerpt reach no consumer that would check this.
                    check_cancelled()
                    pts = None if frame.pts is None else self.from_stream_pts(frame.pts)
                    decoded_times.append((pts, frame.duration * self.ticks_per_stream_tick))
                    if frame.is_corrupt:
                        self.warn_concealed()
                    yield frame

            def iter_timestamps() -> Iterator[int | None]:
                # Scaling would blend the fields, so it follows deinterlacing.
                for frame in convert_frames(deinterlace_frames(iter_decoded_frames()), video):
                    pts, duration = decoded_times.popleft()
                    pending_frames.append((frame, duration if duration > 0 else nominal_interval))
                    yield pts

            times = repair_timestamps(
                iter_timestamps(), nominal_interval=nominal_interval, min_interval=min_interval
            )
            for pts, next_pts in pairwise(chain(times, [None])):
                assert pts is not None
                frame, duration = pending_frames.popleft()
                if next_pts is not None:
                    duration = next_pts - pts
                elif stream_end > pts:
                    # An edit list may end the clip partway through its last frame.
                    duration = min(duration, stream_end - pts)
                if pts + duration >= end_pts:
                    has_ended.set()
                yield Frame(crop_margins(get_planes(frame), video), pts, duration)
