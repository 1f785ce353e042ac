"""Recursive file search."""

import logging
import os
from collections.abc import Callable, Collection
from pathlib import Path

_log = logging.getLogger(__name__)


def find_files(
    directory: Path,
    suffixes: Collection[str] | None,
    ignored: Callable[[Path], bool] = lambda _: False,
) -> list[Path]:
    """Returns the sorted paths of all non-hidden files under `directory`.

    Args:
        directory: The root of the search.
        suffixes: The accepted suffixes, in lowercase, or None for any.
        ignored: Receives the resolved path of each file and subdirectory; true excludes it.
    """

    def warn_unreadable(error: OSError) -> None:
        _log.warning("cannot search %s: %s", error.filename, error.strerror)

    matches = []
    for parent, subdirectories, files in os.walk(directory, onerror=warn_unreadable):
        parent_path, resolved_parent = Path(parent), Path(parent).resolve()
        subdirectories[:] = [
            name
            for name in subdirectories
            if name[0] != "." and not ignored(resolved_parent / name)
        ]
        paths = (
            parent_path / name
            for name in files
            if name[0] != "." and not ignored(resolved_parent / name)
        )
        matches += [path for path in paths if suffixes is None or path.suffix.lower() in suffixes]
    # Windows compares paths case-insensitively, which would assign them to different shards.
    return sorted(matches, key=lambda path: path.parts)
