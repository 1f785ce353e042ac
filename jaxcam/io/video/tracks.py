"""Copies a source's audio, subtitles, other video tracks and chapters to an output container."""

import logging
from collections.abc import Collection, Iterator
from io import BytesIO
from pathlib import Path

import av
from av.container import InputContainer, OutputContainer
from av.stream import Discard, Disposition, Stream

from jaxcam.io.location import contains_location
from jaxcam.io.video.audio import AudioTranscoder
from jaxcam.io.video.clip import SeekPoint
from jaxcam.io.video.containers import (
    get_origin_s,
    get_video_stream,
    open_container,
    seek_container,
)
from jaxcam.io.video.tags import TagFilter
from jaxcam.io.video.track_timing import PacketTrimmer, TrackTiming, get_decoding_time_s

_log = logging.getLogger(__name__)

# Their packets are image files, which can have EXIF data.
_IMAGE_CODECS = "mjpeg", "png", "tiff", "webp"
_EXIF_MARKERS = b"Exif\0\0", b"eXIf", b"EXIF"
_MIN_CLOCK_RESET_S = 0.25
# A muxer may store a subtitle this long after the audio of the same time.
_MAX_INTERLEAVE_S = 2


def warn_uncopied_tracks(source: InputContainer, path: Path) -> None:
    """Names the tracks of `source`, the file at `path`, that no output contains."""
    # Timecode and chapters are written again from the tags.
    data_streams = [
        stream
        for stream in source.streams.data
        if "timecode" not in stream.metadata and stream.discard != Discard.all
    ]
    if data_streams:
        _log.warning("%s: its data tracks (gyro, GPS or other telemetry) are omitted", path)
    if source.streams.attachments or any(map(_is_cover_art, source.streams.video)):
        _log.warning("%s: its cover art and attachments are omitted", path)


def warn_tracks_omitted(path: Path, target: Path) -> None:
    """For a `target` that stores nothing but the frames of the file at `path`."""
    with open_container(path, probe_frames=False) as source:
        warn_uncopied_tracks(source, path)
        if types := dict.fromkeys(stream.type for stream in _list_copyable_streams(source, path)):
            names = " and ".join(name.replace("video", "other video") for name in types)
            _log.warning("%s cannot store the %s tracks, which are omitted", target, names)


def _is_cover_art(stream: Stream) -> bool:
    return bool(stream.disposition & Disposition.attached_pic)


def _list_copyable_streams(source: InputContainer, path: Path) -> list[Stream]:
    main_index = get_video_stream(source, path).index
    videos = [s for s in source.streams.video if s.index != main_index and not _is_cover_art(s)]
    return [*source.streams.audio, *source.streams.subtitles, *videos]


def _find_streams_with_location(path: Path, streams: list[Stream]) -> set[int]:
    """Returns the indices of subtitles with coordinates, and of image tracks with EXIF data."""
    indices = [
        stream.index
        for stream in streams
        if stream.type == "subtitle" or (stream.codec_context and stream.name in _IMAGE_CODECS)
    ]
    if not indices:
        return set()
    with open_container(path, probe_frames=False) as container:
        _discard_other_streams(container, indices)
        return {
            packet.stream_index
            for packet in container.demux(*(container.streams[index] for index in indices))
            if (
                contains_location(bytes(packet).decode(errors="replace"))
                if packet.stream and packet.stream.type == "subtitle"
                else any(marker in bytes(packet) for marker in _EXIF_MARKERS)
            )
        }


def _discard_other_streams(container: InputContainer, indices: Collection[int]) -> None:
    """Lets the demuxer skip their data."""
    for stream in container.streams:
        if stream.index not in indices:
            stream.discard = Discard.all


class TrackCopier:
    """Interleaves the other tracks of `source`, the file at `path`, with the video."""

    def __init__(
        self,
        source: InputContainer,
        path: Path,
        output: OutputContainer,
        tag_filter: TagFilter,
        timing: TrackTiming,
        seek_point: SeekPoint | None,
    ) -> None:
        self._source, self._path, self._output = source, path, output
        self._tag_filter, self._timing = tag_filter, timing
        self._targets: dict[int, Stream] = {}
        self._transcoders: dict[int, AudioTranscoder] = {}
        streams = _list_copyable_streams(source, path)
        omitted = set() if tag_filter.keep_location else _find_streams_with_location(path, streams)
        for stream in streams:
            if stream.index in omitted:
                message = "%s: %s track %d can reveal a location, and needs --keep-location"
                _log.warning(message, path, stream.type, stream.index)
            else:
                self._add_stream(stream)
        self._copy_chapters()
        if seek_point and self._can_seek():
            seek_container(source, get_video_stream(source, path), seek_point)
        self._packets = self._iter_output_packets()
        self._copied_until_s = float("-inf")

    def copy_until(self, time_s: float) -> None:
        """Muxes packets up to and including the first at or after `time_s`."""
        while self._copied_until_s < time_s and (packet := next(self._packets, None)) is not None:
            self._copied_until_s = float((packet.dts or 0) * packet.time_base)
            self._output.mux(packet)

    @property
    def _has_edit_lists(self) -> bool:
        return self._output.format.name in ("mp4", "mov")

    def _can_seek(self) -> bool:
        """Only MP4 and MOV seek each stream separately, to its current cue or last key frame."""
        is_audio_only = all(target.type == "audio" for target in self._targets.values())
        return is_audio_only or self._source.format.name.startswith("mov,")

    def _copy_chapters(self) -> None:
        chapters = []
        for chapter in self._source.chapters():
            chapter["metadata"] = self._tag_filter.filter_tags(chapter["metadata"])
            tick_s = float(chapter["time_base"] or 1)
            offset = round(self._timing.offset_s / tick_s)
            start, end = chapter["start"] - offset, chapter["end"] - offset
            if interval := self._timing.map_interval(start, end, tick_s):
                chapter["start"], chapter["end"] = interval
                chapters.append(chapter)
        self._output.set_chapters(chapters)

    def _add_stream(self, stream: Stream) -> None:
        name, container_format = stream.codec_context and stream.name, self._output.format.name
        track_name, is_slowed = f"{stream.type} track {stream.index}", self._timing.slowdown != 1
        target: Stream
        if stream.type == "video" and is_slowed:
            _log.warning("%s: slow motion omits %s", self._path, track_name)
            return
        if stream.type == "video" and self._timing.trims_start and not self._has_edit_lists:
            message = "%s cannot start %s between key frames, so it is omitted; use .mp4 or .mov"
            _log.warning(message, container_format, track_name)
            return
        if not (stream.type == "audio" and is_slowed) and _can_mux(container_format, stream):
            target = _add_copy_stream(self._output, stream)
        elif isinstance(stream, av.AudioStream) and name:
            transcoder = AudioTranscoder(stream, self._path, self._output, self._timing)
            self._transcoders[stream.index], target = transcoder, transcoder.stream
            if not is_slowed:
                message = "%s cannot store %s audio; using %s"
                _log.warning(message, container_format, name, target.name)
        else:
            _log.warning("%s cannot store %s, which is omitted", container_format, track_name)
            return
        target.metadata.clear()
        target.metadata.update(self._tag_filter.filter_tags(stream.metadata))
        target.disposition = stream.disposition
        if stream.type == "video":
            # Players must select the processed video.
            target.disposition &= ~Disposition.default
            self._output.streams[0].disposition = Disposition.default
        self._targets[stream.index] = target

    def _iter_output_packets(self) -> Iterator[av.Packet]:
        trimmers = {
            index: PacketTrimmer(
                self._source.streams[index],
                self._timing,
                hides_preroll=self._has_edit_lists or index in self._transcoders,
            )
            for index in self._targets
        }
        end_s = self._timing.end_s + _MAX_INTERLEAVE_S
        unfinished = {i for i, target in self._targets.items() if target.type != "subtitle"}
        for source_packet in self._iter_source_packets():
            index = source_packet.stream_index
            if index in unfinished and get_decoding_time_s(source_packet) > end_s:
                unfinished.remove(index)
                if not unfinished:
                    break
            for packet in trimmers[index].trim_packet(source_packet):
                if transcoder := self._transcoders.get(index):
                    yield from transcoder.transcode_packet(packet)
                else:
                    packet.stream = self._targets[index]
                    yield packet
        for transcoder in self._transcoders.values():
            yield from transcoder.flush_packets()

    def _iter_source_packets(self) -> Iterator[av.Packet]:
        """Yields the packets with strictly increasing timestamps, on the clip's clock."""
        origin = get_origin_s(self._source)
        offsets: dict[int, int] = {}
        previous_spans: dict[int, tuple[int, int]] = {}
        _discard_other_streams(self._source, self._targets)
        for packet in self._source.demux() if self._targets else ():
            if not packet.size or packet.stream_index not in self._targets:
                continue
            index, tick_s = packet.stream_index, float(packet.time_base)
            clip_start = round(self._timing.offset_s / tick_s)
            offset = offsets.setdefault(index, -round(origin / tick_s) - clip_start)
            if self._targets[index].type == "video":
                # Packets are in decoding order, and trimmed ones can be references.
                packet.pts = None if packet.pts is None else packet.pts + offset
                packet.dts = None if packet.dts is None else packet.dts + offset
                yield packet
                continue
            start, end = previous_spans.get(index, (None, -clip_start))
            timestamp = end if packet.pts is None else packet.pts + offset
            # Packets that an edit list trims from the end would become audible. Those at the start
            # are kept, before time 0, since the stream header makes decoders skip their samples.
            if packet.is_discard and timestamp + clip_start >= 0:
                continue
            if start is not None and timestamp <= start:
                if (start - timestamp) * tick_s > _MIN_CLOCK_RESET_S:
                    offsets[index] += end - timestamp
                    timestamp = end
                timestamp = max(timestamp, start + 1)
            packet.pts = packet.dts = timestamp
            previous_spans[index] = timestamp, timestamp + (packet.duration or 0)
            yield packet


def _add_copy_stream(output: OutputContainer, stream: Stream) -> Stream:
    # Without `opaque`, PyAV requires an encoder for the codec.
    return output.add_stream_from_template(stream, opaque=stream.type == "video" or None)


def _can_mux(container_format: str, stream: Stream) -> bool:
    """Writes a trial header, since a muxer can list a codec and still reject it (FLAC in MOV)."""
    try:
        with av.open(BytesIO(), "w", container_format) as trial:
            _add_copy_stream(trial, stream)
            trial.start_encoding()
    except (ValueError, av.FFmpegError):
        return False
    return True
