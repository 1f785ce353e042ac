"""Computes all scores of a source video and its stabilized results."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError
from jaxcam.io.progress import create_progress_bar
from jaxcam.io.video.clip import ReadOptions
from jaxcam.stabilization.evaluation import sensorflow
from jaxcam.stabilization.evaluation.videos import GreyVideo, open_result
from jaxcam.stabilization.metrics import FramingMetrics, GreyImage, MotionTracker, measure_framing

_FRAMING_STRIDE = 10
# Of the Pixel phone in the Deep Online Fused benchmark.
_WIDTH_TO_FOCAL_RATIO = 1.27


class Scores(NamedTuple):
    """SensorFlow's scores, then the absolute ones. Pixels are the source's; NaN is undefined."""

    frames: int
    stability: float
    distortion: float
    cropping: float
    dropped_frames: int
    acceleration_px_s2: float
    residual_px: float
    jitter: float
    wobble: float
    sway: float
    view_kept: float
    stretch: float
    sharpness: float
    untracked_frames: int


COUNT_FIELDS = "frames", "dropped_frames", "untracked_frames"


class ScoredVideo(NamedTuple):
    video: GreyVideo
    scores: Scores
    centre_velocity: Float[np.ndarray, "frames 3"]
    """As in `MotionMetrics`, but in the source's pixels, corrected for the result's zoom."""


def score_videos(
    source: Path, results: Sequence[Path], options: ReadOptions | None = None
) -> list[ScoredVideo]:
    """Scores `source`, whose framing is perfect by definition, followed by each of `results`."""
    options = options or ReadOptions()
    videos = [GreyVideo(source, options)]
    videos += [open_result(path, videos[0], options) for path in results]
    return [_score_video(videos[0], video) for video in videos]


def measure_video_framing(source: GreyVideo, result: GreyVideo) -> FramingMetrics:
    """Uses a subset of the frames, because matching is slow and framing changes slowly."""
    return measure_framing(
        *(video.read_resized_frames(_FRAMING_STRIDE) for video in (source, result))
    )


def compute_angular_velocity(
    scored: ScoredVideo, source: GreyVideo, focal_px: float | None = None
) -> Float[np.ndarray, "frames 3"]:
    """Returns rad/s about the right, down and forward axes, treating all motion as rotation."""
    focal_px = focal_px or source.stored_width / _WIDTH_TO_FOCAL_RATIO
    x, y, roll = scored.centre_velocity.T
    return np.column_stack([y / focal_px, -x / focal_px, -roll])


def aggregate_scores(clips: Sequence[Scores]) -> Scores:
    """Sums the counts, and averages each score over the `clips` for which it is defined."""
    fields = {}
    for name, values in zip(Scores._fields, zip(*clips, strict=True), strict=True):
        defined = [value for value in values if not math.isnan(value)] or [math.nan]
        fields[name] = sum(defined) if name in COUNT_FIELDS else sum(defined) / len(defined)
    return Scores(**fields)


def _score_video(source: GreyVideo, video: GreyVideo) -> ScoredVideo:
    tracker, stability_tracker = MotionTracker(), sensorflow.StabilityTracker()
    for frame in _read_with_progress(video, "tracking"):
        tracker.add_frame(video.resize_frame(frame))
        stability_tracker.add_frame(frame)
    framing, view = FramingMetrics(1.0, 1.0, 1.0), sensorflow.ViewScores(1.0, 1.0, 0)
    try:
        # A result's own rate may be only a default, as for a directory of images.
        motion = tracker.compute_metrics(source.fps)
        if video is not source:
            framing = measure_video_framing(source, video)
            view = sensorflow.score_view(
                source.read_frames(), _read_with_progress(video, "matching")
            )
    except JaxcamError as error:
        raise JaxcamError(f"cannot score {video.path}: {error}") from error
    unit_px = math.hypot(*source.size) / 1000
    scores = Scores(
        frames=len(motion.path),
        stability=stability_tracker.compute_stability(),
        distortion=view.distortion,
        cropping=view.cropping,
        dropped_frames=view.dropped_count,
        acceleration_px_s2=motion.acceleration * unit_px,
        residual_px=motion.residual * unit_px,
        jitter=motion.jitter,
        wobble=motion.wobble,
        sway=motion.sway,
        view_kept=framing.crop,
        stretch=framing.distortion,
        sharpness=framing.sharpness,
        untracked_frames=motion.untracked_count,
    )
    source_unit_px = unit_px * framing.crop
    return ScoredVideo(video, scores, motion.centre_velocity * [source_unit_px, source_unit_px, 1])


def _read_with_progress(video: GreyVideo, stage: str) -> Iterable[GreyImage]:
    description, frames = f"{stage} {video.path.name}", video.read_frames()
    return create_progress_bar(
        video.clip.frame_count, "frame", iterable=frames, description=description
    )
