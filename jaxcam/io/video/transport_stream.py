"""Verifies the sync bytes and continuity counters of an MPEG transport stream (ISO 13818-1)."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

PACKET_SIZES = (188, 192, 204)
_SYNC_BYTE, _NULL_PID = 0x47, 0x1FFF
_HEADER_BYTES = 6
_ALIGNMENT_SAMPLE_BYTES = 2**17
_CHUNK_PACKETS = 2**15


class TransportError(NamedTuple):
    position: int
    may_be_splice: bool
    """Whether only a counter jumps, at the start of a payload, as where files are joined."""


def find_transport_errors(path: Path, start: int, stop: int | None) -> Iterator[TransportError]:
    """Yields the errors between two file positions. Invalid runs have one at each end."""
    last_counters: dict[int, int] = {}
    with path.open("rb") as file:
        file.seek(start)
        packet_size, offset = _find_alignment(file.read(_ALIGNMENT_SAMPLE_BYTES))
        file.seek(start + offset)
        while stop is None or file.tell() < stop:
            position, data = file.tell(), file.read(_CHUNK_PACKETS * packet_size)
            if len(data) < _HEADER_BYTES:
                return
            windows = np.lib.stride_tricks.sliding_window_view(
                np.frombuffer(data, np.uint8), _HEADER_BYTES
            )
            for index, may_be_splice in _check_headers(windows[::packet_size], last_counters):
                if stop is None or position + index * packet_size < stop:
                    yield TransportError(position + index * packet_size, may_be_splice)


def _find_alignment(sample: bytes) -> tuple[int, int]:
    """Returns the packet size and the offset of the first sync byte."""
    sync_positions = np.flatnonzero(np.frombuffer(sample, np.uint8) == _SYNC_BYTE)
    counts = {size: np.bincount(sync_positions % size, minlength=1) for size in PACKET_SIZES}
    packet_size = max(counts, key=lambda size: counts[size].max())
    return packet_size, int(counts[packet_size].argmax())


def _check_headers(
    headers: np.ndarray, last_counters: dict[int, int]
) -> Iterator[tuple[int, bool]]:
    """Yields each error's packet index and `may_be_splice`. Updates `last_counters`, by PID."""
    sync, pid_high, pid_low, control, adaptation_size, adaptation_flags = headers.T.astype(np.int32)
    is_valid = (sync == _SYNC_BYTE) & (pid_high & 0x80 == 0)
    padded = np.pad(is_valid, 1, constant_values=True)
    for index in np.flatnonzero(~is_valid & (padded[:-2] | padded[2:])):
        yield int(index), False

    pids, starts_payload = (pid_high & 0x1F) << 8 | pid_low, pid_high & 0x40 != 0
    is_counted = is_valid & (control & 0x10 != 0) & (pids != _NULL_PID)
    declares_jump = (control & 0x20 != 0) & (adaptation_size > 0) & (adaptation_flags & 0x80 != 0)
    for pid in np.unique(pids[is_counted]):
        indices = np.flatnonzero(is_counted & (pids == pid))
        counters = control[indices] & 0x0F
        # A packet may be sent twice, with the same counter.
        has_jump = np.diff(counters, prepend=last_counters.get(pid, counters[0])) % 16 > 1
        last_counters[pid] = counters[-1]
        for index in indices[has_jump & ~declares_jump[indices]]:
            yield int(index), bool(starts_payload[index])
