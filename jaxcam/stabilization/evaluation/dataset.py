"""Scores a directory of clips, laid out as in Deep Online Fused Video Stabilization (WACV 2022)."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import jaxcam
from jaxcam.errors import JaxcamError
from jaxcam.io.clip_search import select_clip_paths
from jaxcam.io.progress import create_progress_bar
from jaxcam.io.video.clip import VIDEO_SUFFIXES, ReadOptions
from jaxcam.stabilization.evaluation.scores import Scores, aggregate_scores, score_videos

# As in SensorFlow's tables, where Driving counts as Parallax.
_CATEGORY_PATTERNS = {
    "General": "general",
    "Rotation": "rotation",
    "Parallax": "parallax|driving",
    "People": "people",
    "Running": "runn?ing",
}
_DEFAULT_CATEGORY = "Other"


class DatasetClip(NamedTuple):
    name: str
    category: str
    video: Path


class ScorePair(NamedTuple):
    source: Scores
    result: Scores


def find_clips(root: Path, results_directory: Path | None = None) -> list[DatasetClip]:
    """Returns the clips under `root` or `root/test`, except gimbal shots and results."""
    if (root / "test").is_dir():
        root = root / "test"
    videos = [
        path
        for path in select_clip_paths([path for path in _iterate_tree(root) if path.is_file()])
        if "gimbal" not in str(path.relative_to(root)).lower()
    ]
    if results_directory and root.resolve() in results_directory.resolve().parents:
        excluded = results_directory.resolve()
        videos = [path for path in videos if not path.resolve().is_relative_to(excluded)]
    if not videos:
        raise JaxcamError(f"{root} contains no videos and no image sequences")
    video_counts = Counter(video.parent for video in videos)
    clips = []
    for video in videos:
        relative = video.relative_to(root)
        if video.is_dir():
            name = relative if relative.name else Path(root.resolve().name)
        elif video.parent != root and video_counts[video.parent] == 1:
            name = relative.parent
        else:
            name = relative.with_suffix("")
        category = _find_category([*relative.parts, root.resolve().name])
        clips.append(DatasetClip(name.as_posix(), category, video))
    return clips


def find_results(clips: Sequence[DatasetClip], directory: Path) -> list[Path]:
    """Returns the video or image directory in `directory` that is named after each of `clips`."""
    if not directory.is_dir():
        raise JaxcamError(f"{directory} is not a directory")
    candidates = {
        path: [_normalize_name(part) for part in path.relative_to(directory).parts]
        for path in _iterate_tree(directory)
        if _is_video(path) or (path.is_dir() and any(path.glob("*.[jp][pn]g")))
    }
    clips_by_result: dict[Path, DatasetClip] = {}
    for clip in clips:
        names = [*map(_normalize_name, clip.name.split("/")), _normalize_name(clip.video.name)]
        # Clips in different directories may share a name, so the whole path is compared.
        ranks = {
            path: (len(set(parts) & set(names)), _is_video(path))
            for path, parts in candidates.items()
            if set(parts[-2:]) & set(names[-2:]) and not path.samefile(clip.video)
        }
        best = [path for path, rank in ranks.items() if rank == max(ranks.values())]
        if not best:
            raise JaxcamError(f"{directory} contains no result for {clip.name}")
        if len(best) > 1:
            raise JaxcamError(f"{best[0]} and {best[1]} could both be the result for {clip.name}")
        if (other := clips_by_result.setdefault(best[0], clip)) != clip:
            raise JaxcamError(f"{best[0]} could be the result for {other.name} or {clip.name}")
    return list(clips_by_result)


def score_dataset(
    root: Path,
    *,
    results_directory: Path | None = None,
    weights: str | None = None,
    options: ReadOptions | None = None,
) -> dict[DatasetClip, ScorePair]:
    """Scores the videos in `results_directory`, or else stabilizes each clip with `weights`."""
    clips, results, scores = find_clips(root, results_directory), {}, {}
    options = options or ReadOptions()
    if results_directory:
        results = dict(zip(clips, find_results(clips, results_directory), strict=True))
    for clip in create_progress_bar(len(clips), "clip", iterable=clips):
        with TemporaryDirectory() as directory:
            result = results.get(clip, Path(directory) / "stabilized.mp4")
            if not results:
                jaxcam.stabilize_video(
                    clip.video, result, weights=weights, progress=True, **asdict(options)
                )
            scores[clip] = ScorePair(
                *(video.scores for video in score_videos(clip.video, [result], options))
            )
    return scores


def aggregate_by_category(scores: dict[DatasetClip, ScorePair]) -> dict[str, ScorePair]:
    """Returns each non-empty category, followed by "All", in which clips have equal weight."""
    groups = {
        name: [pair for clip, pair in scores.items() if name in (clip.category, "All")]
        for name in (*_CATEGORY_PATTERNS, _DEFAULT_CATEGORY, "All")
    }
    return {
        name: ScorePair(*map(aggregate_scores, zip(*group, strict=True)))
        for name, group in groups.items()
        if group
    }


def _find_category(names: Sequence[str]) -> str:
    """Returns the category of the first of `names` that matches one."""
    for name in names:
        for category, pattern in _CATEGORY_PATTERNS.items():
            if re.search(pattern, name, re.IGNORECASE):
                return category
    return _DEFAULT_CATEGORY


def _iterate_tree(root: Path) -> Iterator[Path]:
    """Yields sorted, non-hidden paths. It follows links, since large datasets are often linked."""
    for parent, directories, files in os.walk(root, followlinks=True):
        directories[:] = sorted(name for name in directories if name[0] != ".")
        yield from (Path(parent, name) for name in sorted(directories + files) if name[0] != ".")


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES and path.is_file()


def _normalize_name(name: str) -> str:
    """Removes a video extension, and the suffix that stabilizers add."""
    path = Path(name.lower())
    return re.sub(r"_stab(ilized)?$", "", path.stem if path.suffix in VIDEO_SUFFIXES else path.name)
