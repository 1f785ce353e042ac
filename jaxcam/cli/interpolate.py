"""The `jaxcam interpolate` command."""

import argparse
from dataclasses import asdict
from functools import partial
from pathlib import Path

from jaxcam.cli.batch_options import (
    add_batch_options,
    add_dtype_option,
    has_list_file,
    is_directory_output,
    read_list_entries,
    run_jobs,
)
from jaxcam.cli.video_options import (
    add_read_options,
    add_video_options,
    build_video_jobs,
    get_video_target,
    list_clip_files,
    parse_read_options,
    reject_read_options,
)
from jaxcam.errors import JaxcamError
from jaxcam.jobs.inputs import Entry
from jaxcam.jobs.job import Job, JobResult

_VIDEO_ONLY_OPTIONS = ("fps", "slow", "folder_fps", "codec", "crf", "preset")


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "raise the frame rate of videos, slow them down, or interpolate two images"
    parser = commands.add_parser("interpolate", help=summary, description=summary)
    add = parser.add_argument
    sources_help = "a video, a directory of videos or images, or two images"
    add("sources", nargs="*", type=Path, metavar="VIDEO", help=sources_help)
    add_video_options(parser)
    add_read_options(parser)
    add_timing = parser.add_mutually_exclusive_group().add_argument
    add_timing("--factor", type=float, metavar="N", help="multiply the frame rate by N; default: 2")
    add_timing("--fps", metavar="RATE", help="the new frame rate, such as 60, 59.94 or 60000/1001")
    add_timing(
        "--time", type=float, metavar="T", help="between two images, from 0 to 1; default: 0.5"
    )
    add("--slow", type=float, metavar="N", help="make the video N times as long, audio included")
    add("--folder-fps", metavar="RATE", help="frame rate of a directory of images; default: 30")
    add("--quality", choices=("fast", "best"), help="default: fast for video, best for images")
    add("--weights", help="the network: a shipped name or a file; default: interpolation")
    add_dtype_option(parser)
    add_batch_options(parser, list_format="a video, a directory, or two tab-separated images")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.interpolation.timeline import parse_retiming
    from jaxcam.io.images import is_image

    # This reports an invalid value once for all inputs, and before JAX is imported.
    parse_retiming(options.factor, options.fps, options.slow)
    listed = read_list_entries(options, path_counts=(1, 2)) if options.list else []
    if not (options.sources or listed):
        raise JaxcamError("expected an input or --list")
    is_image_pair = len(options.sources) == 2 and all(map(is_image, options.sources))
    groups = [options.sources] if is_image_pair else [[source] for source in options.sources]
    entries = [*(Entry(tuple(group)) for group in groups), *listed]
    image_flags = {tuple(map(is_image, entry.sources)) for entry in entries}
    if image_flags == {(True, True)}:
        return _run_on_images(options, entries)
    if image_flags != {(False,)}:
        raise JaxcamError("expected exactly two images, a directory of images, or videos")
    if options.time is not None:
        raise JaxcamError("--time is for two images; videos take --factor, --fps or --slow")
    return _run_on_videos(options, entries)


def _run_on_videos(options: argparse.Namespace, entries: list[Entry]) -> int:
    read_options, jobs = parse_read_options(options), build_video_jobs(entries, options)

    from jaxcam.interpolation.pipeline import interpolate_video

    def process_job(job: Job) -> JobResult:
        [source], target = job.sources, get_video_target(job, options)
        summary = interpolate_video(
            source,
            target,
            factor=options.factor,
            quality=options.quality or "fast",
            weights=options.weights,
            dtype=options.dtype,
            keep_location=options.keep_location,
            force=job.force,
            progress=job.progress,
            **asdict(read_options),
            **{name: getattr(options, name) for name in _VIDEO_ONLY_OPTIONS},
        )
        details = [f"{_format_count(summary.frames, 'frame')} at {float(summary.rate):.5g} fps"]
        if summary.shots > 1:
            details.append(_format_count(summary.shots - 1, "cut"))
        if summary.repeats:
            details.append(f"{_format_count(summary.repeats, 'repeated frame')} replaced")
        return JobResult(f"{target}: {', '.join(details)}")

    is_batch = is_directory_output(options.output)
    return run_jobs(
        options,
        jobs,
        process_job,
        system="interpolation",
        is_batch=is_batch,
        list_inputs=list_clip_files,
    )


def _run_on_images(options: argparse.Namespace, entries: list[Entry]) -> int:
    from jaxcam.io.image_writer import check_image_target, write_image
    from jaxcam.io.images import read_pair
    from jaxcam.runtime.buckets import apply_in_bucket

    reject_read_options(options)
    for name in (*_VIDEO_ONLY_OPTIONS, "format"):
        if getattr(options, name) is not None:
            raise JaxcamError(f"--{name.replace('_', '-')} is for videos, not for two images")
    times, is_batch = _compute_image_times(options), has_list_file(options)
    quality = options.quality or "best"
    jobs = [
        Job(entry.sources, _build_image_targets(options, entry, len(times))) for entry in entries
    ]

    def process_job(job: Job) -> JobResult:
        for target in job.targets:
            check_image_target(target, force=job.force)
        a, b = read_pair(*job.sources)

        from jaxcam.interpolation.inference import interpolate

        predict = partial(
            interpolate, quality=quality, weights=options.weights, dtype=options.dtype
        )
        for target, t in zip(job.targets, times, strict=True):
            image = apply_in_bucket(partial(predict, t=t), a, b)
            write_image(
                target,
                image,
                force=job.force,
                metadata_source=job.sources[0],
                keep_location=options.keep_location,
            )
        return JobResult("\n".join(map(str, job.targets)))

    return run_jobs(options, jobs, process_job, system="interpolation", is_batch=is_batch)


def _compute_image_times(options: argparse.Namespace) -> list[float]:
    factor = options.factor or 2
    if factor < 2 or factor % 1:
        raise JaxcamError(f"two images need an integer --factor of at least 2, got {factor:g}")
    times = [step / factor for step in range(1, int(factor))]
    if options.time is not None:
        if not 0 <= options.time <= 1:
            raise JaxcamError(f"--time must be from 0 to 1, got {options.time:g}")
        times = [options.time]
    return times


def _build_image_targets(options: argparse.Namespace, entry: Entry, count: int) -> tuple[Path, ...]:
    output = Path(options.output)
    if options.list:
        output = output / entry.subdirectory / entry.stem
        if count == 1:
            return (output.with_name(f"{output.name}.png"),)
    if is_directory_output(options.output):
        return tuple(output / f"{number:02}.png" for number in range(1, count + 1))
    if count > 1:
        raise JaxcamError(f"{count} images need a directory for -o, not the file {output}")
    return (output,)


def _format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
