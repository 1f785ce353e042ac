"""Deinterlacing. Resampling an interlaced frame would blend two fields of different times."""

from collections.abc import Iterator
from itertools import chain, groupby

import av
import av.filter

# bwdif needs four rows in each plane, and chroma can be subsampled by four.
_MIN_SIDE = 16


def deinterlace_frames(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yields one progressive frame for each of `frames`. Their timestamps are not valid."""
    # A filter graph accepts only one size and format.
    for _, group in groupby(frames, _get_frame_layout):
        yield from _filter_from_first_interlaced(group)


def _get_frame_layout(frame: av.VideoFrame) -> tuple:
    return frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range


def _filter_from_first_interlaced(frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    for first in frames:
        if first.interlaced_frame and min(first.width, first.height) >= _MIN_SIDE:
            yield from _apply_bwdif(first, frames)
            return
        yield first


def _apply_bwdif(
    first: av.VideoFrame, remaining_frames: Iterator[av.VideoFrame]
) -> Iterator[av.VideoFrame]:
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{first.width}x{first.height}",
        pix_fmt=first.format.name,
        time_base="1/25",
        colorspace=str(first.colorspace),
        range=str(first.color_range),
    )
    bwdif = graph.add("bwdif", mode="send_frame", deint="interlaced")
    graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
    for frame in chain([first], remaining_frames, [None]):
        graph.vpush(frame)
        while True:
            try:
                yield graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                break
