"""Demuxes the timed metadata tracks of a video, skipping its video and audio packets."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import Discard, Stream

from jaxcam.errors import JaxcamError
from jaxcam.io.limits import Limit
from jaxcam.io.video.clip import DataPacket
from jaxcam.io.video.containers import open_for_metadata

# The first packets of a track can be damaged, or of a vendor's own type.
_MAX_PROBE_PACKETS = 16


def identify_tracks[Format](
    path: Path, matchers: Mapping[Format, Callable[[bytes], bool]]
) -> dict[int, Format]:
    """Maps the index of each data stream to the key of the matcher that accepts its packets.

    PyAV does not expose the codec tag of a data stream, so the content has to identify it.
    """
    formats: dict[int, Format] = {}
    packet_counts = Counter[int]()
    with open_for_metadata(path) as container:
        pending = {stream.index for stream in container.streams.data}
        for packet in _demux_streams(path, container, list(container.streams.data)):
            index, data = packet.stream_index, bytes(packet)
            packet_counts[index] += 1
            for key, matches in matchers.items():
                if matches(data):
                    formats[index] = key
            if index in formats or packet_counts[index] == _MAX_PROBE_PACKETS:
                container.streams[index].discard = Discard.all
                pending.discard(index)
            if not pending:
                break
    return dict(sorted(formats.items()))


def read_packets(path: Path, stream_index: int, limit: Limit) -> Generator[DataPacket, None, None]:
    """Yields a stream's packets, timed from the first video frame after the edit list's offset."""
    with open_for_metadata(path) as container:
        stream = container.streams[stream_index]
        limit.check_bytes(path, sum(entry.size for entry in stream.index_entries))
        origin_s = _get_video_start_s(container)
        tick_s = float(stream.time_base or 0)
        for packet in _demux_streams(path, container, [stream]):
            if packet.pts is not None:
                start_s, duration_s = packet.pts * tick_s, (packet.duration or 0) * tick_s
                yield DataPacket(start_s - origin_s, duration_s, bytes(packet))


def _get_video_start_s(container: InputContainer) -> float:
    for video in container.streams.video[:1]:
        # Frames that an edit list trims have negative times and are not displayed.
        return float(max(video.start_time or 0, 0) * (video.time_base or 0))
    return 0.0


def _demux_streams(
    path: Path, container: InputContainer, streams: list[Stream]
) -> Iterator[av.Packet]:
    """Yields non-empty packets. The demuxer does not read the data of any other stream."""
    if not streams:
        return
    indices = {stream.index for stream in streams}
    for stream in container.streams:
        stream.discard = Discard.default if stream.index in indices else Discard.all
    try:
        yield from (packet for packet in container.demux(*streams) if packet.size)
    except av.FFmpegError as error:
        raise JaxcamError(f"{path} is truncated or damaged") from error
