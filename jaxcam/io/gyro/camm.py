"""Parses Google's Camera Motion Metadata (CAMM) track. All fields are little-endian."""

import struct
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxcam.io.gyro.log import GyroLog, build_accelerometer_log, build_gyro_log
from jaxcam.io.gyro.readout import estimate_readout_xy_s
from jaxcam.io.video.clip import DataPacket

# A record starts with a reserved uint16 and a uint16 type, which determines its size.
_HEADER_SIZE = 4
_RECORD_SIZES = (16, 12, 16, 16, 16, 28, 60, 16)
_EXPOSURE, _GYRO, _ACCELERATION = 1, 2, 3
_FIELDS = {
    # The exposure time is skipped; the rolling shutter skew follows it, in nanoseconds.
    _EXPOSURE: struct.Struct("<4xi"),
    _GYRO: struct.Struct("<3f"),
    _ACCELERATION: struct.Struct("<3f"),
}


def is_camm(data: bytes) -> bool:
    """Returns whether `data` consists of complete CAMM records."""
    return sum(_HEADER_SIZE + len(body) for _, body in _iter_records(data)) == len(data)


def read_track(path: Path, packets: Iterable[DataPacket]) -> GyroLog | None:
    """Returns None if the track has no gyro records."""
    rows = {record_type: array("d") for record_type in _FIELDS}
    for packet in packets:
        for record_type, body in _iter_records(packet.data):
            if record_type in _FIELDS:
                rows[record_type].extend((packet.start_s, *_FIELDS[record_type].unpack(body)))
    if not rows[_GYRO]:
        return None
    gyro, acceleration = (np.reshape(rows[key], (-1, 4)) for key in (_GYRO, _ACCELERATION))
    return build_gyro_log(str(path), gyro[:, 0], gyro[:, 1:])._replace(
        readout_xy_s=estimate_readout_xy_s(np.array(rows[_EXPOSURE][1::2]) / 1e6),
        accelerometer=build_accelerometer_log(acceleration[:, 0], acceleration[:, 1:]),
    )


def _iter_records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the type and body of each record, up to the first unknown or truncated one."""
    offset = 0
    while offset + _HEADER_SIZE <= len(data):
        reserved, record_type = struct.unpack_from("<HH", data, offset)
        if reserved or record_type >= len(_RECORD_SIZES):
            return
        if (end := offset + _RECORD_SIZES[record_type]) > len(data):
            return
        yield record_type, data[offset + _HEADER_SIZE : end]
        offset = end
