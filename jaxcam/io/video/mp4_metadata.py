"""Adds boxes that PyAV cannot write to a finished MP4 or MOV file.

The muxer reserves their space, as padding in the video track's title. The `moov` box thus keeps
its size, so that no media data moves and no chunk offset changes.
"""

import re
import struct
from collections.abc import Callable, Mapping
from io import BytesIO
from pathlib import Path

from jaxcam.io.video.mp4_boxes import HEADER_SIZE, encode_box, seek_box_body

# FFmpeg writes these in both formats.
_STANDARD_KEY = re.compile(
    r"(title|artist|album|date|comment|description|genre|copyright|location|keywords"
    r"|creation_time|timecode)(-\w{3})?"
)
_APPLE_KEYS = "make", "model"
_APPLE_PREFIX = "com.apple.quicktime."
_SAMPLE_TABLE_PATH = b"trak", b"mdia", b"minf", b"stbl", b"stsd"
# The version, the flags and the entry count.
_SAMPLE_DESCRIPTION_HEADER_SIZE = 8
# The size of a visual sample entry before its child boxes.
_SAMPLE_ENTRY_SIZE = 86
_UTF8_DATA_TYPE = 1


class ExtraBoxes:
    """For a file whose first track is the video.

    Args:
        sample_entry_boxes: Encoded boxes for the video's sample entry.
        tags: The container's tags. Those that FFmpeg does not write become QuickTime metadata.
        title: The video track's title, which can be empty.
    """

    def __init__(self, sample_entry_boxes: bytes, tags: Mapping[str, str], title: str) -> None:
        self._sample_entry_boxes, self._title = sample_entry_boxes, title
        self._meta_box = _encode_meta_box(tags)
        self.size = len(sample_entry_boxes) + len(self._meta_box)

    @property
    def padded_title(self) -> str:
        return self._title + " " * self.size

    def insert_metadata(self, path: Path) -> None:
        """Edits `path`, whose video track has the title `padded_title`."""
        with path.open("r+b") as file:
            end = seek_box_body(file, b"moov", path.stat().st_size)
            assert end is not None
            start = file.tell()
            body = file.read(end - start)
            body = _edit_box(body, (b"trak", b"udta"), self._remove_padding)
            body = _edit_box(body, _SAMPLE_TABLE_PATH, self._extend_sample_entry) + self._meta_box
            assert len(body) == end - start
            file.seek(start)
            file.write(body)

    def _remove_padding(self, user_data: bytes) -> bytes:
        user_data = _edit_box(user_data, (b"name",), lambda name: name[: -self.size])
        return user_data.replace(encode_box(b"name"), encode_box(b"free"))

    def _extend_sample_entry(self, description: bytes) -> bytes:
        header_size = _SAMPLE_DESCRIPTION_HEADER_SIZE
        header, entry = description[:header_size], description[header_size:]
        # MOV ends the child boxes with four zero bytes, after which nothing is read.
        offset = _SAMPLE_ENTRY_SIZE
        while size := int.from_bytes(entry[offset : offset + 4]):
            offset += size
        parts = entry[HEADER_SIZE:offset], self._sample_entry_boxes, entry[offset:]
        return header + encode_box(entry[4:HEADER_SIZE], *parts)


def _encode_meta_box(tags: Mapping[str, str]) -> bytes:
    """Returns QuickTime's `moov/meta`. FFmpeg can only write it in `udta`, which Apple ignores."""
    values = {
        _get_quicktime_key(key): value
        for key, value in tags.items()
        if not _STANDARD_KEY.fullmatch(key.lower())
    }
    if not values:
        return b""
    keys = [encode_box(b"mdta", key.encode(errors="replace")) for key in values]
    data_header = struct.pack(">2I", _UTF8_DATA_TYPE, 0)
    items = [
        encode_box(
            number.to_bytes(4), encode_box(b"data", data_header, value.encode(errors="replace"))
        )
        for number, value in enumerate(values.values(), 1)
    ]
    return encode_box(
        b"meta",
        encode_box(b"hdlr", bytes(8), b"mdta", bytes(14)),
        encode_box(b"keys", struct.pack(">2I", 0, len(keys)), *keys),
        encode_box(b"ilst", *items),
    )


def _get_quicktime_key(key: str) -> str:
    # Matroska stores keys in uppercase.
    key = key.lower().replace("iso6709", "ISO6709") if key.isupper() else key
    return _APPLE_PREFIX + key if key in _APPLE_KEYS else key


def _edit_box(boxes: bytes, box_types: tuple[bytes, ...], edit: Callable[[bytes], bytes]) -> bytes:
    """Applies `edit` to the body of the first box nested as `box_types`, and updates the sizes."""
    if not box_types:
        return edit(boxes)
    end = seek_box_body(file := BytesIO(boxes), box_types[0], len(boxes))
    assert end is not None, f"the muxer wrote no {box_types[0]} box"
    start = file.tell()
    body = _edit_box(boxes[start:end], box_types[1:], edit)
    return boxes[: start - HEADER_SIZE] + encode_box(box_types[0], body) + boxes[end:]
