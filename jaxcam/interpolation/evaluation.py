"""Scores any frame predictor on a benchmark's triplets or on clips."""

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.interpolation.benchmark_layouts import Triplet, find_benchmark
from jaxcam.interpolation.metrics import (
    MAX_PSNR,
    RgbImage,
    compute_absolute_error,
    compute_psnr,
    compute_ssim,
)
from jaxcam.io.clip_search import find_clip_paths
from jaxcam.io.images import read_image
from jaxcam.io.progress import create_progress_bar
from jaxcam.io.video.clip import Clip, ReadOptions
from jaxcam.io.video.planes import convert_to_rgb
from jaxcam.io.video.reader import open_clip

Predictor = Callable[[RgbImage, RgbImage], RgbImage]
"""Maps two frames in order of time to the frame between them, or to the frame after them."""
ImageTriplet = tuple[RgbImage, RgbImage, RgbImage]

_METRICS = compute_psnr, compute_ssim, compute_absolute_error


class Scores(NamedTuple):
    """Means over the frames."""

    psnr: float
    ssim: float
    absolute_error: float
    exact_frames: int
    """Frames without any error. They count as `MAX_PSNR`, which inflates the mean."""


class Evaluation(NamedTuple):
    layout: str
    frames: int
    scores: dict[str, Scores]
    """The model's, then the baseline's."""


def evaluate(
    path: Path,
    model: Predictor,
    *,
    extrapolate: bool = False,
    frames: int | None = None,
    start: float | None = None,
    end: float | None = None,
    hwaccel: str | None = None,
) -> Evaluation:
    """Scores `model` and a trivial baseline on the held-out frame of each triplet.

    Args:
        path: A Vimeo-90K, Middlebury or UCF101 directory; or a video, an image sequence or a
            directory of those. Each clip is split into triplets that overlap by one frame.
        model: A function from two uint8 `[H, W, 3]` frames to a third.
        extrapolate: Whether to hold out the last frame of each triplet instead of the middle one.
        frames: The maximum number of frames to predict.
        start: Each clip is read from this time in seconds.
        end: Each clip is read up to this time, which is excluded.
        hwaccel: The device type that decodes videos, such as "cuda".
    """
    options = ReadOptions(start, end, hwaccel)
    if path.is_dir() and (benchmark := find_benchmark(path)):
        layout, files = benchmark
        if options != ReadOptions():
            raise JaxcamError(f"--start, --end and --hwaccel apply only to video, not to {layout}")
        triplets, triplet_count = (_read_triplet(paths) for paths in files), len(files)
    else:
        clips = [open_clip(clip_path, options=options) for clip_path in find_clip_paths(path)]
        layout = "video" if len(clips) == 1 else f"{len(clips)} videos"
        triplets = _split_clips(clips)
        triplet_count = sum((clip.frame_count - 1) // 2 for clip in clips)
    baseline = {"repeat last": repeat_last} if extrapolate else {"mean of both": average_frames}
    with closing(triplets):
        total = min(triplet_count, frames or triplet_count)
        selected = create_progress_bar(total, "frame", iterable=islice(triplets, frames))
        rows = _score_triplets(selected, {"model": model, **baseline}, extrapolate)
    if not rows["model"]:
        raise JaxcamError(f"{path} has fewer than three frames")
    scores = {name: _average_scores(values) for name, values in rows.items()}
    return Evaluation(layout, len(rows["model"]), scores)


def average_frames(a: RgbImage, b: RgbImage) -> RgbImage:
    return np.rint(a / 2 + b / 2).astype(np.uint8)


def repeat_last(a: RgbImage, b: RgbImage) -> RgbImage:
    return b


def _score_triplets(
    triplets: Iterable[ImageTriplet], predictors: Mapping[str, Predictor], extrapolate: bool
) -> dict[str, list[list[float]]]:
    rows = {name: [] for name in predictors}
    for first, middle, last in triplets:
        second, target = (middle, last) if extrapolate else (last, middle)
        for name, predict in predictors.items():
            output = np.asarray(predict(first, second))
            if (output.shape, output.dtype) != (target.shape, target.dtype):
                raise ValueError(
                    f"predictions must be uint8 {target.shape}, got {output.dtype} {output.shape}"
                )
            rows[name].append([metric(output, target) for metric in _METRICS])
    return rows


def _average_scores(rows: list[list[float]]) -> Scores:
    psnr, ssim, absolute_error = np.mean(rows, axis=0).tolist()
    return Scores(psnr, ssim, absolute_error, sum(row[0] == MAX_PSNR for row in rows))


def _read_triplet(paths: Triplet) -> ImageTriplet:
    images = [read_image(path) for path in paths]
    if len({image.shape for image in images}) > 1:
        sizes = ", ".join(f"{image.shape[1]}x{image.shape[0]}" for image in images)
        raise JaxcamError(f"the frames in {paths[0].parent} differ in size: {sizes}")
    first, middle, last = (
        np.ascontiguousarray(image if image.dtype == np.uint8 else np.rint(image / 257), np.uint8)
        for image in images
    )
    return first, middle, last


def _split_clips(clips: Iterable[Clip]) -> Generator[ImageTriplet]:
    for clip in clips:
        yield from _split_clip(clip)


def _split_clip(clip: Clip) -> Generator[ImageTriplet]:
    window: list[RgbImage] = []
    with closing(clip.read_frames()) as frames:
        for frame in frames:
            window.append(convert_to_rgb(frame.planes, clip.format))
            if len(window) == 3:
                yield window[0], window[1], window[2]
                del window[:2]
