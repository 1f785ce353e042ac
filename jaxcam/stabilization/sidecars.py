"""Lists the files besides the video that a job may read, so that its record can hash them.

Listing a file that is not read is harmless, so ambiguous files are included. A file over
its size limit is rejected here, before it is hashed.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

from jaxcam.io import limits
from jaxcam.io.gyro.reading import is_video
from jaxcam.io.gyro.sidecars import SidecarIndex, is_fused_log
from jaxcam.io.inputs import check_sizes


class SidecarFinder:
    """For the options `gyro` and `lens`. Each directory is listed only once."""

    def __init__(self, gyro: Path | Literal[False] | None, lens: Path | None) -> None:
        self._gyro, self._lens, self._get_index = gyro, lens, cache(SidecarIndex)

    def list_option_files(self) -> list[Path]:
        """Returns the gyro log, the files that belong to it, and the lens profile."""
        logs = self._list_option_logs()
        check_sizes([path for path in logs if not is_video(path)], limits.LOG)
        return [*logs, *check_sizes([self._lens] if self._lens else [], limits.SETTINGS)]

    def _list_option_logs(self) -> list[Path]:
        if not (gyro := self._gyro):
            return []
        if gyro.is_dir():
            return _list_fused_logs(self._get_index(gyro))
        index = self._get_index(gyro.parent)
        if is_fused_log(gyro, "gyro"):
            return [gyro, *_list_fused_logs(index)]
        return [gyro, *index.find_frame_time_logs(gyro)]

    def find_sidecars(self, video: Path) -> Sequence[Path]:
        """Returns the files that the search for a gyro log beside `video` may read."""
        if self._gyro is not None or video.is_dir():
            return []
        index = self._get_index(video.parent)
        if sidecar := index.find_gcsv(video):
            return check_sizes([sidecar], limits.LOG)
        return (
            check_sizes(_list_fused_logs(index), limits.LOG) if index.is_only_video(video) else []
        )


def _list_fused_logs(index: SidecarIndex) -> list[Path]:
    return sorted({path for paths in index.fused_logs.values() for path in paths})
