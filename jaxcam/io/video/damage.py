"""Detects damage to Matroska and MPEG-TS containers that hides whole frames.

FFmpeg's demuxers resynchronize without an error, and a gap in the timestamps alone is also what
a variable frame rate looks like. So the container's structure is verified here.
"""

import logging
import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import compress, pairwise, takewhile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from jaxcam.errors import JaxcamError
from jaxcam.io.video.matroska_blocks import read_block_layout
from jaxcam.io.video.packet_scan import PacketScan
from jaxcam.io.video.transport_stream import find_transport_errors

_log = logging.getLogger(__name__)

# In typical frame intervals. Telecine alternates between intervals that differ by 0.5.
_MIN_GAP = 0.6
# A stream with gaps in a larger share of its intervals has a variable rate.
_MAX_GAP_SHARE = 0.05


class _Damage(NamedTuple):
    packet_index: int
    """In the scan, of the last video packet before the damage."""
    has_lost_frames: bool
    """Otherwise a loss is possible, but not certain."""


def check_container(
    path: Path, scan: PacketScan, first_frame_index: int = 0, end_pts: float = math.inf
) -> None:
    """Raises JaxcamError if frames are lost from `first_frame_index` until the stream's `end_pts`.

    Logs a warning for other damage there.
    """
    first_index = max(first_frame_index - scan.first_index, 0)
    if scan.format_name == "mpegts":
        found = _find_transport_stream_damage(path, scan, first_index)
    elif scan.format_name.startswith("matroska"):
        found = _find_matroska_damage(path, scan)
    else:
        return
    found = [d for d in found if (scan.packets[d.packet_index].pts or 0) < end_pts]
    if not found:
        return
    damage = max(found, key=lambda damage: damage.has_lost_frames)
    index = scan.first_index + damage.packet_index
    if damage.has_lost_frames:
        raise JaxcamError(
            f"{path} is damaged near frame {index}: its container has lost frames there; "
            "--start and --end can select an intact range"
        )
    _log.warning("%s is damaged or spliced near frame %d, and may lack frames there", path, index)


def check_first_frame(path: Path, scan: PacketScan, first_decoded_pts: float) -> None:
    """Warns about packets before the first decoded frame, given a scan from the file's start.

    They are not an error, because a recording may begin between two key frames.
    """
    timestamps = [p.pts for p in scan.packets if p.pts is not None and not p.is_discard]
    skipped = list(takewhile(lambda pts: pts != first_decoded_pts, timestamps))
    if 0 < len(skipped) < len(timestamps) and skipped[0] < first_decoded_pts:
        _log.warning(
            "%s: its first %d frames cannot be decoded, and are omitted", path, len(skipped)
        )


def _find_matroska_damage(path: Path, scan: PacketScan) -> Iterator[_Damage]:
    positions = [packet.position or 0 for packet in scan.packets]
    stop = math.inf if scan.reaches_end else positions[-1]
    layout = read_block_layout(path, scan.start_position, stop)

    def locate_damage(position: int, has_lost_frames: bool) -> _Damage:
        return _Damage(max(bisect_right(positions, position) - 1, 0), has_lost_frames)

    demuxed = set(positions)
    for track_number, block_positions in layout.positions_by_track.items():
        if not demuxed.isdisjoint(block_positions):
            # A seek skips the blocks of its cluster that precede the key frame.
            first_position = positions[0] if scan.start_position else 0
            hidden = (p for p in block_positions if p >= first_position and p not in demuxed)
            yield from (locate_damage(position, True) for position in hidden)
        elif track_number > scan.stream_count and len(block_positions) == 1:
            yield locate_damage(block_positions[0], True)
    if layout.error_position is not None:
        is_among_frames = layout.is_error_in_cluster or layout.error_position < positions[-1]
        yield locate_damage(layout.error_position, is_among_frames)


def _find_transport_stream_damage(
    path: Path, scan: PacketScan, first_index: int
) -> Iterator[_Damage]:
    timed = [
        (index, packet.position, packet.dts)
        for index, packet in enumerate(scan.packets[first_index:], first_index)
        if packet.position is not None and packet.dts is not None
    ]
    if len(timed) < 2:
        return
    indices, positions, _ = zip(*timed, strict=True)
    steps = [(b[0] - a[0], b[2] - a[2]) for a, b in pairwise(timed)]
    interval = median(duration / count for count, duration in steps)
    has_gap = [duration > (count + _MIN_GAP) * interval for count, duration in steps]
    start, stop = positions[0] if first_index else 0, None if scan.reaches_end else positions[-1]
    for error in find_transport_errors(path, start, stop):
        step_index = max(bisect_right(positions, error.position) - 1, 0)
        # A counter reveals the loss at its stream's next packet, which can follow the gap.
        nearby = range(max(step_index - 2, 0), min(step_index + 2, len(steps)))
        if gaps := [index for index in nearby if has_gap[index]]:
            is_splice = error.may_be_splice and scan.packets[indices[gaps[0] + 1]].is_keyframe
            yield _Damage(indices[gaps[0]], not is_splice)
        elif not error.may_be_splice:
            yield _Damage(indices[step_index], False)
    # A counter has 4 bits, so it does not reveal the loss of a multiple of 16 packets.
    if sum(has_gap) <= _MAX_GAP_SHARE * len(has_gap):
        yield from (_Damage(index, False) for index in compress(indices, has_gap))
