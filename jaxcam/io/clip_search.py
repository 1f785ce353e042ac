"""Finds the clips that training and evaluation read: video files and image sequences."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from jaxcam.errors import JaxcamError
from jaxcam.io.discovery import find_files
from jaxcam.io.images import IMAGE_SUFFIXES
from jaxcam.io.video.clip import VIDEO_SUFFIXES

_MIN_SEQUENCE_LENGTH = 3


def find_clip_paths(path: Path) -> list[Path]:
    """Returns `[path]` for a file, or else the non-hidden clips at any depth under it."""
    if not path.exists():
        raise JaxcamError(f"{path} does not exist")
    if not path.is_dir():
        return [path]
    if not (clip_paths := select_clip_paths(find_files(path, None))):
        raise JaxcamError(f"{path} contains no videos and no image sequences")
    return clip_paths


def select_clip_paths(files: Sequence[Path]) -> list[Path]:
    """Returns the videos among `files` and the directories of image sequences, sorted.

    A sequence has at least three images. Images beside a video are taken to be thumbnails.
    """
    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    image_counts = Counter(file.parent for file in files if file.suffix.lower() in IMAGE_SUFFIXES)
    sequences = {path for path, count in image_counts.items() if count >= _MIN_SEQUENCE_LENGTH}
    sequences -= {video.parent for video in videos}
    return sorted([*videos, *sequences], key=lambda path: path.parts)
