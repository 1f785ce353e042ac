"""Opens one local media file, without following URLs or references to other files."""

from collections.abc import Generator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Disposition

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.inputs import check_file
from jaxcam.io.video.clip import SeekPoint

_TEXT_FORMATS = {"tty", "bin", "xbin", "adf", "idf"}
# These read their frames from other files or from the network.
_PLAYLIST_FORMATS = {"concat", "dash", "hls", "imf", "rtp", "rtsp", "sap", "sdp", "vobsub"}
# AVPROBE_SCORE_EXTENSION is 50: a higher score means that the content was recognized.
_MIN_PROBE_SCORE = 51


@contextmanager
def open_container(
    path: Path, *, probe_frames: bool = True, hwaccel: str | None = None
) -> Generator[InputContainer, None, None]:
    """Opens `path` for reading. It is faster without `probe_frames`, as no frame is decoded.

    With `hwaccel`, its video is decoded on a device of that type, and never in software.
    """
    decoder_options = ({} if probe_frames else {"skip_frame": "all"}) | get_frame_limit_options()
    with _open_local_file(path, decoder_options, {}, hwaccel) as container:
        yield container


def open_for_metadata(path: Path) -> InputContainer:
    """Opens `path` to demux data tracks: FFmpeg opens no decoder and probes only one packet."""
    # The advanced edit list mode rounds an edit to a packet boundary, which can be 1 s away.
    options = {"codec_whitelist": "none", "probesize": "32", "advanced_editlist": "0"}
    return _open_local_file(path, {}, options)


def get_frame_limit_options() -> dict[str, str]:
    """Returns the options that make a decoder reject an oversized frame before allocating it."""
    return {"max_pixels": str(limits.FRAME.maximum)}


def check_frame_size(path: Path) -> None:
    """Checks the header without opening a decoder, which would reset a rejected size to 0."""
    with _open_local_file(path, {}, {"codec_whitelist": "none"}) as container:
        context = get_video_stream(container, path).codec_context
        limits.FRAME.check_pixels(path, context.width, context.height)


def _open_local_file(
    path: Path,
    decoder_options: dict[str, str],
    demuxer_options: dict[str, str],
    hwaccel: str | None = None,
) -> InputContainer:
    # The image2 demuxer expands %d in a path to a sequence of other files.
    forbidden_formats = _PLAYLIST_FORMATS | ({"image2"} if "%" in str(path) else set())
    allowlists = {
        "protocol_whitelist": "file",
        "format_whitelist": ",".join(av.formats_available - forbidden_formats),
    }
    try:
        return av.open(
            f"file:{path}",
            options=decoder_options,
            container_options=allowlists | demuxer_options,
            hwaccel=HWAccel(hwaccel, allow_software_fallback=False) if hwaccel else None,
        )
    except (av.FFmpegError, RuntimeError) as error:
        if hwaccel:
            raise JaxcamError(f"cannot open a {hwaccel} decoder for {path}") from error
        if isinstance(error, PermissionError):
            raise JaxcamError(f"cannot read {path}: {error.strerror}") from error
        # FFmpeg raises EINVAL for a format that is not in the allowlist.
        playlist_hint = "a playlist, " if isinstance(error, av.ArgumentError) else ""
        raise JaxcamError(
            f"{path} is {playlist_hint}not a video, or is truncated or damaged"
        ) from error


def get_video_stream(container: InputContainer, path: Path) -> av.VideoStream:
    """Returns the first video stream that is not cover art or FFmpeg's rendering of text."""
    streams = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
    if not streams or container.format.name in _TEXT_FORMATS:
        raise JaxcamError(f"{path} contains no video")
    if streams[0].codec_context is None:
        raise JaxcamError(f"{path}: its video codec cannot be decoded")
    return streams[0]


def is_video_file(path: Path) -> bool:
    """Returns whether `path` contains a video other than an image or an animated GIF."""
    with suppress(JaxcamError):
        check_file(path)
        with open_container(path, probe_frames=False) as container:
            get_video_stream(container, path)
            is_image = container.format.name.endswith(("_pipe", "image2", "gif"))
            return not is_image and container.probe_score >= _MIN_PROBE_SCORE
    return False


def get_origin_s(container: InputContainer) -> float:
    """Returns the time to subtract from all streams: broadcast clocks have an arbitrary start."""
    if has_broadcast_clock(container):
        return (container.start_time or 0) / av.time_base
    return 0.0


def has_broadcast_clock(container: InputContainer) -> bool:
    """Returns whether timestamps can reset, as in MPEG-TS, so that they identify no position."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


def seek_container(container: InputContainer, video: av.VideoStream, point: SeekPoint) -> None:
    """Moves every stream to `point`, or to the key frame of `video` before it."""
    container.seek(point.offset, stream=video, unsupported_byte_offset=point.is_byte_offset)


def to_fraction(value: object) -> Fraction:
    """Converts an `AVRational`, which type checkers do not accept as a `Fraction` argument."""
    return Fraction(value.numerator, value.denominator)  # type: ignore[attr-defined]
