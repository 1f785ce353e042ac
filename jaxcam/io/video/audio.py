"""Re-encodes an audio track, optionally trimmed and stretched at a constant pitch."""

import logging
import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import av
import av.filter
from av.container import OutputContainer

from jaxcam.io.video.track_timing import TrackTiming

_log = logging.getLogger(__name__)

_SAMPLE_RATE = 48_000
_SAMPLE_FORMAT = "fltp"
_BIT_RATE_PER_CHANNEL = 96_000
# A longer gap between packets is filled with silence, so that later samples stay synchronized.
_MAX_GAP_S = 0.01
# atempo's output is early by about half of its window of 2048 samples, and lacks its last windows.
_TEMPO_LEAD_SAMPLES, _TEMPO_PADDING_SAMPLES = 1024, 8192
# The granularity at which the padding is removed again.
_STRETCHED_FRAME_SAMPLES = 256


class AudioTranscoder:
    """Adds a stream to `output` for `source`, a track of the file at `path`."""

    def __init__(
        self, source: av.AudioStream, path: Path, output: OutputContainer, timing: TrackTiming
    ) -> None:
        channel_count = source.codec_context.layout.nb_channels
        self._layout = f"{channel_count}c"
        self.stream: av.AudioStream = output.add_stream(
            "libopus" if output.format.name == "webm" else "aac",
            _SAMPLE_RATE,
            layout=self._layout,
            bit_rate=channel_count * _BIT_RATE_PER_CHANNEL,
        )
        self._timing = timing
        self._graph = self._build_graph()
        self._resampler: av.AudioResampler | None = None
        self._input_format: tuple[str, str, int] | None = None
        self._sample_count = 0
        message = "%s: audio track %d is damaged, and its undecodable packets are omitted"
        self._warn_damaged = cache(partial(_log.warning, message, path, source.index))

    def transcode_packet(self, packet: av.Packet) -> Iterator[av.Packet]:
        """`packet` is timed on the clip's clock, before any slowdown."""
        try:
            frames = packet.decode()
        except av.FFmpegError:
            self._warn_damaged()
            return
        for frame in frames:
            assert isinstance(frame, av.AudioFrame)
            # A broadcast can change its layout or rate, which a resampler cannot follow.
            input_format = frame.format.name, frame.layout.name, frame.sample_rate
            if input_format != self._input_format:
                yield from self._resample_frame(None)
                self._resampler = av.AudioResampler(_SAMPLE_FORMAT, self._layout, _SAMPLE_RATE)
                self._input_format = input_format
            yield from self._resample_frame(frame)

    def flush_packets(self) -> Iterator[av.Packet]:
        yield from self._resample_frame(None)
        end_s = math.inf
        if self._timing.slowdown != 1:
            end_s = self._timing.map_time(self._sample_count / _SAMPLE_RATE)
        yield from self._filter_frame(None, end_s)
        yield from self.stream.encode(None)

    def _build_graph(self) -> av.filter.Graph:
        timing = self._timing
        filters = _list_stretch_filters(timing) if timing.slowdown != 1 else []
        if timing.trims_start:
            filters += [("atrim", "start=0")]
        if math.isfinite(timing.end_s):
            filters += [("atrim", f"end={timing.map_time(timing.end_s):.6f}")]
        graph = av.filter.Graph()
        source = graph.add_abuffer(
            sample_rate=_SAMPLE_RATE,
            format=_SAMPLE_FORMAT,
            layout=self._layout,
            time_base=Fraction(1, _SAMPLE_RATE),
        )
        nodes = [graph.add(name, arguments) for name, arguments in filters]
        graph.link_nodes(source, *nodes, graph.add("abuffersink")).configure()
        return graph

    def _resample_frame(self, frame: av.AudioFrame | None) -> Iterator[av.Packet]:
        for resampled in self._resampler.resample(frame) if self._resampler else ():
            if resampled.time is not None:
                self._sample_count = round(resampled.time * _SAMPLE_RATE)
            resampled.pts, resampled.time_base = self._sample_count, Fraction(1, _SAMPLE_RATE)
            self._sample_count += resampled.samples
            yield from self._filter_frame(resampled)

    def _filter_frame(
        self, frame: av.AudioFrame | None, end_s: float = math.inf
    ) -> Iterator[av.Packet]:
        try:
            self._graph.push(frame)
            while True:
                filtered = self._graph.pull()
                assert isinstance(filtered, av.AudioFrame)
                if (filtered.time or 0) < end_s:
                    yield from self.stream.encode(filtered)
        except (av.BlockingIOError, av.EOFError):
            return


def _list_stretch_filters(timing: TrackTiming) -> list[tuple[str, str]]:
    # atempo ignores timestamps, so its input must be contiguous from the output's time 0.
    first_pts = round(timing.origin_s * (1 - 1 / timing.slowdown) * _SAMPLE_RATE)
    # Its minimum tempo is 0.5.
    stage_count = math.ceil(math.log2(timing.slowdown))
    tempo = max(float(timing.slowdown) ** (-1 / stage_count), 0.5)
    return [
        ("aresample", f"async=1:min_hard_comp={_MAX_GAP_S}:first_pts={first_pts}"),
        ("adelay", f"delays={_TEMPO_LEAD_SAMPLES}S:all=1"),
        ("apad", f"pad_len={_TEMPO_PADDING_SAMPLES}"),
        *[("atempo", str(tempo))] * stage_count,
        ("asetnsamples", f"nb_out_samples={_STRETCHED_FRAME_SAMPLES}"),
        ("asetpts", "N/SR/TB"),
    ]
