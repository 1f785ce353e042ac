"""The options that every converting command has for many inputs, and running their jobs."""

import argparse
import logging
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from jaxcam.cli.cluster_options import add_cluster_options, parse_cluster_options
from jaxcam.cli.values import parse_positive_integer
from jaxcam.errors import JaxcamError
from jaxcam.jobs.inputs import Entry, build_list_entries, expand_directories
from jaxcam.jobs.job import Converter, Job
from jaxcam.jobs.shards import Shard, get_cluster_shard

_log = logging.getLogger(__name__)

_MAX_LOGGED_FILES = 5
# Any other option is assumed to affect the outputs, so that a new one cannot be overlooked.
_UNRECORDED_OPTIONS = (
    *("run", "sources", "list", "output", "force", "json", "weights", "summary", "jobs", "shard"),
    *("distributed", "coordinator", "processes", "process_id", "ignored_files"),
)
# Records that predate an option mean its default: one of these, or else None or False.
_IMPLIED_OPTIONS = (("dtype", "float32"),)
# Every record has had these, so their None or False is part of its digest.
_ORIGINAL_OPTIONS = (
    *("codec", "crf", "preset", "crop", "fps", "tripod", "gyro", "lens", "flow", "factor", "time"),
    *("slow", "folder_fps", "quality", "pictures", "plot", "strength", "step", "column"),
    "steps_per_dioptre",
)


def add_batch_options(parser: argparse.ArgumentParser, *, list_format: str) -> None:
    add = parser.add_argument_group("many inputs").add_argument
    add("--list", type=Path, metavar="FILE", help=f"one job on each line: {list_format}")
    add(
        "--jobs",
        type=parse_positive_integer,
        metavar="N",
        help="concurrent jobs; default: from the core and device counts",
    )
    add(
        "--shard",
        type=_parse_shard,
        default=Shard(),
        metavar="I/N",
        help="run shard I of N, counting from 0",
    )
    add("--summary", type=Path, metavar="FILE", help="write each job's status as JSON")
    add_cluster_options(parser)
    parser.set_defaults(ignored_files=())


def add_dtype_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16"),
        default="float32",
        help="of the network's activations; bfloat16 is for accelerators; default: float32",
    )


def add_location_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--keep-location",
        action="store_true",
        help="copy the input's recorded location to the output; default: omit it",
    )


def is_directory_output(output: str) -> bool:
    return is_explicit_directory(output) or not Path(output).suffix


def is_explicit_directory(output: str) -> bool:
    return Path(output).is_dir() or output.endswith(("/", os.sep))


def collect_single_entries(options: argparse.Namespace) -> list[Entry]:
    """Returns the positional and the listed inputs of a command whose job has one input."""
    if not (options.sources or options.list):
        raise JaxcamError("name an input, or a --list of them")
    entries = [Entry((source,)) for source in options.sources]
    return entries + (read_list_entries(options, path_counts=(1,)) if options.list else [])


def has_list_file(options: argparse.Namespace) -> bool:
    """Validates a command whose job is a group of inputs: one positional group, or a list."""
    if bool(options.sources) == bool(options.list):
        raise JaxcamError("name the inputs or give a --list of them, but not both")
    if options.list and options.output and not is_directory_output(options.output):
        raise JaxcamError(f"--list needs a directory for -o, not the file {options.output}")
    return bool(options.list)


def read_list_entries(
    options: argparse.Namespace, path_counts: tuple[int, ...] | None = None
) -> list[Entry]:
    from jaxcam.jobs.list_files import read_list_file

    return build_list_entries(read_list_file(options.list, path_counts=path_counts), options.list)


def expand_entries(
    entries: Sequence[Entry],
    suffixes: Collection[str],
    options: argparse.Namespace,
    has_input_content: Callable[[Path], bool] = lambda _: False,
) -> list[Entry]:
    """Searches directories, except for the run's list and summaries. Reports unused files."""
    from jaxcam.jobs.summary import is_summary_of

    list_path, summary_path = (path and path.resolve() for path in (options.list, options.summary))

    def is_excluded(path: Path) -> bool:
        return path == list_path or bool(summary_path and is_summary_of(summary_path, path))

    expanded, ignored = expand_directories(
        entries, suffixes, Path(options.output), is_excluded, has_input_content
    )
    report_ignored_files(options, ignored, "have other extensions or are earlier outputs")
    return expanded


def report_ignored_files(options: argparse.Namespace, ignored: Sequence[Path], reason: str) -> None:
    """Logs the files, and stores them in `options.ignored_files` for the summary."""
    if ignored:
        remaining_count = len(ignored) - _MAX_LOGGED_FILES
        _log.warning(
            "no job for these files, which %s: %s%s",
            reason,
            ", ".join(map(str, ignored[:_MAX_LOGGED_FILES])),
            f", and {remaining_count} more that --summary lists" * (remaining_count > 0),
        )
    options.ignored_files = ignored


def run_jobs(
    options: argparse.Namespace,
    jobs: Sequence[Job],
    convert: Converter,
    *,
    system: str,
    is_batch: bool,
    list_inputs: Callable[[Job], Iterable[Path]] = lambda job: job.sources,
    shared_inputs: Sequence[Path] = (),
) -> int:
    """Returns the exit status. Unless `is_batch`, no record is written and an error is raised.

    `list_inputs` returns the files that one job reads; `shared_inputs` are read by every job.
    """
    from jaxcam.jobs import digests
    from jaxcam.jobs.conflicts import check_conflicts
    from jaxcam.jobs.manifest import Manifest, build_provenance
    from jaxcam.jobs.runner import JobRunner
    from jaxcam.jobs.summary import check_summary_target, get_summary_path, write_summary
    from jaxcam.runtime.cancellation import cancel_on, handle_stop_signals

    shard = options.shard
    if shard.total > 1:
        # Shards may share a GPU, of whose memory JAX would reserve 75% for the first.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if cluster := parse_cluster_options(options):
        shard = shard.split_shard(get_cluster_shard(*cluster))
    summary_path = options.summary and get_summary_path(options.summary, shard)
    summary_jobs = [Job((Path("--summary"),), (summary_path,))] if summary_path else []
    option_paths = [Path(path) for path in (options.list, options.weights) if path]
    check_conflicts([*jobs, *summary_jobs], [*shared_inputs, *option_paths])
    if summary_path:
        check_summary_target(summary_path, force=options.force)

    local_jobs = [job._replace(force=options.force) for job in shard.select_jobs(jobs)]
    runner = JobRunner(local_jobs, _print_line)
    with handle_stop_signals(interrupt=True) as stop_requested:
        try:
            manifest = None
            if is_batch and options.output:
                has_weights = options.weights is not False
                provenance = build_provenance(
                    _get_recorded_options(options) | {"files": digests.hash_files(shared_inputs)},
                    digests.hash_weights(system, options.weights) if has_weights else "",
                )
                manifest = Manifest(Path(options.output), provenance, list_inputs)
            with cancel_on(stop_requested):
                runner.run_all(
                    convert, manifest=manifest, worker_count=options.jobs, keep_going=is_batch
                )
        finally:
            if summary_path:
                write_summary(
                    summary_path, runner.jobs, runner.statuses, shard, options.ignored_files
                )
    statuses = [job_status.status for job_status in runner.statuses]
    if skipped_count := statuses.count("skipped"):
        _log.warning("skipped %d of %d: already up to date", skipped_count, len(statuses))
    return int("failed" in statuses)


def _get_recorded_options(options: argparse.Namespace) -> dict[str, object]:
    """Paths are replaced by a placeholder, because files are identified by their content."""
    return {
        name: "a file" if isinstance(value, Path) else value
        for name, value in vars(options).items()
        if name not in _UNRECORDED_OPTIONS and (name, value) not in _IMPLIED_OPTIONS
        if name in _ORIGINAL_OPTIONS or not (value is None or value is False)
    }


def _print_line(text: str) -> None:
    # One write, so that the lines of several processes do not interleave.
    print(f"{text}\n", end="", flush=True)


def _parse_shard(text: str) -> Shard:
    index, _, total = text.partition("/")
    if not (index.isdecimal() and total.isdecimal() and int(index) < int(total)):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N - 1, got {text!r}")
    return Shard(int(index), int(total))
