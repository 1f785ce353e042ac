"""Reads a video file or a directory of images as a `Clip`."""

import logging
import math
import struct
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import dropwhile
from pathlib import Path
from typing import NoReturn

import av

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.images import list_images, open_images
from jaxcam.io.inputs import check_file
from jaxcam.io.video.clip import (
    Clip,
    Colour,
    Excerpt,
    Frame,
    Margins,
    ReadOptions,
    VideoFormat,
)
from jaxcam.io.video.containers import (
    check_frame_size,
    get_origin_s,
    get_video_stream,
    open_container,
    to_fraction,
)
from jaxcam.io.video.damage import check_container, check_first_frame
from jaxcam.io.video.decoding import decode_stream, has_separate_alpha
from jaxcam.io.video.excerpts import (
    find_frame_seek_point,
    find_track_seek_point,
    list_packet_timestamps,
    select_indices,
    trim_frames,
)
from jaxcam.io.video.hardware import check_decoding_device
from jaxcam.io.video.packet_scan import PacketScan, scan_packets
from jaxcam.io.video.planes import (
    convert_frames,
    crop_margins,
    get_bit_depth,
    get_planar_format,
    get_planes,
    get_subsampling_xy,
    get_yuv_format,
    has_alpha,
    has_transparent_pixel,
)
from jaxcam.io.video.video_file import VideoFile

_log = logging.getLogger(__name__)

_KEPT_SIDE_DATA = (
    "DISPLAYMATRIX",
    "MASTERING_DISPLAY_METADATA",
    "CONTENT_LIGHT_LEVEL",
    "SPHERICAL",
    "STEREO3D",
)
_MIN_TICKS_PER_S = 10_000


def open_clip(path: Path, *, fps: float | None = None, options: ReadOptions | None = None) -> Clip:
    """Opens the video file or image directory `path`. `fps` (default 30) is only for images."""
    options = options or ReadOptions()
    if path.is_dir():
        return _open_images(path, 30.0 if fps is None else fps, options)
    check_file(path)
    if fps is not None:
        reject_frame_rate(path, "--fps (fps)")
    check_frame_size(path)
    file = _probe_file(path)
    if options.hwaccel:
        file = _enable_hardware_decoding(file, options.hwaccel)
    if options.has_range:
        return _open_excerpt(file, options)
    scan = scan_packets(path)
    check_container(path, scan)
    check_first_frame(path, scan, file.to_stream_pts(file.first_pts))
    file = _correct_rate(file, scan)
    first_time_s = file.first_pts * file.format.tick_s
    return Clip(
        file.format,
        file.read_frames,
        scan.frame_count,
        path,
        first_time_s=first_time_s,
        seek_frames=file.seek_frames,
    )


def reject_frame_rate(path: Path, option_name: str) -> NoReturn:
    raise JaxcamError(
        f"{option_name} sets the rate of a directory of images, but {path} is a video with its own "
        "timestamps; omit it"
    )


def _open_images(directory: Path, fps: float, options: ReadOptions) -> Clip:
    if options.hwaccel:
        raise JaxcamError(f"hwaccel decodes video files, but {directory} is a directory of images")
    paths = list_images(directory)
    clip = replace(open_images(paths, fps=fps), image_directory=directory)
    rate = clip.format.rate

    def seek_frames(time_s: float) -> Generator[Frame]:
        first_index = min(max(int(time_s * rate), 0), len(paths) - 1)
        for frame in open_images(paths[first_index:], fps=fps).read_frames():
            yield frame._replace(pts=first_index + frame.pts)

    if not options.has_range:
        return replace(clip, seek_frames=seek_frames)
    times_s = [float(index / rate) for index in range(len(paths))]
    indices = select_indices(directory, times_s, options, rate)
    start_s, duration_s = indices.start / rate, float(len(indices) / rate)
    return replace(
        open_images(paths[indices.start : indices.stop], fps=fps),
        excerpt=Excerpt(float(start_s), indices.start, len(paths), start_s, duration_s),
        image_directory=directory,
    )


def _open_excerpt(file: VideoFile, options: ReadOptions) -> Clip:
    video = file.format
    # Half a tick later, so that rounding cannot put it before a key frame at the same time.
    start_pts = file.first_pts + (options.start or 0) / video.tick_s + 0.5
    end_pts = file.first_pts + (options.end or math.inf) / video.tick_s
    if file.is_interlaced:
        # Deinterlacing a frame reads the previous one.
        start_pts = max(start_pts - 1 / (video.rate * video.tick_s), file.first_pts)
    seek_pts = file.to_stream_pts(start_pts)
    scan = scan_packets(file.path, seek_pts if options.start else None, file.to_stream_pts(end_pts))
    file = _correct_rate(file, scan)
    seek_point = find_frame_seek_point(scan, seek_pts)
    first_decoded_index = seek_point.frame_index if seek_point else 0
    check_container(file.path, scan, first_decoded_index, file.to_stream_pts(end_pts))
    if scan.first_index == 0:
        check_first_frame(file.path, scan, file.to_stream_pts(file.first_pts))
    if (packet_timestamps := list_packet_timestamps(scan)) is not None:
        timestamps = [file.from_stream_pts(pts) for pts in packet_timestamps]
        # A recording may begin with packets that cannot be decoded.
        timestamps = [pts for pts in timestamps if pts >= file.first_pts]
    else:
        timestamps = [
            frame.pts for frame in file.read_frames_covering(start_pts, end_pts, seek_point)
        ]
    times_s = [float((pts - file.first_pts) * video.tick_s) for pts in timestamps]
    indices = select_indices(file.path, times_s, options, video.rate)
    first_pts, next_pts = timestamps[indices.start], [*timestamps, math.inf][indices.stop]
    first_index = scan.first_index + indices.start
    if scan.is_index_estimated or (seek_point and packet_timestamps is None):
        first_index = round(times_s[indices.start] * file.format.rate)
    excerpt = Excerpt(
        start_s=times_s[indices.start],
        first_index=first_index,
        source_frame_count=scan.source_frame_count,
        offset_s=first_pts * video.tick_s,
        duration_s=float((next_pts - first_pts) * video.tick_s),
        track_seek_point=find_track_seek_point(scan, seek_pts),
    )

    def read_frames() -> Generator[Frame]:
        frames = file.read_frames_covering(first_pts, next_pts, seek_point)
        return trim_frames(frames, first_pts, next_pts)

    return Clip(file.format, read_frames, len(indices), file.path, excerpt)


def _enable_hardware_decoding(file: VideoFile, hwaccel: str) -> VideoFile:
    """A missing device is an error. A codec or a size that it lacks is decoded in software."""
    check_decoding_device(hwaccel)
    with suppress(JaxcamError), open_container(file.path, hwaccel=hwaccel) as container:
        stream = get_video_stream(container, file.path)
        if stream.codec_context.is_hwaccel and not has_separate_alpha(stream):
            with closing(decode_stream(stream, file.path)) as frames:
                if next(frames, None):
                    return replace(file, hwaccel=hwaccel)
    _log.warning("%s cannot decode the codec or size of %s; using software", hwaccel, file.path)
    return file


def _correct_rate(file: VideoFile, scan: PacketScan) -> VideoFile:
    """For variable-rate files FFmpeg may report the time base's rate, such as 1000."""
    interval_s = (scan.median_interval or 0) * scan.tick_s
    if not interval_s or 2 / 3 < file.format.rate * interval_s < 3 / 2:
        return file
    return replace(file, format=replace(file.format, rate=1 / interval_s))


def _probe_file(path: Path) -> VideoFile:
    with open_container(path) as container:
        stream = get_video_stream(container, path)
        with closing(decode_stream(stream, path)) as frames:
            first = next(frames, None)
        if first is None:
            # This names the cause if the file is truncated.
            scan_packets(path)
            raise JaxcamError(f"{path} contains no frame that can be decoded within {limits.FRAME}")
        tick_s = to_fraction(stream.time_base)
        video = VideoFormat(
            width=first.width,
            height=first.height,
            pixel_format=get_planar_format(first.format.name),
            # A coarse time base has no tick between two frames for a repaired timestamp.
            tick_s=tick_s / math.ceil(tick_s * _MIN_TICKS_PER_S),
            rate=to_fraction(stream.guessed_rate or stream.average_rate or 30),
            pixel_aspect=to_fraction(stream.sample_aspect_ratio or 1),
            colour=Colour(*(getattr(first, name) for name in Colour._fields)),
            # PyAV exposes this from version 19 on.
            chroma_location=getattr(first, "chroma_location", 0),
            side_data={
                data_type.name: bytes(data)
                for data_type, data in first.side_data.items()
                if data_type.name in _KEPT_SIDE_DATA
            },
        )
        video = _apply_clean_aperture(video, stream)
        origin = round(get_origin_s(container) / video.tick_s)
    if has_alpha(video.pixel_format):
        planes = crop_margins(get_planes(next(convert_frames([first], video))), video)
        video = replace(video, is_transparent=has_transparent_pixel(planes, video.pixel_format))
    # The cache limits this to one warning, however often the clip is read.
    warn_concealed = cache(
        partial(_log.warning, "%s is damaged; the decoder concealed errors in some frames", path)
    )
    file = VideoFile(
        path, video, int(tick_s / video.tick_s), origin, warn_concealed, first.interlaced_frame
    )
    return file if first.pts is None else replace(file, first_pts=file.from_stream_pts(first.pts))


def _apply_clean_aperture(video: VideoFormat, stream: av.VideoStream) -> VideoFormat:
    """Cropping on input is true in every container, and keeps the margins out of warped frames."""
    side_data = stream.codec_context.coded_side_data
    margins = Margins(*struct.unpack("<4I", side_data.get("frame_cropping", bytes(16))))
    width = video.width - margins.left - margins.right
    height = video.height - margins.top - margins.bottom
    if min(width, height) < 1:
        return video
    pixel_format = video.pixel_format
    step_x, step_y = get_subsampling_xy(pixel_format)
    if margins.left % step_x or margins.top % step_y:
        depth = get_bit_depth(pixel_format)
        pixel_format = get_yuv_format((1, 1), depth, alpha=has_alpha(pixel_format))
    return replace(video, width=width, height=height, pixel_format=pixel_format, margins=margins)


def read_frames_from(clip: Clip, start_s: float) -> Generator[Frame, None, None]:
    """Yields the frames from the timestamp `start_s` on, seeking if the clip can."""
    with closing(clip.seek_frames(start_s) if clip.seek_frames else clip.read_frames()) as frames:
        yield from dropwhile(lambda frame: frame.pts * clip.format.tick_s < start_s, frames)
