"""Writes frames as MP4, MOV, MKV, WebM or an image sequence."""

import logging
import struct
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.codec import Capabilities
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from jaxcam.errors import JaxcamError
from jaxcam.io.images import get_rgb_format
from jaxcam.io.location import warn_location_omitted
from jaxcam.io.outputs import check_target, wrap_write_errors, write_atomically
from jaxcam.io.video.clip import Clip, Colour, Frame, VideoFormat
from jaxcam.io.video.containers import get_video_stream, open_container
from jaxcam.io.video.encoders import (
    Encoding,
    build_encoder_options,
    choose_encoder,
    choose_pixel_format,
)
from jaxcam.io.video.image_sequences import (
    check_sequence_target,
    is_sequence_pattern,
    open_sequence_writer,
)
from jaxcam.io.video.matroska_metadata import ExtraElements
from jaxcam.io.video.mp4_metadata import ExtraBoxes
from jaxcam.io.video.planes import (
    ACCURATE_BICUBIC,
    has_alpha,
    has_transparent_pixel,
    is_yuv,
    split_rgb_planes,
    to_av_frame,
)
from jaxcam.io.video.projection import (
    encode_sample_entry_boxes,
    encode_video_elements,
    get_matroska_tags,
)
from jaxcam.io.video.tags import FRAME_FORMAT_KEYS, TagFilter
from jaxcam.io.video.track_timing import TrackTiming
from jaxcam.io.video.tracks import TrackCopier, warn_tracks_omitted, warn_uncopied_tracks

_log = logging.getLogger(__name__)

CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm"}
_BT709 = 1


@contextmanager
def open_writer(
    target: Path,
    video: VideoFormat,
    encoding: Encoding,
    *,
    source: Clip | None = None,
    slowdown: Fraction = Fraction(1),
    keep_location: bool = False,
    force: bool = False,
) -> Generator[Callable[[Frame], None], None, None]:
    """Yields a function that writes one frame. The file appears when the block succeeds.

    An invalid argument raises JaxcamError on entry, before any frame is processed.

    Args:
        target: The output path, whose suffix selects the container, or a pattern for numbered
            images, such as `frames/%04d.png`.
        video: The format of the frames.
        encoding: The codec and its quality settings.
        source: The clip that the frames come from. The other tracks, chapters and tags of its
            file are copied, within its range.
        slowdown: The output's duration divided by that of `source`.
        keep_location: Whether a location in the tags or subtitles is copied.
        force: Whether to replace an existing `target`.
    """
    inputs = source.source_paths if source else []
    if is_sequence_pattern(target):
        check_encoding(target, video, encoding)
        with open_sequence_writer(target, video, force=force, inputs=inputs) as write_image_frame:
            if source and source.container_path:
                warn_tracks_omitted(source.container_path, target)
            yield write_image_frame
        return
    container_format = _get_container_format(target)
    with ExitStack() as stack:
        temporary_path = stack.enter_context(write_atomically(target, force=force, inputs=inputs))
        options = _get_muxer_options(container_format, video)
        output = av.open(f"file:{temporary_path}", "w", container_format, container_options=options)
        stack.callback(_close_ignoring_errors, output)
        with _wrap_encoding_errors(target):
            encoder = _VideoEncoder(output, video, encoding)
            tracks = None
            if source and source.container_path:
                tag_filter = TagFilter(
                    source, video.rate, keep_location=keep_location, retimed=slowdown != 1
                )
                tracks = _copy_from_source(stack, source, output, tag_filter, slowdown)
            extra_metadata = _prepare_container_metadata(target, output, video)
            output.start_encoding()

        def write_frame(frame: Frame) -> None:
            with _wrap_encoding_errors(target):
                encoder.write_frame(frame)
                if tracks:
                    tracks.copy_until(float(frame.pts * video.tick_s))

        yield write_frame
        with _wrap_encoding_errors(target):
            encoder.write_frame(None)
            if tracks:
                tracks.copy_until(float("inf"))
            output.close()
            if extra_metadata:
                extra_metadata.insert_metadata(temporary_path)


def _copy_from_source(
    stack: ExitStack, clip: Clip, output: OutputContainer, tag_filter: TagFilter, slowdown: Fraction
) -> TrackCopier:
    """Copies the tags of the clip's file, which stays open in `stack`, and adds its tracks."""
    path = clip.container_path
    assert path is not None
    source = stack.enter_context(open_container(path, probe_frames=False))
    if len(source.streams.video) > 1:
        # Copying a video track needs the size and the reordering delay that decoding reveals.
        source = stack.enter_context(open_container(path))
    video_tags = tag_filter.filter_tags(get_video_stream(source, path).metadata)
    output.streams[0].metadata.update(
        {key: value for key, value in video_tags.items() if key.lower() not in FRAME_FORMAT_KEYS}
    )
    output.metadata.update(tag_filter.filter_tags(source.metadata))
    warn_uncopied_tracks(source, path)
    timing = TrackTiming.from_clip(clip, slowdown)
    seek_point = clip.excerpt.track_seek_point if clip.excerpt else None
    tracks = TrackCopier(source, path, output, tag_filter, timing, seek_point)
    if tag_filter.has_omitted_location:
        warn_location_omitted(path)
    return tracks


def _prepare_container_metadata(
    target: Path, output: OutputContainer, video: VideoFormat
) -> ExtraBoxes | ExtraElements | None:
    """Sets the tags that describe `video`. Returns what to insert after closing, if anything."""
    stream_tags = output.streams[0].metadata
    # FFmpeg calls a track's title `name` in MP4 and MOV.
    title = stream_tags.pop("name", stream_tags.get("title", ""))
    if output.format.name in ("mp4", "mov"):
        extra = ExtraBoxes(encode_sample_entry_boxes(target, video), output.metadata, title)
        title_keys = "title", "name"
    else:
        stream_tags.update(get_matroska_tags(target, video))
        extra, title_keys = ExtraElements(encode_video_elements(target, video), title), ("title",)
    if extra.padded_title:
        stream_tags.update(dict.fromkeys(title_keys, extra.padded_title))
    return extra if extra.size else None


def check_encoding(target: Path, video: VideoFormat, encoding: Encoding) -> None:
    """Rejects an invalid suffix, codec, crf or preset, for callers that open the writer late."""
    if not is_sequence_pattern(target):
        encoder = choose_encoder(encoding, video, _get_container_format(target))
        build_encoder_options(encoder, encoding, video)
    elif encoding != Encoding():
        raise JaxcamError(f"codec, crf and preset apply to video files, not to the images {target}")


def check_video_target(target: Path, *, force: bool, inputs: Sequence[Path] = ()) -> None:
    """Like `check_target`, but `target` can be the pattern of an image sequence."""
    check = check_sequence_target if is_sequence_pattern(target) else check_target
    check(target, force=force, inputs=inputs)


def write_rgb_video(target: Path, frames: np.ndarray, *, fps: float, force: bool = False) -> None:
    """Writes `[T, H, W, 3]` frames, uint8 or uint16, with the default encoding."""
    with open_writer(
        target, get_rgb_format(frames[0], fps), Encoding(), force=force
    ) as write_frame:
        for index, rgb in enumerate(frames):
            write_frame(Frame(split_rgb_planes(rgb), index, 1))


class _VideoEncoder:
    def __init__(self, output: OutputContainer, video: VideoFormat, encoding: Encoding) -> None:
        self._output, self._video = output, video
        self._durations: dict[int, int] = {}
        self._reformatter = VideoReformatter()
        codec = choose_encoder(encoding, video, output.format.name)
        self._pixel_format = choose_pixel_format(codec, video, output.format.name)
        self._may_drop_alpha = not has_alpha(self._pixel_format)
        options = build_encoder_options(codec, encoding, video)
        try:
            stream = output.add_stream(codec.name, video.rate, options, time_base=video.tick_s)
        except ValueError as error:
            raise JaxcamError(f"{output.format.name} cannot store {codec.name} video") from error
        assert isinstance(stream, av.VideoStream)
        self.stream = stream

        colour = video.colour
        self._conversion: dict[str, Any] = {
            "format": self._pixel_format,
            "interpolation": ACCURATE_BICUBIC,
        }
        if is_yuv(self._pixel_format) and not video.pixel_format.startswith("yuv"):
            is_full_range = self._pixel_format.startswith("yuvj")
            colour_range = ColorRange.JPEG if is_full_range else ColorRange.MPEG
            colour = colour._replace(color_range=colour_range, colorspace=_BT709)
            self._conversion["dst_color_range"] = colour_range
            # Grey needs no matrix, and swscale would tint it by rounding.
            if av.VideoFormat(video.pixel_format).is_rgb:
                self._conversion["dst_colorspace"] = Colorspace.ITU709
        self._configure_stream(colour)
        self._set_pixel_aspect()
        # As root, SVT-AV1 permanently gives real-time priority to the thread that opens it.
        with ThreadPoolExecutor(1) as opener:
            try:
                opener.submit(stream.codec_context.open).result()
            except av.FFmpegError as error:
                if not codec.capabilities & (Capabilities.hardware | Capabilities.hybrid):
                    raise
                # FFmpeg reports a missing driver as EPERM.
                raise JaxcamError(
                    f"cannot open the hardware encoder {codec.name}: no device with a driver "
                    f"supports {video.width}x{video.height} {self._pixel_format} with {options}; "
                    "omit --codec to encode in software"
                ) from error
        for option in stream.codec_context.options:
            _log.warning("%s has no option %r, which is ignored", codec.name, option)

    def _configure_stream(self, colour: Colour) -> None:
        video, context = self._video, self.stream.codec_context
        context.width, context.height = video.width, video.height
        context.pix_fmt = self._pixel_format
        context.thread_type = "AUTO"
        for name, value in colour._asdict().items():
            setattr(context, name, value)
        if video.chroma_location:
            context.options["chroma_sample_location"] = str(video.chroma_location)
        if matrix := video.side_data.get("DISPLAYMATRIX"):
            self.stream.set_display_matrix(struct.unpack("9i", matrix))
        if context.codec.canonical_name == "hevc" and self._output.format.name != "matroska":
            # Apple's players reject the default tag.
            context.codec_tag = "hvc1"

    def _set_pixel_aspect(self) -> None:
        video, context = self._video, self.stream.codec_context
        in_bitstream = context.codec.canonical_name in ("h264", "hevc")
        if video.pixel_aspect == 1 or in_bitstream or self._output.format.name in ("mp4", "mov"):
            context.sample_aspect_ratio = video.pixel_aspect
        else:
            # Matroska reads the aspect from a field that PyAV cannot set.
            context.width = self._conversion["width"] = round(video.width * video.pixel_aspect)
            _log.warning("stretching to square pixels, %d wide", context.width)

    def _warn_if_alpha_dropped(self, frame: Frame) -> None:
        if self._may_drop_alpha and has_transparent_pixel(frame.planes, self._video.pixel_format):
            self._may_drop_alpha = False
            _log.warning(
                "%s in %s cannot store transparency, which is omitted; to keep it, write .webm, "
                ".mov with --codec prores_ks, or .mkv with --codec ffv1",
                self.stream.codec_context.name,
                self._output.format.name,
            )

    def write_frame(self, frame: Frame | None) -> None:
        """Encodes `frame`, or flushes the encoder if it is None."""
        av_frame = None
        if frame is not None:
            self._warn_if_alpha_dropped(frame)
            av_frame = self._reformatter.reformat(
                to_av_frame(frame.planes, self._video), **self._conversion
            )
            av_frame.pts, av_frame.time_base = frame.pts, self._video.tick_s
            self._durations[frame.pts] = frame.duration
        for packet in self.stream.encode(av_frame):
            packet.duration = self._durations.pop(packet.pts or 0, 0)
            self._output.mux(packet)


def _get_container_format(target: Path) -> str:
    if target.suffix.lower() not in CONTAINERS:
        raise JaxcamError(
            f"{target}: the name must end in one of {', '.join(CONTAINERS)}, "
            "or number images as in frames/%04d.png"
        )
    return CONTAINERS[target.suffix.lower()]


def _get_muxer_options(container_format: str, video: VideoFormat) -> dict[str, str]:
    if container_format not in ("mp4", "mov"):
        # Otherwise the audio's priming samples would delay every frame.
        return {"avoid_negative_ts": "disabled"}
    # Start times are stored in the movie timescale, whose default resolution is 1 ms.
    return {"movflags": "+faststart", "movie_timescale": str(video.tick_s.denominator)}


@contextmanager
def _wrap_encoding_errors(target: Path) -> Generator[None, None, None]:
    try:
        with wrap_write_errors(target):
            yield
    except av.FFmpegError as error:
        raise JaxcamError(
            f"cannot write {target}: the encoder or the container rejected this video"
            f" with these options ({error.strerror})"
        ) from error


def _close_ignoring_errors(output: OutputContainer) -> None:
    # Closing writes the trailer. If that fails as well, the first error must be the one reported.
    with suppress(av.FFmpegError):
        output.close()
