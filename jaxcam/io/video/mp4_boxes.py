"""Reads and encodes ISO base media (MP4, MOV) boxes that FFmpeg does not expose."""

import struct
from pathlib import Path
from typing import BinaryIO

from jaxcam.io import limits

_FIRST_BOX_TYPES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_HEADER = struct.Struct(">I4s")
HEADER_SIZE = _HEADER.size


def is_mp4(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    return header[4:] in _FIRST_BOX_TYPES and header[:1] == b"\0"


def read_box(path: Path, *box_types: bytes) -> bytes:
    """Returns the body of the box nested as `box_types`, or no bytes if it is absent."""
    with path.open("rb") as file:
        end = path.stat().st_size
        for box_type in box_types:
            if (end := seek_box_body(file, box_type, end)) is None:
                return b""
        return file.read(min(end - file.tell(), limits.SETTINGS.maximum))


def encode_box(box_type: bytes, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return _HEADER.pack(HEADER_SIZE + len(body), box_type) + body


def seek_box_body(file: BinaryIO, box_type: bytes, parent_end: int) -> int | None:
    """Seeks to the body of the next `box_type` box and returns its end offset."""
    while (start := file.tell()) + _HEADER.size <= parent_end:
        size, actual_type = _HEADER.unpack(file.read(_HEADER.size))
        # Size 1 means that a 64-bit size follows; size 0 extends to the end of the parent.
        size = int.from_bytes(file.read(8)) if size == 1 else size or parent_end - start
        end = min(start + size, parent_end)
        if end < file.tell():
            break
        if actual_type == box_type:
            return end
        file.seek(end)
    return None
