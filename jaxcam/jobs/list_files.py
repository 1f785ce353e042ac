"""List files: a job on each line, with tabs between its paths."""

import os
from pathlib import Path

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.inputs import decode_text, wrap_read_errors


def read_list_file(
    list_path: Path, *, path_counts: tuple[int, ...] | None = None
) -> list[tuple[Path, ...]]:
    """Returns each line's paths, relative to the list's directory. A line has `path_counts`."""
    # Not `check_file`, since a list may come through a pipe.
    with wrap_read_errors(list_path):
        limits.LIST.check_bytes(list_path, list_path.stat().st_size)
        text = decode_text(list_path.read_bytes())
    directory, groups = list_path.parent, []
    for line_number, line in enumerate(text.split("\n"), 1):
        if "\0" in line:
            raise JaxcamError(f"{list_path}, line {line_number}: not text; save the list as UTF-8")
        if not (names := [name for name in map(_parse_path, line.split("\t")) if name]):
            continue
        if path_counts and len(names) not in path_counts:
            raise JaxcamError(
                f"{list_path}, line {line_number}: expected "
                f"{' or '.join(map(str, path_counts))} tab-separated paths, got {len(names)}"
            )
        groups.append(tuple(directory / name for name in names))
    if not groups:
        raise JaxcamError(f"{list_path} lists nothing")
    return groups


def _parse_path(cell: str) -> str:
    name = cell.strip()
    # "Copy as path" adds quotes, and on Windows gives backslashes.
    if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'":
        name = name[1:-1]
    # The same bytes as in the list, also where a scheduler sets an ASCII locale.
    return os.fsdecode(name.replace("\\", "/").encode())
