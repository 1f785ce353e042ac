"""`jaxcam focus`."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcam.cli.batch_options import (
    add_batch_options,
    add_dtype_option,
    collect_single_entries,
    expand_entries,
    is_directory_output,
    is_explicit_directory,
    run_jobs,
)
from jaxcam.errors import JaxcamError
from jaxcam.jobs.job import Job, JobResult

if TYPE_CHECKING:
    from jaxcam.focus.logs import Recording


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "smooth the lens positions in an autofocus log"
    parser = commands.add_parser("focus", help=summary, description=summary)
    add = parser.add_argument
    log_help = "rpicam metadata, CSV with named columns, or a directory of such logs"
    add("sources", nargs="*", type=Path, metavar="LOG", help=log_help)
    add("-o", "--output", required=True, metavar="OUT", help="a .csv or .json file, or a directory")
    plot_help = "plot both paths; default: OUT as .png"
    add("--plot", nargs="?", const=True, type=Path, metavar="FILE", help=plot_help)
    add(
        "--strength", type=float, help="from 0 (fastest response) to 1 (least travel); default: 0.5"
    )
    add("--step", type=float, help="round to multiples of this; default: 1 for whole motor steps")
    add_log_options(parser)
    add("--weights", help="a shipped name or a file; default: focus")
    add_dtype_option(parser)
    add("--force", action="store_true", help="overwrite existing outputs")
    add_batch_options(parser, list_format="a log or a directory")
    parser.set_defaults(run=run_command)


def add_log_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps-per-dioptre", type=float, metavar="N", help="the scale of a log in motor steps")
    add("--column", metavar="NAME", help="the position column, if its name is not standard")
    add("--fps", type=float, help="overrides the log's timestamps; default without them: 30")


def read_recording(path: Path, options: argparse.Namespace) -> "Recording":
    """Reads the log at `path` with the options of `add_log_options`."""
    from jaxcam.focus.logs import open_log

    return open_log(
        path, column=options.column, fps=options.fps, steps_per_dioptre=options.steps_per_dioptre
    )


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.io import limits
    from jaxcam.io.inputs import check_sizes
    from jaxcam.io.lens_logs import LOG_SUFFIXES

    entries, output = collect_single_entries(options), Path(options.output)
    has_many_logs = len(entries) > 1 or bool(options.list) or entries[0].sources[0].is_dir()
    # A single log's output may be a file without a suffix.
    is_batch = (is_directory_output if has_many_logs else is_explicit_directory)(options.output)
    if has_many_logs and not is_batch:
        raise JaxcamError(f"several logs need a directory for -o, not the file {output}")
    if is_batch and isinstance(options.plot, Path):
        raise JaxcamError("--plot takes no file name when -o is a directory: each log has a plot")

    jobs = []
    for entry in expand_entries(entries, LOG_SUFFIXES, options) if is_batch else entries:
        [source] = entry.sources
        if source.is_dir():
            raise JaxcamError(f"{source} contains no logs: none ends in {', '.join(LOG_SUFFIXES)}")
        suffix = ".json" if source.suffix.lower() == ".json" else ".csv"
        table_path = output / entry.subdirectory / f"{source.stem}{suffix}" if is_batch else output
        plot_path = table_path.with_suffix(".png") if options.plot is True else options.plot
        if plot_path and not is_batch and plot_path.resolve() == table_path.resolve():
            raise JaxcamError(f"the table and the plot cannot both be {plot_path}")
        jobs.append(Job(entry.sources, (table_path, plot_path) if plot_path else (table_path,)))
    run_job = partial(_run_job, options, min(len(jobs), options.jobs or len(jobs)))
    return run_jobs(
        options,
        jobs,
        run_job,
        system="focus",
        is_batch=is_batch,
        list_inputs=lambda job: check_sizes(job.sources, limits.RECORDS),
    )


def _run_job(options: argparse.Namespace, max_concurrent_logs: int, job: Job) -> JobResult:
    import numpy as np

    from jaxcam.focus.metrics import compute_travel
    from jaxcam.focus.pipeline import smooth_recording, write_results
    from jaxcam.io.figures import check_figure_target
    from jaxcam.io.outputs import check_target

    table_path, *plot_paths = job.targets
    check_target(table_path, force=job.force)
    for plot_path in plot_paths:
        check_figure_target(plot_path, force=job.force)

    recording = read_recording(job.sources[0], options)
    lens = smooth_recording(
        recording,
        strength=options.strength,
        step=options.step,
        weights=options.weights,
        dtype=options.dtype,
        max_concurrent_logs=max_concurrent_logs,
    )
    write_results(recording, lens, job.targets, force=job.force)
    before, after = (compute_travel(x[np.isfinite(x)]) for x in (recording.positions, lens))
    change = f"travel {before:.4g} to {after:.4g} {recording.unit}"
    summary = f"{len(lens)} frames at {recording.fps:g} fps"
    return JobResult(f"{table_path}: {summary}, {change if before else 'the lens never moves'}")
