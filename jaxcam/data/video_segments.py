"""A directory of videos as short segments, split into training and validation data.

PyAV is imported on first use, because training on synthetic scenes does not require it.
"""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcam.data.example_pool import ExamplePool
from jaxcam.errors import JaxcamError
from jaxcam.io.clip_search import find_clip_paths
from jaxcam.io.video.clip import Clip, Frame

_VALIDATION_STRIDE = 6
_ESTIMATED_ASPECT_RATIO = 2


class Segment(NamedTuple):
    clip: Clip
    start_s: float
    frame_count: int

    def decode_frames(self) -> list[Frame]:
        """Returns `frame_count` frames, or fewer at the end of the video."""
        return list(self._iterate_frames())

    def decode_rgb(self, short_side: int | None = None) -> list[np.ndarray]:
        """Returns the frames as uint8 RGB, downscaled to `short_side` pixels if they are larger."""
        from jaxcam.io.video.planes import convert_to_rgb

        video = self.clip.format
        scale = min((short_side or math.inf) / min(video.width, video.height), 1)
        return [convert_to_rgb(frame.planes, video, scale) for frame in self._iterate_frames()]

    def _iterate_frames(self) -> Generator[Frame]:
        from jaxcam.io.video.reader import read_frames_from

        with closing(read_frames_from(self.clip, self.start_s)) as frames:
            yield from islice(frames, self.frame_count)


def split_videos(
    videos: str, validation_videos: str, *, segment_frames: int, min_frames: int
) -> tuple[list[Segment], list[Segment]]:
    """Returns the training segments and the validation segments.

    Args:
        videos: The directory of training videos.
        validation_videos: The directory of validation videos. If empty, every sixth of `videos`
            is held out, or the last sixth of each if there are fewer than three.
        segment_frames: The length of a segment.
        min_frames: The minimum length of a video's last segment.
    """

    def list_segments_by_video(directory: str) -> list[list[Segment]]:
        paths = find_clip_paths(Path(directory))
        groups = (_list_segments(path, segment_frames, min_frames) for path in paths)
        return [group for group in groups if group]

    training = list_segments_by_video(videos)
    if validation_videos:
        validation = list_segments_by_video(validation_videos)
    elif len(training) >= _VALIDATION_STRIDE // 2:
        validation = training[1::_VALIDATION_STRIDE]
        del training[1::_VALIDATION_STRIDE]
    else:
        counts = [max(len(group) // _VALIDATION_STRIDE, 1) for group in training]
        validation = [group[-count:] for group, count in zip(training, counts, strict=True)]
        training = [group[:-count] for group, count in zip(training, counts, strict=True)]
    if not (any(training) and any(validation)):
        raise JaxcamError(
            f"{videos} has too few frames for training and validation; "
            f"the minimum is {segment_frames + min_frames}"
        )
    return list(chain(*training)), list(chain(*validation))


def _list_segments(path: Path, segment_frames: int, min_frames: int) -> list[Segment]:
    from jaxcam.io.video.reader import open_clip

    clip = open_clip(path)
    starts = range(0, clip.frame_count - min_frames + 1, segment_frames)
    # Start half a frame early, so that timestamp rounding cannot drop the first frame.
    return [
        Segment(clip, float((start - 0.5) / clip.format.rate), segment_frames) for start in starts
    ]


def create_segment_pool[Item](
    segments: Sequence[Segment],
    short_sides: Sequence[int],
    decode: Callable[[Segment, int], Item],
    seed: int,
    *,
    pool_gb: float,
    reuse: int,
) -> ExamplePool[Item]:
    """Returns a pool of `decode(segment, short_side)` for all pairs, of about `pool_gb` in size."""
    loaders = [partial(decode, segment, side) for segment in segments for side in short_sides]
    frame_bytes = 3 * _ESTIMATED_ASPECT_RATIO * np.mean(np.square(short_sides))
    size = max(int(pool_gb * 1e9 / (segments[0].frame_count * frame_bytes)), 1)
    return ExamplePool(loaders, size=size, reuse=reuse, seed=seed)
