"""Finds the gyro logs in a directory, and the videos that they belong to."""

import re
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from jaxcam.io.video.clip import VIDEO_SUFFIXES

# FAT has the coarsest timestamps. Within this time, a directory can change and keep its mtime.
_MTIME_RESOLUTION_S = 2


class SidecarIndex:
    """The logs and videos in one listing of `directory`."""

    def __init__(self, directory: Path) -> None:
        paths: list[Path] = []
        # A directory can permit reading its files without permitting a listing.
        with suppress(OSError):
            paths = sorted(directory.iterdir(), key=lambda path: path.name)
        self._gcsvs_by_stem: dict[str, list[Path]] = {}
        for path in paths:
            if path.suffix.lower() == ".gcsv":
                self._gcsvs_by_stem.setdefault(path.stem.lower(), []).append(path)
        self._video_names = {
            p.name.lower() for p in paths if p.suffix.lower() in VIDEO_SUFFIXES and p.name[0] != "."
        }
        self._frame_time_logs = [p for p in paths if p.name.lower().endswith("_timestamps.csv")]
        text_paths = [path for path in paths if path.suffix.lower() == ".txt"]
        self.fused_logs = {
            log_type: [path for path in text_paths if is_fused_log(path, log_type)]
            for log_type in ("gyro", "frame", "ois")
        }
        """Deep Online Fused's logs, by type."""

    @property
    def has_fused_logs(self) -> bool:
        return bool(self.fused_logs["gyro"] and self.fused_logs["frame"])

    def find_gcsv(self, video: Path) -> Path | None:
        """Returns the .gcsv with the stem of `video`, preferring the same letter case."""
        paths = self._gcsvs_by_stem.get(video.stem.lower(), [])
        return min(paths, key=lambda path: path.stem != video.stem, default=None)

    def is_only_video(self, video: Path) -> bool:
        return self._video_names <= {video.name.lower()}

    def find_frame_time_logs(self, gyro_log: Path) -> list[Path]:
        """Returns the CLIP_imu_timestamps.csv that OpenCamera Sensors writes with CLIPgyro.csv."""
        clip_name = gyro_log.stem.lower().removesuffix("gyro").rstrip("_")
        pattern = re.compile(rf"{re.escape(clip_name) or '[^.].*'}(_[a-z]+)?_timestamps\.csv")
        return [path for path in self._frame_time_logs if pattern.fullmatch(path.name.lower())]


def is_fused_log(path: Path, log_type: str) -> bool:
    """Returns whether `path` is named like Deep Online Fused's "gyro", "frame" or "ois" log."""
    return bool(re.fullmatch(rf"(?!\.)(.*[^a-z])?{log_type}.*\.txt", path.name.lower()))


def get_sidecar_index(directory: Path) -> SidecarIndex:
    """Caches the index while `directory` is unchanged, since each of its videos needs it."""
    with suppress(OSError):
        status = directory.stat()
        if abs(time.time() - status.st_mtime) > _MTIME_RESOLUTION_S:
            version = status.st_dev, status.st_ino, status.st_mtime, status.st_ctime
            return _get_cached_index(directory, version)
    return SidecarIndex(directory)


@lru_cache(maxsize=16)
def _get_cached_index(directory: Path, _version: tuple) -> SidecarIndex:
    return SidecarIndex(directory)
