"""The `jaxcam extrapolate` command."""

import argparse
from functools import partial
from pathlib import Path

from jaxcam.cli.batch_options import (
    add_batch_options,
    add_dtype_option,
    add_location_option,
    has_list_file,
    read_list_entries,
    run_jobs,
)
from jaxcam.errors import JaxcamError
from jaxcam.jobs.job import Job, JobResult


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "predict the image that follows two others"
    parser = commands.add_parser("extrapolate", help=summary, description=summary)
    add = parser.add_argument
    add("sources", nargs="*", type=Path, metavar="IMAGE", help="the earlier, then the later")
    add("-o", "--output", required=True, metavar="OUT", help="an image; with --list, a directory")
    add("--force", action="store_true", help="replace an existing output")
    add("--quality", choices=("fast", "best"), default="best", help="default: best")
    add("--weights", help="the network: a shipped name or a file; default: interpolation")
    add_dtype_option(parser)
    add_location_option(parser)
    add_batch_options(parser, list_format="two tab-separated images")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.io.image_writer import check_image_target, write_image
    from jaxcam.io.images import read_pair
    from jaxcam.runtime.buckets import apply_in_bucket

    output = Path(options.output)
    if is_batch := has_list_file(options):
        entries = read_list_entries(options, path_counts=(2,))
        jobs = [
            Job(entry.sources, (output / entry.subdirectory / f"{entry.stem}.png",))
            for entry in entries
        ]
    elif len(options.sources) == 2:
        jobs = [Job(tuple(options.sources), (output,))]
    else:
        raise JaxcamError(f"expected two images, got {len(options.sources)}")

    def process_job(job: Job) -> JobResult:
        [target] = job.targets
        check_image_target(target, force=job.force)
        a, b = read_pair(*job.sources)

        # Imported late, so that invalid inputs are reported before JAX loads.
        from jaxcam.interpolation.inference import extrapolate

        settings = {name: getattr(options, name) for name in ("quality", "weights", "dtype")}
        image = apply_in_bucket(partial(extrapolate, **settings), a, b)
        write_image(
            target,
            image,
            force=job.force,
            metadata_source=job.sources[0],
            keep_location=options.keep_location,
        )
        return JobResult(str(target))

    return run_jobs(options, jobs, process_job, system="interpolation", is_batch=is_batch)
