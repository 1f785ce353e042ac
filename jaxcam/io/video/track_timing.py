"""Maps the times of a source's other tracks and chapters to those of a trimmed or slowed video."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import av
from av.stream import Stream

from jaxcam.io.video.clip import Clip

# Decoders of overlapping transforms need the preceding packets: Opus specifies 80 ms.
_AUDIO_PREROLL_S = 0.1


class TrackTiming(NamedTuple):
    """The clip's clock is the file's minus `offset_s`, and all other times are on it."""

    offset_s: Fraction
    end_s: float
    origin_s: Fraction
    """The time of the first frame, which a slowdown does not move."""
    slowdown: Fraction

    @classmethod
    def from_clip(cls, clip: Clip, slowdown: Fraction) -> "TrackTiming":
        if not (excerpt := clip.excerpt):
            return cls(Fraction(0), math.inf, clip.first_time_s, slowdown)
        return cls(excerpt.offset_s, excerpt.duration_s, clip.first_time_s, slowdown)

    @property
    def trims_start(self) -> bool:
        return self.offset_s > 0

    @property
    def is_identity(self) -> bool:
        return not self.trims_start and self.end_s == math.inf and self.slowdown == 1

    def map_time(self, time_s: float) -> float:
        return self.origin_s + (time_s - self.origin_s) * self.slowdown

    def map_interval(self, start: int, end: int, tick_s: float) -> tuple[int, int] | None:
        """Returns the part of a cue or a chapter that is in the output, in ticks, or None."""
        start_s, end_s = (
            max(self.map_time(min(ticks * tick_s, self.end_s)), 0) for ticks in (start, end)
        )
        mapped = round(start_s / tick_s), round(end_s / tick_s)
        # A bitmap subtitle has no duration, and lasts until the next packet.
        is_instant_inside = start == end and 0 <= start * tick_s < self.end_s
        return mapped if mapped[0] < mapped[1] or is_instant_inside else None


class PacketTrimmer:
    """Trims one stream, whose packets are on the clip's clock, without decoding it.

    With `hides_preroll`, the packets that a decoder needs before time 0 are kept. An edit list or
    a filter must then remove their samples.
    """

    def __init__(self, stream: Stream, timing: TrackTiming, *, hides_preroll: bool) -> None:
        self._stream_type, self._timing, self._hides_preroll = stream.type, timing, hides_preroll
        # Matroska's header tells a decoder to discard this much audio.
        self._codec_delay_s = 0.0
        if isinstance(stream, av.AudioStream) and (context := stream.codec_context):
            self._codec_delay_s = context.initial_padding / (context.sample_rate or math.inf)
        self._references: list[av.Packet] = []
        self._last_cue_pts = -1

    def trim_packet(self, packet: av.Packet) -> Iterable[av.Packet]:
        if self._timing.is_identity:
            return [packet]
        if self._stream_type == "subtitle":
            return self._trim_cue(packet)
        if get_decoding_time_s(packet) >= self._timing.end_s:
            return []
        return (
            self._trim_audio(packet) if self._stream_type == "audio" else self._trim_video(packet)
        )

    def _trim_cue(self, packet: av.Packet) -> Iterator[av.Packet]:
        start = packet.pts or 0
        end = start + (packet.duration or 0)
        if interval := self._timing.map_interval(start, end, float(packet.time_base)):
            packet.pts = packet.dts = self._last_cue_pts = max(interval[0], self._last_cue_pts + 1)
            packet.duration = max(interval[1] - self._last_cue_pts, 0)
            yield packet

    def _trim_audio(self, packet: av.Packet) -> Iterator[av.Packet]:
        tick_s = float(packet.time_base)
        start_s, duration_s = get_decoding_time_s(packet), (packet.duration or 0) * tick_s
        min_start_s = (
            -_AUDIO_PREROLL_S - duration_s if self._hides_preroll else -self._codec_delay_s
        )
        if start_s >= min_start_s or not self._timing.trims_start:
            if start_s + duration_s > self._timing.end_s:
                packet.duration = max(round((self._timing.end_s - start_s) / tick_s), 1)
            yield packet

    def _trim_video(self, packet: av.Packet) -> Iterator[av.Packet]:
        """Holds back the packets since the last key frame, until one of them is displayed."""
        is_displayed = (packet.pts or 0) >= 0
        if packet.is_keyframe and (packet.pts or 0) <= 0:
            self._references.clear()
        self._references.append(packet)
        if is_displayed:
            yield from self._references
            self._references.clear()


def get_decoding_time_s(packet: av.Packet) -> float:
    return float(((packet.pts if packet.dts is None else packet.dts) or 0) * packet.time_base)
