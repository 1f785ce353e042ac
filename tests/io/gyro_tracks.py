"""Encoders for GPMF payloads, CAMM records and MP4 files with a data track."""

import io
import struct
from functools import cache

import av
import numpy as np

SCALE = 1000


def encode_record(key, type_code, sample_size, body):
    header = key + struct.pack(">cBH", type_code, sample_size, len(body) // sample_size)
    return header + body + bytes(-len(body) % 4)


def encode_nested(key, *records):
    return encode_record(key, b"\0", 4, b"".join(records))


def encode_fields(**fields):
    """Encodes each field that is not None as text, float32, uint64 (STMP) or uint32."""
    records = []
    for key, value in fields.items():
        if isinstance(value, str):
            records.append(encode_record(key.encode(), b"c", 1, value.encode("latin-1")))
        elif value is not None:
            type_code, dtype = (b"J", ">u8") if key == "STMP" else (b"L", ">u4")
            if isinstance(value, float):
                type_code, dtype = b"f", ">f4"
            body = np.array(value, dtype).tobytes()
            records.append(encode_record(key.encode(), type_code, len(body), body))
    return b"".join(records)


def encode_sensor(key, values, **fields):
    samples = encode_record(key, b"s", 6, (values * SCALE).round().astype(">i2").tobytes())
    return encode_nested(b"STRM", encode_fields(**{"SCAL": SCALE} | fields), samples)


def encode_payload(rates, *streams, device_id=1, frame_count=0, frame_stmp=None, **gyro_fields):
    if frame_count:
        exposures = encode_record(b"SHUT", b"f", 4, bytes(4 * frame_count))
        streams += (encode_nested(b"STRM", encode_fields(STMP=frame_stmp), exposures),)
    gyro = encode_sensor(b"GYRO", rates, **gyro_fields)
    return encode_nested(b"DEVC", encode_fields(DVID=device_id), *streams, gyro)


def encode_camm(record_type, layout, *values):
    return struct.pack(f"<HH{layout}", 0, record_type, *values)


def encode_box(box_type, *parts):
    body = b"".join(part if isinstance(part, bytes) else struct.pack(">I", part) for part in parts)
    return struct.pack(">I4s", 8 + len(body), box_type) + body


@cache
def encode_video():
    """Returns an MP4 file of three frames with its moov box last."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 30, width=16, height=16)
        for _ in range(3):
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def write_video_with_track(path, tag, packets, durations_ms, *, settings=None, edits_ms=()):
    """Writes the data track's boxes directly, since PyAV cannot set its codec tag.

    The packets end the file, so truncating it loses only packets. `settings` are the fields of
    the GPMF header. `edits_ms` are pairs of duration and media time, with -1 for an empty edit.
    """
    video = encode_video()
    moov_offset = video.rindex(b"moov") - 4
    # The header replaces the video's own udta box, which is the last one in moov.
    video_boxes = video[moov_offset + 8 : video.rindex(b"udta") - 4]
    header = encode_nested(b"DEVC", encode_fields(DVID=1, **settings or {}))
    user_data = encode_box(b"udta", encode_box(b"FIRM", b"HD8"), encode_box(b"GPMF", header))
    count = len(packets)
    durations_ms = np.broadcast_to(durations_ms, count).tolist()
    edits = [struct.pack(">IiI", *edit, 1 << 16) for edit in edits_ms]

    def encode_moov(packet_offset):
        sample_table = encode_box(
            b"stbl",
            encode_box(b"stsd", 0, 1, encode_box(tag, 0, 1, 0)),
            encode_box(b"stts", 0, count, *(struct.pack(">II", 1, d) for d in durations_ms)),
            encode_box(b"stsc", 0, 1, 1, count, 1),
            encode_box(b"stsz", 0, 0, count, *map(len, packets)),
            encode_box(b"stco", 0, 1, packet_offset),
        )
        references = encode_box(b"dinf", encode_box(b"dref", 0, 1, encode_box(b"url ", 1)))
        media = encode_box(
            b"mdia",
            encode_box(b"mdhd", 0, 0, 0, 1000, sum(durations_ms), 0),
            encode_box(b"hdlr", 0, 0, b"meta", 0, 0, 0, b"Motion\0"),
            encode_box(b"minf", encode_box(b"nmhd", 0), references, sample_table),
        )
        track = encode_box(
            b"trak",
            encode_box(b"tkhd", 3, 0, 0, 2, 0, sum(durations_ms), bytes(60)),
            encode_box(b"edts", encode_box(b"elst", 0, len(edits), *edits)) if edits else b"",
            media,
        )
        return encode_box(b"moov", video_boxes, track, user_data)

    moov = encode_moov(moov_offset + len(encode_moov(0)) + 8)
    path.write_bytes(video[:moov_offset] + moov + encode_box(b"mdat", *packets))
    return path
