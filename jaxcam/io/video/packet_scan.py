"""Scans a file's packets, without decoding, for their timestamps and for truncation.

FFmpeg's demuxers stop without an error where the data ends, so truncation needs its own check.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import av
from av.container import InputContainer

from jaxcam.errors import JaxcamError
from jaxcam.io.video.containers import (
    get_video_stream,
    has_broadcast_clock,
    open_container,
    to_fraction,
)
from jaxcam.io.video.matroska_metadata import SEGMENT_ID, read_element_header
from jaxcam.io.video.transport_stream import PACKET_SIZES

_INTERVAL_SAMPLE_COUNT = 500
# No packet is displayed before one that precedes it by this many.
_MAX_REORDERING = 17


class VideoPacket(NamedTuple):
    pts: int | None
    dts: int | None
    position: int | None
    is_keyframe: bool
    is_discard: bool


@dataclass(frozen=True)
class PacketScan:
    """Consecutive packets of the video stream, in decoding order and in ticks of `tick_s`."""

    packets: list[VideoPacket]
    tick_s: Fraction
    format_name: str
    stream_count: int
    seeks_by_bytes: bool
    reaches_end: bool
    start_position: int = 0
    """In the file, from where it was read."""
    first_index: int = 0
    """The number of frames before `packets`."""
    source_frame_count: int = 0
    is_index_estimated: bool = False

    @cached_property
    def frame_count(self) -> int:
        return sum(not packet.is_discard for packet in self.packets)

    @cached_property
    def median_interval(self) -> int | None:
        """Between the first frames."""
        timestamps = {
            packet.pts
            for packet in self.packets[:_INTERVAL_SAMPLE_COUNT]
            if packet.pts is not None and not packet.is_discard
        }
        intervals = [later - earlier for earlier, later in pairwise(sorted(timestamps))]
        return median_low(intervals) if intervals else None

    @cached_property
    def has_monotonic_clock(self) -> bool:
        # Matroska stores no dts, and FFmpeg's guess is not monotonic.
        key, lag = ("dts", 1) if self.seeks_by_bytes else ("pts", _MAX_REORDERING)
        times = [time for packet in self.packets if (time := getattr(packet, key)) is not None]
        return all(earlier <= later for earlier, later in zip(times, times[lag:], strict=False))

    @cached_property
    def can_seek(self) -> bool:
        """Whether a frame has the same timestamp after a seek as when all frames are decoded."""
        # MPEG streams need not timestamp every packet. Elsewhere, such times are a frame count.
        is_timed = self.seeks_by_bytes or all(packet.pts is not None for packet in self.packets)
        return is_timed and self.has_monotonic_clock


def scan_packets(
    path: Path, start_pts: float | None = None, end_pts: float = math.inf
) -> PacketScan:
    """Scans from a key frame up to `start_pts` until after `end_pts`, or more if it cannot seek.

    Raises JaxcamError if the file is truncated.
    """
    with open_container(path, probe_frames=False) as container:
        video = get_video_stream(container, path)
        if start_pts is None or has_broadcast_clock(container):
            return _scan_from_position(container, video, path, end_pts)
        with suppress(av.FFmpegError):
            container.seek(math.floor(min(start_pts, 2**62)), stream=video)
            scan = _scan_from_position(container, video, path, end_pts)
            if scan.packets and scan.can_seek and (scan.packets[0].pts or 0) <= start_pts:
                return _locate_scan(scan, container, video)
    return scan_packets(path, None, end_pts)


def _scan_from_position(
    container: InputContainer, video: av.VideoStream, path: Path, end_pts: float
) -> PacketScan:
    packets: list[VideoPacket] = []
    is_last_packet_corrupt, trailing_count = False, 0
    try:
        for packet in container.demux():
            if packet.size:
                is_last_packet_corrupt = packet.is_corrupt
            if packet.size and packet.stream_index == video.index:
                packets.append(
                    VideoPacket(
                        packet.pts, packet.dts, packet.pos, packet.is_keyframe, packet.is_discard
                    )
                )
                trailing_count += packet.pts is not None and packet.pts >= end_pts
                if trailing_count == _MAX_REORDERING:
                    break
    except av.FFmpegError as error:
        raise JaxcamError(f"{path} is truncated or damaged near frame {len(packets)}") from error
    scan = PacketScan(
        packets,
        to_fraction(video.time_base),
        container.format.name,
        len(container.streams),
        seeks_by_bytes=has_broadcast_clock(container),
        reaches_end=trailing_count < _MAX_REORDERING,
    )
    if not scan.reaches_end:
        return replace(scan, source_frame_count=_count_source_frames(scan, container, video))
    if is_last_packet_corrupt or _is_truncated(container, path):
        raise JaxcamError(f"{path} is truncated: its data ends early, at frame {scan.frame_count}")
    return replace(scan, source_frame_count=scan.frame_count)


def _locate_scan(scan: PacketScan, container: InputContainer, video: av.VideoStream) -> PacketScan:
    """Sets the frame counts of a scan that began with a seek."""
    first = scan.packets[0]
    if is_exact := _indexes_every_frame(container, video):
        entries = (entry for entry in video.index_entries if not entry.is_discard)
        first_index = sum(entry.pos < (first.position or 0) for entry in entries)
    else:
        elapsed = (first.pts or 0) - (video.start_time or 0)
        first_index = max(round(elapsed * scan.tick_s * _estimate_rate(scan, video)), 0)
    frame_count = max(_count_source_frames(scan, container, video), first_index + scan.frame_count)
    positions = [entry.pos for entry in video.index_entries if entry.pos <= (first.position or 0)]
    return replace(
        scan,
        start_position=max(positions, default=0),
        first_index=first_index,
        source_frame_count=frame_count,
        is_index_estimated=not is_exact,
    )


def _count_source_frames(scan: PacketScan, container: InputContainer, video: av.VideoStream) -> int:
    if _indexes_every_frame(container, video):
        return sum(not entry.is_discard for entry in video.index_entries)
    duration_s = (container.duration or 0) / av.time_base
    if video.duration:
        duration_s = video.duration * scan.tick_s
    return max(round(duration_s * _estimate_rate(scan, video)), scan.frame_count)


def _indexes_every_frame(container: InputContainer, video: av.VideoStream) -> bool:
    # A fragmented MP4 declares no frame count, and is indexed as it is read.
    return container.format.name.startswith("mov,") and video.frames > 0


def _estimate_rate(scan: PacketScan, video: av.VideoStream) -> Fraction:
    if video.average_rate:
        return to_fraction(video.average_rate)
    return 1 / ((scan.median_interval or 1) * scan.tick_s)


def _is_truncated(container: InputContainer, path: Path) -> bool:
    file_size = path.stat().st_size
    last_entries = [entry for stream in container.streams for entry in stream.index_entries[-1:]]
    if any(entry.pos + entry.size > file_size for entry in last_entries):
        return True
    if container.format.name == "mpegts":
        return all(file_size % length for length in PACKET_SIZES)
    return _read_declared_size(path) > file_size


def _read_declared_size(path: Path) -> int:
    """Returns the file size in an AVI or Matroska header, or 0. Truncation removes their index."""
    with path.open("rb") as file:
        magic = file.read(4)
        if magic == b"RIFF":
            length = int.from_bytes(file.read(4), "little")
            return 0 if length == 0xFFFFFFFF else 8 + length
        if magic == b"\x1a\x45\xdf\xa3":
            file.seek(0)
            file.seek(read_element_header(file)[1], 1)
            element_id, size = read_element_header(file)
            if element_id == SEGMENT_ID:
                return file.tell() + size
    return 0
