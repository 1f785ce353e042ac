"""Combines a clip with its stabilized version, frame by frame."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

import numpy as np
from av.video.reformatter import VideoReformatter

from jaxcam.io.video.clip import Clip, Frame, VideoFormat
from jaxcam.io.video.planes import (
    ACCURATE_BICUBIC,
    get_plane_geometry,
    get_planes,
    get_subsampling_xy,
    to_av_frame,
)
from jaxcam.runtime.prefetch import prefetch_in_thread

Planes = tuple[np.ndarray, ...]


def combine_clips(
    source: Clip, result: Clip, video: VideoFormat, combine: Callable[[Planes, Planes], Planes]
) -> Clip:
    """Returns a clip of format `video`, whose frames are `combine` of those of both clips."""

    def read_frames() -> Generator[Frame]:
        with (
            prefetch_in_thread(source.read_frames()) as originals,
            closing(result.read_frames()) as frames,
        ):
            for frame, original in zip(frames, originals, strict=True):
                yield frame._replace(planes=combine(original.planes, frame.planes))

    return replace(result, format=video, read_frames=read_frames)


def build_comparison(source: Clip, result: Clip, right_xy: tuple[int, int]) -> Clip:
    """Returns `source` to the left of `result` and at its height, as they are displayed.

    `right_xy` is the stored direction that is displayed as right.
    """
    video, axis = result.format, int(right_xy[1] != 0)
    # Along `axis`, each panel ends on a whole chroma sample.
    block = get_subsampling_xy(video.pixel_format)[axis]
    size = np.array([video.width, video.height])
    source_size = np.array([source.format.width, source.format.height], float)
    source_size[0] *= source.format.pixel_aspect / video.pixel_aspect
    panel_size = (
        np.rint(source_size * size[1 - axis] / source_size[1 - axis]).astype(int).clip(block)
    )
    lengths = [int(panel[axis]) // block * block for panel in (panel_size, size)]
    spacings = [spacing_xy[axis] for spacing_xy, _ in get_plane_geometry(video)]
    reformatter = VideoReformatter()

    def join_planes(original: Planes, planes: Planes) -> Planes:
        if tuple(panel_size) != (source.format.width, source.format.height):
            frame = to_av_frame(original, source.format)
            original = get_planes(
                reformatter.reformat(frame, *panel_size.tolist(), interpolation=ACCURATE_BICUBIC)
            )
        joined = []
        for spacing, *panels in zip(spacings, original, planes, strict=True):
            panels = [
                np.split(panel, [length // spacing], 1 - axis)[0]
                for panel, length in zip(panels, lengths, strict=True)
            ]
            joined.append(np.concatenate(panels[:: right_xy[axis]], 1 - axis))
        return tuple(joined)

    size[axis] = sum(lengths)
    joined_video = replace(video, width=int(size[0]), height=int(size[1]))
    return combine_clips(source, result, joined_video, join_planes)
