"""Lists the blocks of a Matroska file from its element headers, independently of the demuxer."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from jaxcam.io.video.matroska_metadata import SEGMENT_ID, read_element_header

_CLUSTER, _BLOCK_GROUP = bytes.fromhex("1f43b675"), b"\xa0"
_BLOCKS = b"\xa1", b"\xa3"
# RFC 9559: the EBML header, the other children of a segment, a cluster and a block group, and
# the void and CRC-32 elements.
_SKIPPED_IDS = frozenset(
    bytes.fromhex(element_id)
    for group in (
        "1a45dfa3 114d9b74 1549a966 1654ae6b 1c53bb6b 1941a469 1043a770 1254c367",
        "e7 5854 a7 ab",
        "a2 75a1 9b fa fb fd a4 75a2 8e c8",
        "ec bf",
    )
    for element_id in group.split()
)
_MAX_HEADER_BYTES = 12


class BlockLayout(NamedTuple):
    positions_by_track: dict[int, list[int]]
    """Of each block's body, which FFmpeg reports as the position of its packet."""
    error_position: int | None = None
    """Of the first invalid element, after which no block is listed."""
    is_error_in_cluster: bool = False


def read_block_layout(path: Path, start: int, stop: float) -> BlockLayout:
    """Reads the elements from the position `start`, which is 0 or a cluster's, up to `stop`."""
    positions, cluster_end, file_size = defaultdict(list), 0, path.stat().st_size
    # A live recording can end inside a header.
    stop = min(stop, file_size - _MAX_HEADER_BYTES)
    # A small buffer, because only the headers are read.
    with path.open("rb", buffering=512) as file:
        file.seek(start)
        while (position := file.tell()) < stop:
            element_id, size = read_element_header(file)
            body_position, is_in_cluster = file.tell(), position < cluster_end
            end = body_position + size
            if is_in_cluster and end > cluster_end:
                return BlockLayout(positions, position, True)
            if element_id == SEGMENT_ID:
                stop = min(stop, end) if size else stop
            elif element_id == _CLUSTER:
                cluster_end = end
            elif element_id in _BLOCKS or element_id in _SKIPPED_IDS:
                if end > file_size:
                    return BlockLayout(positions, position)
                if element_id in _BLOCKS:
                    # A track number below 128 is one byte with its top bit set.
                    positions[int.from_bytes(file.read(1)) ^ 0x80].append(body_position)
                file.seek(end)
            elif element_id != _BLOCK_GROUP:
                return BlockLayout(positions, position, is_in_cluster)
    return BlockLayout(positions)
