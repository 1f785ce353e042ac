"""Loads image pairs with ground truth: those of a benchmark, or synthetic ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.homography.benchmark_layouts import (
    CA_CATEGORIES,
    CA_SHAPE_HW,
    LabelledPair,
    find_benchmark,
)
from jaxcam.homography.labels import read_matches, read_matrix
from jaxcam.homography.metrics import compute_point_matching_error, compute_transfer_error
from jaxcam.homography.result import Matrix
from jaxcam.io.clip_search import find_clip_paths
from jaxcam.io.images import read_image
from jaxcam.io.video.clip import ReadOptions
from jaxcam.io.video.planes import convert_to_rgb
from jaxcam.io.video.reader import open_clip

_DEFAULT_SYNTHETIC_PAIR_COUNT = 100
_SEED = 2022
_MAX_VIDEO_COUNT = 16
_PHOTOS_PER_VIDEO, _PHOTO_FRAME_STRIDE = 3, 24
_PHOTO_SHORT_SIDE = 1080


class EvaluationPair(NamedTuple):
    group: str
    a: np.ndarray
    b: np.ndarray
    compute_error: Callable[[Matrix], float]
    plane_mask: np.ndarray | None = None
    """The true dominant plane in `a`, if it is known."""


class EvaluationSet(NamedTuple):
    layout: str
    pair_count: int
    pairs: Iterator[EvaluationPair]


def open_evaluation_set(
    path: Path | None, max_pair_count: int | None = None, read_options: ReadOptions | None = None
) -> EvaluationSet:
    """Opens the benchmark at `path`, or else renders scenes, textured by any clips there."""
    if path and not path.exists():
        raise JaxcamError(f"{path} does not exist")
    benchmark = find_benchmark(path) if path and path.is_dir() else None
    read_options = read_options or ReadOptions()
    if read_options != ReadOptions() and (benchmark or path is None):
        raise JaxcamError("--start, --end and --hwaccel apply only to video input")
    if path is None:
        return _create_synthetic_set("synthetic", max_pair_count, [])
    if benchmark:
        layout, pairs = benchmark
        pairs = _sample_groups_evenly(pairs, max_pair_count or len(pairs))
        # Checked first, so that a missing file does not end a long run.
        for file in (file for pair in pairs for file in (pair.a, pair.b, pair.label)):
            if not file.is_file():
                raise JaxcamError(f"{file} does not exist")
        read_pair = (
            _read_pair_with_points if layout == "CA-Unsupervised" else _read_pair_with_matrix
        )
        return EvaluationSet(layout, len(pairs), map(read_pair, pairs))
    try:
        videos = find_clip_paths(path)
    except JaxcamError as error:
        raise JaxcamError(
            f"{path} contains no videos, and is not laid out as CA-Unsupervised, HPatches or Oxford"
        ) from error
    photos = [
        photo
        for video in _sample_evenly(videos, _MAX_VIDEO_COUNT)
        for photo in _read_photos(video, read_options)
    ]
    return _create_synthetic_set("synthetic, from videos", max_pair_count, photos)


def _sample_groups_evenly(pairs: Sequence[LabelledPair], count: int) -> list[LabelledPair]:
    """Selects `count` pairs, as equally from the groups as their sizes allow."""
    groups: dict[str, list[LabelledPair]] = {name: [] for name in CA_CATEGORIES}
    for pair in pairs:
        groups.setdefault(pair.group, []).append(pair)
    round_robin = [pair.group for row in zip_longest(*groups.values()) for pair in row if pair]
    selected_groups = round_robin[:count]
    return [
        pair
        for name, group in groups.items()
        for pair in _sample_evenly(group, selected_groups.count(name))
    ]


def _sample_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    """Selects at a constant stride, because consecutive items are similar."""
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]


def _read_pair_with_points(pair: LabelledPair) -> EvaluationPair:
    # DeepHomography extracts the frames at their own size, and resizes them when it reads them.
    a, b = (cv2.resize(read_image(path), CA_SHAPE_HW[::-1]) for path in (pair.a, pair.b))
    matches = read_matches(pair.label)
    compute_error = partial(compute_point_matching_error, matches=matches, shape_hw=CA_SHAPE_HW)
    return EvaluationPair(pair.group, a, b, compute_error)


def _read_pair_with_matrix(pair: LabelledPair) -> EvaluationPair:
    a, b = (np.ascontiguousarray(read_image(path)) for path in (pair.a, pair.b))
    compute_error = _bind_transfer_error(read_matrix(pair.label), a, b)
    if np.isnan(compute_error(np.eye(3))):
        raise JaxcamError(f"{pair.label} maps no part of {pair.a.name} into {pair.b.name}")
    return EvaluationPair(pair.group, a, b, compute_error)


def _bind_transfer_error(
    expected: Matrix, a: np.ndarray, b: np.ndarray
) -> Callable[[Matrix], float]:
    return partial(compute_transfer_error, expected=expected, a_hw=a.shape[:2], b_hw=b.shape[:2])


def _create_synthetic_set(
    layout: str, pair_count: int | None, photos: Sequence[np.ndarray]
) -> EvaluationSet:
    from jaxcam.synthetic.planes import CATEGORIES, plane_pair

    def render_pair(index: int) -> EvaluationPair:
        category, rng = CATEGORIES[index % len(CATEGORIES)], np.random.default_rng([_SEED, index])
        a, b, b_from_a, plane_masks = plane_pair(rng, *CA_SHAPE_HW, category, photos)
        return EvaluationPair(category, a, b, _bind_transfer_error(b_from_a, a, b), plane_masks[0])

    pair_count = pair_count or _DEFAULT_SYNTHETIC_PAIR_COUNT
    return EvaluationSet(layout, pair_count, map(render_pair, range(pair_count)))


def _read_photos(video: Path, options: ReadOptions) -> list[np.ndarray]:
    clip = open_clip(video, options=options)
    scale = min(_PHOTO_SHORT_SIDE / min(clip.format.width, clip.format.height), 1)
    with closing(clip.read_frames()) as frames:
        selected = islice(islice(frames, 0, None, _PHOTO_FRAME_STRIDE), _PHOTOS_PER_VIDEO)
        return [convert_to_rgb(frame.planes, clip.format, scale) for frame in selected]
