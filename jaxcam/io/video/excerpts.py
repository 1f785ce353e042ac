"""Selects the frames between two times, and the positions to seek to before reading them."""

import math
from bisect import bisect_left
from collections.abc import Generator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

from jaxcam.errors import JaxcamError
from jaxcam.io.video.clip import Frame, ReadOptions, SeekPoint
from jaxcam.io.video.packet_scan import PacketScan
from jaxcam.io.video.timestamps import DUPLICATE_TOLERANCE_S

# Matroska rounds timestamps to milliseconds, and so do users.
_BOUNDARY_TOLERANCE_S = Fraction(1, 2000)
# Muxers store audio up to about a second away from the video of the same time.
_TRACK_PREROLL_S = 2


def select_indices(
    path: Path, times_s: Sequence[float], options: ReadOptions, rate: Fraction
) -> range:
    """Returns the indices of the selected frames, given their sorted times since the first one."""
    tolerance_s = float(min(_BOUNDARY_TOLERANCE_S, 1 / (4 * rate)))
    bounds_s = options.start or 0, options.end or math.inf
    indices = range(*(bisect_left(times_s, bound_s - tolerance_s) for bound_s in bounds_s))
    if indices.start == len(times_s):
        raise JaxcamError(
            f"start={options.start:g} is after the last frame of {path}, at {times_s[-1]:.3f} s"
        )
    if not indices:
        raise JaxcamError(
            f"{path} has no frame from start={options.start or 0:g} to end={options.end:g}; "
            f"the next is at {times_s[indices.start]:.3f} s"
        )
    return indices


def trim_frames(frames: Generator[Frame], first_pts: int, end_pts: float) -> Generator[Frame]:
    """Yields the frames in the interval, shifted to start at 0. Consumes all of `frames`."""
    with closing(frames):
        for frame in frames:
            if first_pts <= frame.pts < end_pts:
                yield frame._replace(pts=frame.pts - first_pts)


def list_packet_timestamps(scan: PacketScan) -> list[int] | None:
    """Returns the frames' sorted pts, or None if they need repair, which requires decoding."""
    timestamps = sorted(
        packet.pts for packet in scan.packets if packet.pts is not None and not packet.is_discard
    )
    is_valid = len(timestamps) == scan.frame_count and all(
        (later - earlier) * scan.tick_s >= DUPLICATE_TOLERANCE_S
        for earlier, later in pairwise(timestamps)
    )
    return timestamps if is_valid and scan.has_monotonic_clock else None


def find_frame_seek_point(scan: PacketScan, start_pts: float) -> SeekPoint | None:
    """Returns the last key frame up to `start_pts`, or None if decoding must start at the first."""
    if not scan.can_seek:
        return None
    for index, packet in reversed(list(enumerate(scan.packets, scan.first_index))):
        offset = packet.position if scan.seeks_by_bytes else packet.pts
        is_candidate = packet.is_keyframe and packet.pts is not None and packet.pts <= start_pts
        if is_candidate and offset is not None and index > 0:
            return SeekPoint(offset, scan.seeks_by_bytes, index)
    return None


def find_track_seek_point(scan: PacketScan, start_pts: float) -> SeekPoint | None:
    """Returns a position before all audio from `start_pts` on, or None for the file's start."""
    preroll_pts = start_pts - _TRACK_PREROLL_S / scan.tick_s
    if scan.seeks_by_bytes or scan.first_index == 0:
        return find_frame_seek_point(scan, preroll_pts)
    is_possible = scan.can_seek and preroll_pts > 0
    return SeekPoint(math.floor(preroll_pts), is_byte_offset=False) if is_possible else None
