"""Names and checks the files that `jaxcam align` writes."""

import os
from collections.abc import Sequence
from pathlib import Path

from jaxcam.errors import JaxcamError
from jaxcam.io.images import WRITABLE_SUFFIXES
from jaxcam.io.outputs import check_not_inputs, check_target

MATRICES_FILE_NAME = "matrices.json"
MERGED_STEM = "merged"
VISUALIZATION_DIRECTORY_NAME = "pictures"


def get_image_suffix(source: Path, image_format: str | None) -> str:
    """By default TIFF stays TIFF, and the rest become PNG, which does not alter the reference."""
    if image_format is None:
        return source.suffix if source.suffix.lower() in (".tif", ".tiff") else ".png"
    if (suffix := "." + image_format.lower().removeprefix(".")) not in WRITABLE_SUFFIXES:
        names = ", ".join(name[1:] for name in WRITABLE_SUFFIXES)
        raise JaxcamError(f"--format must be one of {names} for images, got {image_format}")
    return suffix


def get_image_names(
    sources: Sequence[Path],
    pages: Sequence[int | None],
    image_format: str | None,
    reserved_stems: Sequence[str],
) -> list[str]:
    """Prefixes every name by its index if two would collide, or one is in `reserved_stems`."""
    page_digit_count = len(str(max(page or 0 for page in pages)))
    stems = [
        source.stem if page is None else f"{source.stem}-{page:0{page_digit_count}}"
        for source, page in zip(sources, pages, strict=True)
    ]
    # Many file systems are case-insensitive.
    if len({stem.casefold() for stem in stems}.difference(reserved_stems)) < len(stems):
        digit_count = len(str(len(stems) - 1))
        stems = [f"{index:0{digit_count}}-{stem}" for index, stem in enumerate(stems)]
    return [
        stem + get_image_suffix(source, image_format)
        for stem, source in zip(stems, sources, strict=True)
    ]


def get_visualization_paths(directory: Path, stem: str) -> list[Path]:
    return [directory / f"{stem}-{name}.png" for name in ("overlay", "mask", "attention")]


def check_targets(targets: Sequence[Path], *, force: bool, inputs: Sequence[Path]) -> None:
    """Raises the errors that writing `targets` would otherwise raise after the estimation."""
    check_not_inputs(targets, inputs)
    for target in targets:
        check_target(target, force=force)
    check_directories(targets)


def check_directories(targets: Sequence[Path]) -> None:
    for directory in {target.absolute().parent for target in targets}:
        ancestor = next(path for path in (directory, *directory.parents) if path.exists())
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
            raise JaxcamError(f"cannot write in {ancestor}: it is read-only, or not a directory")
