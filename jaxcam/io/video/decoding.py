"""Decodes a video stream, and raises JaxcamError if the decoder loses frames."""

from collections.abc import Callable, Generator
from contextlib import suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.video.containers import get_frame_limit_options, get_video_stream, open_container

# These decoders skip a frame with a damaged header or a missing reference without an error. In
# progressive video, each packet of at least this size is one frame: a smaller one can be an
# end-of-sequence marker or a placeholder. VP8 and VP9 have invisible frames of any size.
_MIN_FRAME_BYTES = {"h264": 9, "hevc": 9, "mpeg4": 20, "mpeg2video": 9}
# Above any real timestamp.
_FIRST_PLACEHOLDER_PTS = 2**62
# FFmpeg's own decoders ignore the alpha that Matroska stores beside each packet.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


def decode_stream(
    stream: av.VideoStream,
    path: Path,
    *,
    use_threads: bool = False,
    first_index: int = 0,
    should_stop: Callable[[], bool] = lambda: False,
) -> Generator[av.VideoFrame, None, None]:
    """Yields the frames of `stream`, which belongs to `path`, from its current position.

    Lost frames are detected only at the end. To end early, a caller makes `should_stop` return
    true and consumes the remaining frames. Messages number the frames from `first_index`.
    """
    assert isinstance(stream.container, InputContainer)
    decoder = _get_decoder(stream, use_threads)
    tracker = _PacketTracker(_MIN_FRAME_BYTES.get(decoder.name, 1))
    # The demuxer's last packet is empty, and flushes the decoder.
    packets = takewhile(lambda _: not should_stop(), stream.container.demux(stream))
    for packet in chain((packet for packet in packets if packet.size), [None]):
        if packet is not None:
            tracker.add_packet(packet)
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError as error:
            # A recording may begin between two key frames. Later, skipping would lose frames.
            if tracker.frame_count == 0:
                continue
            # Decoders have no distinct error code for an oversized frame.
            raise JaxcamError(
                f"{path} is truncated or damaged near frame {first_index + tracker.frame_count}, "
                f"or has a frame over {limits.FRAME}"
            ) from error
        for frame in frames:
            tracker.add_frame(frame)
            yield frame

    missing_indices = tracker.get_missing_indices()
    is_exact = decoder.name in _MIN_FRAME_BYTES and not tracker.is_interlaced
    if missing_indices and is_exact:
        raise JaxcamError(
            f"{path} is damaged near frame {first_index + missing_indices[0]}: "
            f"{len(missing_indices)} of its frames cannot be decoded"
        )
    # With frame threads, the last packets' errors arrive during the flush, and PyAV discards an
    # error that follows a frame in the same call.
    is_suspect = use_threads and tracker.has_deficit and not should_stop()
    if is_suspect and _has_decoding_error(path, tracker.last_pts):
        index = first_index + tracker.frame_count
        raise JaxcamError(f"{path} is truncated or damaged near frame {index}")


class _PendingPacket(NamedTuple):
    packet_index: int
    pts: int | None
    key_index: int
    """Of the last key frame, in decoding order."""
    key_pts: int | None


class _PacketTracker:
    """Matches decoded frames to packets, by their timestamps.

    A packet with none gets a placeholder, which is removed from its frame. PyAV's `opaque` would be
    simpler, but freeing it while an exception propagates raises SystemError.
    """

    def __init__(self, min_frame_bytes: int) -> None:
        self.frame_count, self.is_interlaced = 0, False
        self.last_pts: int | None = None
        self._min_frame_bytes, self._packet_count = min_frame_bytes, 0
        self._key_index = -1
        self._key_pts: int | None = None
        self._pending: dict[int, _PendingPacket] = {}

    @property
    def has_deficit(self) -> bool:
        return 0 < self.frame_count < self._packet_count

    def add_packet(self, packet: av.Packet) -> None:
        if packet.is_keyframe:
            self._key_index, self._key_pts = self._packet_count, packet.pts
        # An edit list marks the packets that it trims.
        if packet.is_discard:
            return
        if packet.size >= self._min_frame_bytes:
            index, pts = self._packet_count, packet.pts
            packet.pts = label = _FIRST_PLACEHOLDER_PTS + index if pts is None else pts
            self._pending[label] = _PendingPacket(index, pts, self._key_index, self._key_pts)
        self._packet_count += 1

    def add_frame(self, frame: av.VideoFrame) -> None:
        matched = None if frame.pts is None else self._pending.pop(frame.pts, None)
        if (frame.pts or 0) >= _FIRST_PLACEHOLDER_PTS:
            frame.pts = None
        if self.frame_count == 0:
            # A recording may begin between two key frames.
            first_index = matched.packet_index if matched else -1
            self._pending = {
                label: packet
                for label, packet in self._pending.items()
                if packet.packet_index > first_index and not _is_earlier(packet.pts, frame.pts)
            }
        self.frame_count += 1
        self.is_interlaced |= frame.interlaced_frame
        self.last_pts = frame.pts

    def get_missing_indices(self) -> list[int]:
        """Returns the indices of the packets that should have given a frame and did not."""
        missing, last_leading_index = [], -1
        for index, pts, key_index, key_pts in self._pending.values() if self.has_deficit else ():
            # The leading frames of an open GOP lack their references after a cut or a splice.
            is_untimed = pts is None or key_pts is None
            follows_key_frame = index > key_index and index - 1 in (key_index, last_leading_index)
            if _is_earlier(pts, key_pts) or (is_untimed and follows_key_frame):
                last_leading_index = index
            else:
                missing.append(index)
        return missing


def _is_earlier(pts: int | None, other_pts: int | None) -> bool:
    return pts is not None and other_pts is not None and pts < other_pts


def has_separate_alpha(stream: av.VideoStream) -> bool:
    """Returns whether `stream` needs a decoder that reads the alpha beside each packet."""
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    return tags.get("alpha_mode") == "1" and stream.codec_context.name in _ALPHA_DECODERS


def _get_decoder(stream: av.VideoStream, use_threads: bool) -> av.VideoCodecContext:
    decoder = stream.codec_context
    if has_separate_alpha(stream):
        source, decoder = decoder, av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        assert isinstance(decoder, av.VideoCodecContext)
        for name in ("color_range", "colorspace", "color_primaries", "color_trc"):
            setattr(decoder, name, getattr(source, name))
    if not decoder.is_open:
        decoder.options.update(get_frame_limit_options())
        # Each frame thread would reserve one of the 32 surfaces that NVDEC allows.
        decoder.thread_type = "AUTO" if use_threads and not decoder.is_hwaccel else "SLICE"
    return decoder


def _has_decoding_error(path: Path, start_pts: int | None) -> bool:
    """Decodes from the key frame before `start_pts` without frame threads."""
    with open_container(path) as container:
        stream = get_video_stream(container, path)
        # A raw stream cannot seek, and is decoded from its start.
        if start_pts is not None:
            with suppress(av.FFmpegError):
                container.seek(start_pts, stream=stream)
        try:
            for _ in decode_stream(stream, path):
                pass
        except JaxcamError:
            return True
    return False
