"""Retimes a video file: decoding, synthesis and encoding, each in its own thread."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from jaxcam.interpolation.config import (
    NetworkDtype,
    Quality,
    check_inference_options,
)
from jaxcam.interpolation.spans import Span, plan_outputs, split_into_spans
from jaxcam.interpolation.synthesizers import (
    Planes,
    SynthesisRequest,
    Synthesizer,
    create_synthesizer,
)
from jaxcam.interpolation.timeline import Rate, Retiming, Timeline, parse_frame_rate, parse_retiming
from jaxcam.io.progress import create_progress_bar
from jaxcam.io.video.clip import Clip, Frame, ReadOptions
from jaxcam.io.video.encoders import Encoding
from jaxcam.io.video.reader import open_clip, reject_frame_rate
from jaxcam.io.video.writer import open_writer
from jaxcam.registry import Model, resolve_model
from jaxcam.runtime.prefetch import prefetch_in_thread

_ENCODER_QUEUE_DEPTH = 4


@dataclass
class Summary:
    """Describes a written video. `repeats` counts the source frames that were replaced."""

    rate: Fraction
    source_frames: int = 0
    frames: int = 0
    shots: int = 0
    repeats: int = 0


def interpolate_video(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    factor: float | None = None,
    fps: Rate | None = None,
    slow: float | None = None,
    start: float | None = None,
    end: float | None = None,
    quality: Quality = "fast",
    weights: str | Path | Model | None = None,
    dtype: NetworkDtype = "float32",
    codec: str | None = None,
    crf: float | None = None,
    preset: str | None = None,
    hwaccel: str | None = None,
    folder_fps: Rate | None = None,
    keep_location: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Summary:
    """Changes a video's frame rate or slows it down, in memory that is independent of its length.

    No frame is blended across a cut, and frames that repeat during motion are replaced. The
    duration, audio, rotation, bit depth and colour metadata are preserved.

    Args:
        source: A video file, or a directory of images.
        target: The output file, which is written atomically, or a pattern such as "out/%04d.png".
        factor: The multiplier of the frame rate, from 1 to 100. The default is 2, or 1 with `slow`.
        fps: The output frame rate, such as 60 or "60000/1001", instead of `factor`.
        slow: The multiplier of the duration, from 1 to 100. Audio is stretched at its pitch.
        start: The time of the first frame to read, in seconds since the first of `source`.
        end: The time at which to stop reading, exclusive.
        quality: "fast", or "best", which runs the network at a higher resolution.
        weights: A shipped name, a path or a loaded model. None selects the shipped weights.
        dtype: The dtype of the network's activations. Coordinates are always float32.
        codec: The name of an FFmpeg encoder. The default depends on the container and bit depth.
        crf: The encoder's constant rate factor, where 0 is lossless.
        preset: The encoder's speed preset.
        hwaccel: A device type that decodes `source`, such as "cuda". The default is software.
        folder_fps: The frame rate of a directory of images. The default is 30.
        keep_location: Whether to copy a recorded location, which is omitted by default.
        force: Whether to replace an existing `target`.
        progress: Whether to show a progress bar on a terminal.
    """
    retiming = parse_retiming(factor, fps, slow)
    source_fps = None if folder_fps is None else float(parse_frame_rate(folder_fps))
    if folder_fps is not None and Path(source).is_file():
        reject_frame_rate(Path(source), "--folder-fps (folder_fps)")
    return interpolate_clip(
        open_clip(Path(source), fps=source_fps, options=ReadOptions(start, end, hwaccel)),
        Path(target),
        retiming,
        quality=quality,
        weights=weights,
        dtype=dtype,
        encoding=Encoding(codec, crf, preset),
        keep_location=keep_location,
        force=force,
        progress=progress,
    )


def interpolate_clip(
    clip: Clip,
    target: Path,
    retiming: Retiming,
    *,
    quality: Quality = "fast",
    weights: str | Path | Model | None = None,
    dtype: NetworkDtype = "float32",
    encoding: Encoding | None = None,
    keep_location: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Summary:
    """Like `interpolate_video`. It reads `clip` once, so its frames can be another stage's."""
    check_inference_options(quality, dtype)
    timeline = Timeline(clip.format, retiming)
    ratio = timeline.frame_count_ratio
    times_per_pair = max(int(ratio) - 1, 1) if ratio.denominator == 1 else 1
    model = resolve_model("interpolation", weights)
    synthesizer = create_synthesizer(clip.format, model, quality, dtype, times_per_pair)
    writer = open_writer(
        target,
        timeline.format,
        encoding or Encoding(),
        source=clip,
        slowdown=retiming.slowdown,
        keep_location=keep_location,
        force=force,
    )
    summary = Summary(timeline.format.rate)
    with (
        writer as write_frame,
        create_progress_bar(round(clip.frame_count * ratio), "frame", enabled=progress) as bar,
        prefetch_in_thread(_read_spans(clip, synthesizer.can_extrapolate, summary)) as spans,
        prefetch_in_thread(
            _generate_frames(spans, timeline, synthesizer), _ENCODER_QUEUE_DEPTH
        ) as frames,
    ):
        for frame in frames:
            write_frame(frame)
            summary.frames += 1
            bar.update()
    return summary


def _read_spans(clip: Clip, can_extrapolate: bool, summary: Summary) -> Generator[Span]:
    with closing(clip.read_frames()) as frames:
        for span in split_into_spans(frames, clip.format, can_extrapolate=can_extrapolate):
            summary.source_frames += len(span.frames)
            summary.shots += span.ends_shot
            summary.repeats += len(span.frames) - 1 if span.pair else 0
            yield span


def _generate_frames(
    spans: Iterable[Span], timeline: Timeline, synthesizer: Synthesizer
) -> Generator[Frame]:
    """Each output frame lasts until the next one, and the last until the end of the source."""
    end_pts, previous = 0, None
    results = synthesizer.synthesize_frames(_generate_requests(spans, timeline))
    for (span, origin), synthesized in results:
        end_pts = timeline.to_output_pts(origin, span.frames[-1].pts + span.frames[-1].duration)
        for time, planes in _select_planes(span, origin, timeline, synthesized):
            pts = timeline.to_output_pts(origin, time)
            if previous:
                # Source frames may be less than one output tick apart.
                pts = max(pts, previous.pts + 1)
                yield previous._replace(duration=pts - previous.pts)
            previous = Frame(planes, pts, 0)
    if previous:
        yield previous._replace(duration=max(end_pts - previous.pts, 1))


def _generate_requests(spans: Iterable[Span], timeline: Timeline) -> Iterator[SynthesisRequest]:
    origin = None
    for span in spans:
        origin = span.frames[0].pts if origin is None else origin
        # A held span can have any number of outputs, and requests none of them.
        outputs = plan_outputs(span, origin, timeline) if span.pair else ()
        times = sorted({t for _, _, t in outputs if t is not None})
        neighbour_times = (x.t if x else None for x in (span.before, span.after))
        yield SynthesisRequest((span, origin), span.pair, times, *neighbour_times)


def _select_planes(
    span: Span, origin: int, timeline: Timeline, synthesized: Iterator[Planes]
) -> Iterator[tuple[Fraction, Planes]]:
    """Yields each output's source time and planes. `synthesized` has one frame per distinct t."""
    last_t, last_planes = None, ()
    for time, frame, t in plan_outputs(span, origin, timeline):
        if t is not None and t != last_t:
            last_t, last_planes = t, next(synthesized)
        yield time, frame.planes if t is None else last_planes
