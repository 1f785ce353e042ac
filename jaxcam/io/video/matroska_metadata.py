"""Adds elements that PyAV cannot write to the video track of a finished Matroska or WebM file.

As in `mp4_metadata`, the muxer reserves their space as padding in the track's title, so that no
other element moves.
"""

import zlib
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

SEGMENT_ID = b"\x18\x53\x80\x67"
_TRACKS, _TRACK_ENTRY = b"\x16\x54\xae\x6b", b"\xae"
_NAME, _VIDEO, _VOID, _CRC_32 = b"\x53\x6e", b"\xe0", b"\xec", b"\xbf"
_CRC_32_HEADER = _CRC_32 + b"\x84"
_SIZE_WIDTH = 8
# Covers a void element's header and two widened size fields.
_SLACK_BYTES = 32


class ExtraElements:
    """For a file whose first track is the video, whose `title` can be empty."""

    def __init__(self, video_elements: bytes, title: str) -> None:
        self._video_elements, self._title = video_elements, title
        self.size = len(video_elements) + _SLACK_BYTES if video_elements else 0

    @property
    def padded_title(self) -> str:
        return self._title + " " * self.size

    def insert_metadata(self, path: Path) -> None:
        """Edits `path`, whose video track has the title `padded_title`."""
        with path.open("r+b") as file:
            _seek_element_body(file, SEGMENT_ID)
            size = _seek_element_body(file, _TRACKS)
            start, tracks = file.tell(), BytesIO(file.read(size))
            entry_size = _seek_element_body(tracks, _TRACK_ENTRY)
            entry = self._edit_track_entry(tracks.read(entry_size))
            tracks.seek(-entry_size, 1)
            tracks.write(entry)
            body = tracks.getvalue()
            if body.startswith(_CRC_32_HEADER):
                content = body[len(_CRC_32_HEADER) + 4 :]
                body = _CRC_32_HEADER + zlib.crc32(content).to_bytes(4, "little") + content
            file.seek(start)
            file.write(body)

    def _edit_track_entry(self, entry: bytes) -> bytes:
        file, edited = BytesIO(entry), b""
        while (start := file.tell()) < len(entry):
            element_id, size = read_element_header(file)
            body = file.read(size)
            if element_id == _NAME:
                edited += encode_element(_NAME, body[: -self.size]) if self._title else b""
            elif element_id == _VIDEO:
                edited += encode_element(_VIDEO, body, self._video_elements)
            else:
                edited += entry[start : file.tell()]
        unused_size = len(entry) - len(edited) - len(encode_element(_VOID))
        return edited + encode_element(_VOID, bytes(unused_size))


def encode_element(element_id: bytes, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return element_id + (1 << 7 * _SIZE_WIDTH | len(body)).to_bytes(_SIZE_WIDTH) + body


def read_element_header(file: BinaryIO) -> tuple[bytes, int]:
    """Returns an ID and a size, which is 0 for the all-ones value of a live recording."""
    element_id, size = _read_variable_width(file), _read_variable_width(file)
    mask = 2 ** (7 * len(size)) - 1
    return element_id, (int.from_bytes(size) & mask) % mask if size else 0


def _read_variable_width(file: BinaryIO) -> bytes:
    first = file.read(1)
    return first + file.read(8 - int.from_bytes(first).bit_length())


def _seek_element_body(file: BinaryIO, element_id: bytes) -> int:
    """Seeks to the body of the next such element, and returns its size."""
    while (header := read_element_header(file))[0] != element_id:
        assert header[0], f"the muxer wrote no element {element_id.hex()}"
        file.seek(header[1], 1)
    return header[1]
