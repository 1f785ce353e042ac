"""The options and output paths of the commands that read or write video."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcam.cli.batch_options import (
    add_location_option,
    expand_entries,
    is_directory_output,
    report_ignored_files,
)
from jaxcam.errors import JaxcamError
from jaxcam.io.discovery import find_files
from jaxcam.jobs.inputs import Entry
from jaxcam.jobs.job import Job

if TYPE_CHECKING:
    from jaxcam.io.video.clip import ReadOptions

_READ_OPTIONS = "start", "end", "hwaccel"
_SEQUENCE_STEM = "%06d"


def add_read_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading video").add_argument
    add("--start", type=float, metavar="S", help="skip the frames before S seconds")
    add("--end", type=float, metavar="S", help="stop before the frame at S seconds")
    add("--hwaccel", metavar="TYPE", help="decode on a device, such as cuda; default: software")


def parse_read_options(options: argparse.Namespace) -> "ReadOptions":
    """Reports an invalid range or a missing device once, before any job starts."""
    from jaxcam.io.video.clip import ReadOptions

    if options.hwaccel:
        from jaxcam.io.video.hardware import check_decoding_device

        check_decoding_device(options.hwaccel)
    return ReadOptions(options.start, options.end, options.hwaccel)


def reject_read_options(options: argparse.Namespace) -> None:
    """For inputs that have no time axis, such as still images."""
    for name in _READ_OPTIONS:
        if getattr(options, name) is not None:
            raise JaxcamError(f"--{name} applies only to video input")


def add_video_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="a .mp4, .mov, .mkv or .webm file, images as in frames/%%04d.png, or a directory",
    )
    parser.add_argument(
        "--format",
        type=lambda text: text.lower().removeprefix("."),
        metavar="SUFFIX",
        help="with a directory for -o: a container such as mkv, or png, tif or jpg for images",
    )
    parser.add_argument("--force", action="store_true", help="replace an existing output")
    add_location_option(parser)
    add_encoding_options(parser)


def add_encoding_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("encoding, as in ffmpeg")
    group.add_argument("--codec", help="default: libx264, libx265 above 8 bits, VP9 for WebM")
    group.add_argument("--crf", type=float, help="lower is better; default: 18 (24 for WebM)")
    group.add_argument("--preset", help="default: veryfast")


def build_video_jobs(entries: Sequence[Entry], options: argparse.Namespace) -> list[Job]:
    """A directory is an image sequence if it contains no video, or if -o is a file."""
    from jaxcam.io.video.clip import VIDEO_SUFFIXES

    output = Path(options.output)
    if is_directory_output(options.output):
        expanded = expand_entries(entries, VIDEO_SUFFIXES, options, _has_video_content)
        paths = (output / e.subdirectory / get_video_name(e, options.format) for e in expanded)
        # A job owns the directory of its image sequence.
        return [
            Job(entry.sources, (path.parent if _is_sequence_format(options.format) else path,))
            for entry, path in zip(expanded, paths, strict=True)
        ]
    if len(entries) > 1:
        raise JaxcamError(f"several inputs need a directory for -o, not the file {output}")
    if options.format:
        raise JaxcamError(f"--format needs a directory for -o; the suffix of {output} selects it")
    if (source := entries[0].sources[0]).is_dir():
        videos = find_files(source, VIDEO_SUFFIXES, lambda path: path == output.resolve())
        reason = "are videos, but a file for -o selects their directory's images"
        report_ignored_files(options, videos, reason)
    return [Job(entries[0].sources, (output,))]


def _has_video_content(path: Path) -> bool:
    from jaxcam.io.images import is_image
    from jaxcam.io.video.containers import is_video_file

    return not is_image(path) and is_video_file(path)


def get_video_target(job: Job, options: argparse.Namespace) -> Path:
    """Returns the file, or the pattern of images, that a job of `build_video_jobs` writes."""
    if _is_sequence_format(options.format):
        return job.targets[0] / f"{_SEQUENCE_STEM}.{options.format}"
    return job.targets[0]


def get_video_name(entry: Entry, output_format: str | None = None) -> str:
    """Returns the output's relative path. `output_format` is a suffix without its dot."""
    from jaxcam.io.images import WRITABLE_SUFFIXES
    from jaxcam.io.video.writer import CONTAINERS

    [source] = entry.sources
    if output_format is None:
        return source.name if source.suffix.lower() in CONTAINERS else f"{entry.stem}.mp4"
    if _is_sequence_format(output_format):
        return f"{entry.stem}/{_SEQUENCE_STEM}.{output_format}"
    if f".{output_format}" not in CONTAINERS:
        names = ", ".join(suffix[1:] for suffix in (*CONTAINERS, *WRITABLE_SUFFIXES))
        raise JaxcamError(f"--format must be one of {names}, got {output_format!r}")
    return f"{entry.stem}.{output_format}"


def _is_sequence_format(output_format: str | None) -> bool:
    from jaxcam.io.images import WRITABLE_SUFFIXES

    return f".{output_format}" in WRITABLE_SUFFIXES


def list_clip_files(job: Job) -> list[Path]:
    """Returns the job's sources, with each directory replaced by its images."""
    from jaxcam.io.images import list_images

    return [
        file for path in job.sources for file in (list_images(path) if path.is_dir() else [path])
    ]
