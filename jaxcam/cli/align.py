"""`jaxcam align`."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcam.cli.batch_options import (
    add_batch_options,
    add_dtype_option,
    add_location_option,
    has_list_file,
    is_directory_output,
    read_list_entries,
    run_jobs,
)
from jaxcam.cli.video_options import (
    add_encoding_options,
    add_read_options,
    get_video_name,
    list_clip_files,
    parse_read_options,
    reject_read_options,
)
from jaxcam.errors import JaxcamError
from jaxcam.jobs.inputs import Entry
from jaxcam.jobs.job import Job, JobResult

if TYPE_CHECKING:
    from jaxcam.homography.pipeline import OutputOptions, PairEstimator
    from jaxcam.homography.reports import Report
    from jaxcam.io.video.clip import ReadOptions

_ENCODING_OPTIONS = ("codec", "crf", "preset")


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "align a pair, a burst or a video to one of its images"
    parser = commands.add_parser("align", help=summary, description=summary)
    add = parser.add_argument
    sources_help = "two or more images, a TIFF stack, one directory of images, or one video"
    add("sources", nargs="*", type=Path, metavar="IMAGE", help=sources_help)
    output_help = "a directory, an image for a pair, or a video for a video; default: only print"
    add("-o", "--output", metavar="OUT", help=output_help)
    add("--reference", default="0", metavar="WHICH", help="an index or a file name; default: 0")
    add("--crop", action="store_true", help="keep only the rectangle that all images cover")
    format_help = "with a directory for -o: png, tif, jpg and so on, or for a video also mkv or mov"
    add(
        "--format",
        type=lambda text: text.lower().removeprefix("."),
        metavar="SUFFIX",
        help=format_help,
    )
    merge_help = "combine the aligned images into one: the file -o, or merged.png in a directory"
    add("--merge", choices=("mean", "median"), help=merge_help)
    add("--pictures", action="store_true", help="also draw the overlay, plane mask and attention")
    add("--json", action="store_true", help="print the matrices as JSON")
    add("--weights", help="the network: a shipped name or a file")
    add_dtype_option(parser)
    add("--force", action="store_true", help="replace existing outputs")
    add_location_option(parser)
    add_read_options(parser)
    add_encoding_options(parser)
    add_batch_options(parser, list_format="tab-separated images, a directory, or a video")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    if options.pictures and not options.output:
        raise JaxcamError("--pictures requires -o")
    if options.format and not (options.output and is_directory_output(options.output)):
        raise JaxcamError("--format requires a directory for -o; a file's suffix is its format")
    read_options = parse_read_options(options)
    output = Path(options.output) if options.output else None
    output_directory = output if output and is_directory_output(options.output) else None
    if is_batch := has_list_file(options):
        jobs = [
            Job(entry.sources, (output / entry.subdirectory / entry.stem,) if output else ())
            for entry in read_list_entries(options)
        ]
    else:
        # A single job does not own its output directory, so it checks each file that it writes.
        jobs = [Job(tuple(options.sources), (output,) if output and not output_directory else ())]

    def run_job(job: Job) -> JobResult:
        from jaxcam.homography.pipeline import OutputOptions, bind_estimator
        from jaxcam.io.images import is_image

        directory = job.targets[0] if is_batch and output else output_directory
        output_options = OutputOptions(
            file=None if directory else output,
            directory=directory,
            crop=options.crop,
            visualize=options.pictures,
            keep_location=options.keep_location,
            force=job.force,
            show_progress=job.progress,
            image_format=options.format,
            merge=options.merge,
        )
        estimate_pairs = bind_estimator(options.weights, options.dtype, options.sources)
        first, *others = job.sources
        is_video = not (others or first.is_dir() or is_image(first))
        if is_video:
            report = _run_video_pipeline(options, job, estimate_pairs, output_options, read_options)
        else:
            report = _run_image_pipeline(options, job, estimate_pairs, output_options)
        lines = [report.to_json().rstrip()] if options.json else _format_report(report, is_video)
        untrusted_count = sum(not view.is_trusted for view in report.views)
        error = f"{untrusted_count} of {len(report.views)} images did not match the reference"
        return JobResult("\n".join(lines), error if untrusted_count else None)

    return run_jobs(
        options, jobs, run_job, system="homography", is_batch=is_batch, list_inputs=list_clip_files
    )


def _run_image_pipeline(
    options: argparse.Namespace, job: Job, estimate_pairs: "PairEstimator", output: "OutputOptions"
) -> "Report":
    from jaxcam.homography.pipeline import run_image_pipeline

    reject_read_options(options)
    _reject_encoding_options(options)
    return run_image_pipeline(job.sources, estimate_pairs, output, reference=options.reference)


def _run_video_pipeline(
    options: argparse.Namespace,
    job: Job,
    estimate_pairs: "PairEstimator",
    output: "OutputOptions",
    read_options: "ReadOptions",
) -> "Report":
    from jaxcam.homography.video_pipeline import run_video_pipeline
    from jaxcam.io.video.encoders import Encoding

    if not options.reference.isdecimal():
        raise JaxcamError(f"--reference must be a frame index for a video, got {options.reference}")
    if options.merge:
        raise JaxcamError(f"--merge applies only to images, got the video {job.sources[0]}")
    if output.directory:
        name = get_video_name(Entry(job.sources), options.format)
        output = output._replace(file=output.directory / name)
    if not output.file:
        _reject_encoding_options(options)
    return run_video_pipeline(
        job.sources[0],
        estimate_pairs,
        output,
        reference_index=int(options.reference),
        encoding=Encoding(options.codec, options.crf, options.preset),
        read_options=read_options,
    )


def _reject_encoding_options(options: argparse.Namespace) -> None:
    for name in _ENCODING_OPTIONS:
        if getattr(options, name) is not None:
            raise JaxcamError(f"--{name} applies only to video output")


def _format_report(report: "Report", is_video: bool) -> Iterator[str]:
    views = report.views
    trusted_count = sum(view.is_trusted for view in views)
    if is_video and views[0].output:
        yield f"{views[0].output}: {trusted_count} of {len(views)} frames aligned"
    else:
        for index, view in enumerate(views):
            name = f"frame {index}" if is_video else view.name
            status = f"confidence {view.confidence:.2f}, method {view.method}"
            status = "the reference" if index == report.reference_index else status
            status += "" if view.is_trusted else ", not trusted"
            yield f"{name}: {status}" + (f" -> {view.output}" if view.output else "")
            if index != report.reference_index and not (view.output or report.merged):
                for row in view.matrix:
                    yield "".join(f"{value:17.9g}" for value in row)
    if crop := report.crop:
        yield f"crop: {crop.width}x{crop.height} at ({crop.x}, {crop.y})"
    if report.merged:
        yield f"{report.merged}: {trusted_count} of {len(views)} images merged"
