"""Resolves the user's paths into each job's inputs and its subdirectory under the output."""

import os
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from jaxcam.errors import JaxcamError
from jaxcam.io.discovery import find_files


class Entry(NamedTuple):
    sources: tuple[Path, ...]
    subdirectory: Path = Path()

    @property
    def stem(self) -> str:
        """The output's stem: that of the only source, or of the first and last joined by "-"."""
        paths = self.sources if len(self.sources) == 1 else (self.sources[0], self.sources[-1])
        return "-".join(path.resolve().name if path.is_dir() else path.stem for path in paths)


def build_list_entries(groups: Sequence[tuple[Path, ...]], list_path: Path) -> list[Entry]:
    """Subdirectories are relative to the list's directory, or outside it to a common ancestor.

    A group's last path decides, since its first is often a reference that many groups share.
    """
    base = _to_absolute(list_path.parent)
    absolute_parents = {parent: _to_absolute(parent) for parent in {g[-1].parent for g in groups}}
    external = [path for path in absolute_parents.values() if not path.is_relative_to(base)]
    # The root is skipped, because drives may differ.
    levels = zip(*(path.parts[1:] for path in external), strict=False)
    common_depth = 1 + len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    subdirectories = {
        parent: Path(*path.parts[len(base.parts) if path.is_relative_to(base) else common_depth :])
        for parent, path in absolute_parents.items()
    }
    return [Entry(group, subdirectories[group[-1].parent]) for group in groups]


def expand_directories(
    entries: Sequence[Entry],
    suffixes: Collection[str],
    output_directory: Path,
    is_excluded: Callable[[Path], bool],
    has_input_content: Callable[[Path], bool],
) -> tuple[list[Entry], list[Path]]:
    """Replaces each directory by its files, and also returns the files that no job will read.

    If no file of a directory has one of `suffixes`, `has_input_content` selects its files instead.
    A directory with no such file remains an input itself, as an image sequence. If several
    directories have files, each keeps its name under `output_directory`.
    """
    output_directory, ignored_files = output_directory.resolve(), []

    def search_directory(entry: Entry) -> list[Path]:
        directory = entry.sources[0]
        # The directory's own output, if it is an image sequence.
        sequence_output = output_directory / entry.subdirectory / entry.stem

        def is_own_output(path: Path) -> bool:
            return path.with_suffix("") == sequence_output and path.suffix in suffixes

        files = find_files(
            directory,
            None,
            lambda path: path == output_directory or is_own_output(path) or is_excluded(path),
        )
        inputs = [file for file in files if file.suffix.lower() in suffixes]
        inputs = inputs or list(filter(has_input_content, files))
        inputs = _drop_earlier_outputs(inputs, directory) or inputs
        used = set(inputs or _list_sequence_images(directory))
        ignored_files.extend(file for file in files if file not in used)
        return inputs

    matches = {entry: search_directory(entry) for entry in entries if entry.sources[0].is_dir()}
    keeps_names = sum(map(bool, matches.values())) > 1
    expanded = []
    for entry in entries:
        if not (files := matches.get(entry)):
            expanded.append(entry)
            continue
        directory, resolved = entry.sources[0], entry.sources[0].resolve()
        prefix = entry.subdirectory / entry.stem if keeps_names else entry.subdirectory
        parents = {file.parent for file in files}
        subdirectories = {parent: prefix / parent.relative_to(directory) for parent in parents}
        # The search excludes an output directory below it, but would find outputs anywhere else.
        if resolved not in output_directory.parents and any(
            (output_directory / path).is_relative_to(resolved) for path in subdirectories.values()
        ):
            raise JaxcamError(
                f"outputs would be written among the inputs in {directory}; give another -o"
            )
        expanded += [Entry((file,), subdirectories[file.parent]) for file in files]
    return expanded, ignored_files


def _drop_earlier_outputs(files: Sequence[Path], root: Path) -> list[Path]:
    """Drops the files that a run wrote to an output directory below `root`."""
    from jaxcam.jobs.manifest import list_recorded_outputs

    parents = {file.parent for file in files}
    ancestors = {path for parent in parents for path in (parent, *parent.parents)}
    below_root = ancestors - {root, *root.parents}
    outputs = {path for directory in below_root for path in list_recorded_outputs(directory)}
    return [file for file in files if file not in outputs]


def _list_sequence_images(directory: Path) -> list[Path]:
    from jaxcam.io.images import is_image

    return [path for path in directory.iterdir() if is_image(path)]


def _to_absolute(path: Path) -> Path:
    """Removes `..` without resolving symbolic links."""
    return Path(os.path.normpath(path.absolute()))
