"""Parses the GoPro Metadata Format (GPMF): nested, big-endian key-length-value records."""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcam.io.gyro.log import STANDARD_GRAVITY_M_S2

# The key of a device, followed by the type code of a nested record.
_SIGNATURE = b"DEVC\0"
_HEADER = struct.Struct(">4scBH")
_DTYPES = {
    **{b"b": "i1", b"s": ">i2", b"l": ">i4", b"j": ">i8", b"f": ">f4"},
    **{b"B": "u1", b"S": ">u2", b"L": ">u4", b"J": ">u8", b"d": ">f8"},
}
_SENSOR_KEYS = (b"GYRO", b"ACCL")
_SI_FACTORS = {b"deg/s": math.radians(1), b"\xb0/s": math.radians(1), b"g": STANDARD_GRAVITY_M_S2}


class Record(NamedTuple):
    key: bytes
    type_code: bytes
    sample_size: int
    body: bytes

    def decode_numbers(self) -> Float[np.ndarray, "values"]:
        """Raises ValueError if the record is not numeric."""
        if self.type_code not in _DTYPES:
            raise ValueError(f"{self.key!r} has the non-numeric type {self.type_code!r}")
        with np.errstate(invalid="ignore"):  # Damaged floats can be signalling NaNs.
            return np.frombuffer(self.body, _DTYPES[self.type_code]).astype(float)

    def decode_text(self) -> bytes:
        return self.body.partition(b"\0")[0].strip()


Records = dict[bytes, Record]


class SensorBlock(NamedTuple):
    """The samples of one sensor in one payload. Absent fields are NaN."""

    values: Float[np.ndarray, "samples 3"]
    """In rad/s or m/s²."""
    total_count: float
    """TSMP: the sample count since the recording started, including this block."""
    timestamp_s: float
    """STMP: the camera's clock at the first sample."""
    tick_s: float
    """TICK: the camera's clock when the first sample was delivered, to a millisecond."""
    delay_s: float
    """TIMO, or zero."""


class Payload(NamedTuple):
    """The data that one device wrote in one interval of about a second. Absent fields are NaN."""

    device_id: bytes
    sensors: dict[bytes, SensorBlock]
    """The non-empty GYRO and ACCL streams."""
    has_damaged_gyro: bool
    frame_count: int
    """The sample count of SHUT, which has one sample per frame."""
    frame_timestamp_s: float
    """The STMP of SHUT: the camera's clock at the payload's first frame."""
    gps_time_s: float
    readout_ms: float


def is_gpmf(data: bytes) -> bool:
    return data.startswith(_SIGNATURE)


def parse_payloads(data: bytes) -> Iterator[Payload]:
    """Yields a payload for each complete DEVC record in `data`."""
    return map(_parse_payload, _iter_devices(data))


def parse_settings(data: bytes) -> Records:
    """Returns the records of a file header by key. The first device takes precedence."""
    settings: Records = {}
    for device in _iter_devices(data):
        for body in (device, *_get_stream_bodies(device)):
            settings = _index_records(body) | settings
    return settings


def get_number(records: Records, key: bytes, default: float = math.nan) -> float:
    """Returns the first value of record `key`, or `default` if it is absent or not numeric."""
    with suppress(LookupError, ValueError):
        if math.isfinite(value := records[key].decode_numbers()[0]):
            return float(value)
    return default


def get_text(records: Records, key: bytes) -> bytes:
    return records[key].decode_text() if key in records else b""


def _iter_devices(data: bytes) -> Iterator[bytes]:
    """Yields each DEVC body, searching for the next signature so that damage stays local."""
    offset = data.find(_SIGNATURE)
    while 0 <= offset <= len(data) - _HEADER.size:
        _, _, sample_size, sample_count = _HEADER.unpack_from(data, offset)
        start = offset + _HEADER.size
        end = start + sample_size * sample_count
        offset = data.find(_SIGNATURE, start)
        # A body that overlaps the next device or the end of the data is truncated.
        if end <= (len(data) if offset < 0 else offset):
            yield data[start:end]


def _iter_records(data: bytes) -> Iterator[Record]:
    """Yields the records of one nesting level, omitting a truncated last one."""
    offset = 0
    while offset + _HEADER.size <= len(data):
        key, type_code, sample_size, sample_count = _HEADER.unpack_from(data, offset)
        start, length = offset + _HEADER.size, sample_size * sample_count
        if start + length <= len(data):
            yield Record(key, type_code, sample_size, data[start : start + length])
        offset = start + length + -length % 4


def _index_records(data: bytes) -> Records:
    """Returns the records by key, concatenating those that repeat a key and its layout."""
    groups: dict[bytes, list[Record]] = {}
    for record in _iter_records(data):
        groups.setdefault(record.key, []).append(record)
    return {
        key: group[0]._replace(body=b"".join(r.body for r in group if r[:3] == group[0][:3]))
        for key, group in groups.items()
    }


def _get_stream_bodies(device: bytes) -> list[bytes]:
    return [record.body for record in _iter_records(device) if record.key == b"STRM"]


def _parse_payload(device: bytes) -> Payload:
    streams: dict[bytes, Records] = {}
    for records in map(_index_records, _get_stream_bodies(device)):
        streams = dict.fromkeys(records, records) | streams
    sensors = {}
    expected_keys = [key for key in _SENSOR_KEYS if key in streams and streams[key][key].body]
    for key in expected_keys:
        with suppress(ValueError):
            sensors[key] = _parse_sensor_block(streams[key], key)
    shutter = streams.get(b"SHUT", {})
    exposures = shutter.get(b"SHUT")
    return Payload(
        device_id=next((r.body for r in _iter_records(device) if r.key == b"DVID"), b""),
        sensors=sensors,
        has_damaged_gyro=b"GYRO" in expected_keys and b"GYRO" not in sensors,
        frame_count=len(exposures.body) // max(exposures.sample_size, 1) if exposures else 0,
        frame_timestamp_s=get_number(shutter, b"STMP") / 1e6,
        gps_time_s=_parse_gps_time_s(streams.get(b"GPSU", {})),
        readout_ms=get_number(streams.get(b"SROT", {}), b"SROT"),
    )


def _parse_sensor_block(records: Records, key: bytes) -> SensorBlock:
    """Raises ValueError if the samples or their SCAL divisor are malformed."""
    divisor = records[b"SCAL"].decode_numbers() if b"SCAL" in records else np.ones(1)
    if len(divisor) not in (1, 3) or not (np.isfinite(divisor) & (divisor != 0)).all():
        raise ValueError(f"SCAL is {divisor}; expected 1 or 3 finite, nonzero values")
    si_factor = _SI_FACTORS.get(get_text(records, b"SIUN") or get_text(records, b"UNIT"), 1)
    return SensorBlock(
        values=records[key].decode_numbers().reshape(-1, 3) * (si_factor / divisor),
        total_count=get_number(records, b"TSMP"),
        timestamp_s=get_number(records, b"STMP") / 1e6,
        tick_s=get_number(records, b"TICK") / 1e3,
        delay_s=get_number(records, b"TIMO", default=0),
    )


def _parse_gps_time_s(records: Records) -> float:
    """Returns GPSU as Unix time, or NaN without a fix, when the receiver's clock can jump."""
    if get_number(records, b"GPSF") >= 2:
        with suppress(ValueError):
            text = get_text(records, b"GPSU").decode("ascii")
            return datetime.strptime(text, "%y%m%d%H%M%S.%f").replace(tzinfo=UTC).timestamp()
    return math.nan
