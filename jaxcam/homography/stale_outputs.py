"""Finds the files that an earlier alignment of the same burst left in an output directory."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

from jaxcam.homography.output_paths import (
    MATRICES_FILE_NAME,
    VISUALIZATION_DIRECTORY_NAME,
    get_visualization_paths,
)
from jaxcam.homography.reports import View


def find_stale_outputs(
    directory: Path, views: Sequence[View], targets: Collection[Path]
) -> list[Path]:
    """Returns the outputs that the matrices file in `directory` lists, and this run supersedes.

    That excludes `targets`, inputs, files that were modified later, the outputs of the `views` that
    are now untrusted, and everything if the earlier run shares no input with `views`.
    """
    matrices_path = directory / MATRICES_FILE_NAME
    sources = {view.source.resolve() for view in views}
    untrusted = {(view.source.resolve(), view.page) for view in views if not view.is_trusted}
    try:
        report, written_ns = (
            json.loads(matrices_path.read_bytes()),
            matrices_path.stat().st_mtime_ns,
        )
        outputs = {
            ((directory / record["source"]).resolve(), record.get("page")): record["output"]
            for record in report["images"]
        }
        names = [name for key, name in outputs.items() if key not in untrusted]
        paths = [directory / name for name in (*names, report.get("merged")) if name]
    except (OSError, ValueError, TypeError, KeyError):
        return []
    if sources.isdisjoint(source for source, _ in outputs):
        return []
    return [
        path
        for output in paths
        # A file from elsewhere could name any path.
        if output.parent == directory
        for path in (
            output,
            *get_visualization_paths(directory / VISUALIZATION_DIRECTORY_NAME, output.stem),
        )
        if path.is_file() and path.stat().st_mtime_ns <= written_ns
        if path not in targets and path.resolve() not in sources
    ]
