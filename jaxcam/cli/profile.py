"""`jaxcam profile`."""

import argparse
import logging
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcam.cli.train import add_overrides
from jaxcam.cli.values import parse_positive_integer, parse_size
from jaxcam.errors import JaxcamError

if TYPE_CHECKING:
    from jaxcam.profiling.saved import SavedProfile

_SINGLE_PROFILE_OPTIONS = "config", "weights", "size", "grad", "hlo", "trace", "plot", "target"


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "time kernels, models and training steps against this device's limits"
    parser = commands.add_parser("profile", help=summary, description=summary)
    add = parser.add_argument
    add(
        "names", nargs="*", metavar="NAME", help="workloads to profile; default: kernels and models"
    )
    add("--list", action="store_true", help="show the names and their default settings")
    add("--config", help="time the sharded training step of this file or recipe")
    add("--weights", help="time inference with these weights, as `jaxcam export` writes it")
    add(
        "--models",
        nargs="*",
        metavar="RECIPE",
        help="tabulate rate, utilization and scaling; default: shipped and paper-size models",
    )
    add_overrides(parser)
    add("--size", type=parse_size, metavar="WxH", help="width and height of each image")
    add(
        "--batch",
        type=parse_positive_integer,
        metavar="N",
        help="items in one call; with --models, on each device",
    )
    add("--dtype", choices=("float32", "bfloat16", "float16", "uint8", "uint16"))
    add("--grad", action="store_true", help="time the gradients too")
    add(
        "--seconds",
        type=_parse_seconds,
        default=1.0,
        help="how long to time each workload; default: 1",
    )
    add(
        "--target",
        metavar="GPU",
        help="compile for a GPU such as h100, without needing one, and report counts, not times",
    )
    add(
        "--devices",
        type=parse_positive_integer,
        metavar="N",
        help="with --target, shard the batch over N GPUs",
    )
    add("--json", action="store_true", help="print JSON instead of text")
    add(
        "--compare",
        type=Path,
        metavar="JSON",
        help="the --json output of an earlier run, to compare with",
    )
    add("--hlo", type=Path, metavar="DIR", help="write each optimized program to DIR/NAME.hlo")
    add("--trace", type=Path, metavar="DIR", help="write Perfetto and XProf traces to DIR/NAME")
    add("--plot", type=Path, metavar="FILE", help="draw the roofline, as .png, .svg or .pdf")
    add("--force", action="store_true", help="overwrite existing output files")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    import jax

    from jaxcam.benchmarking import catalog
    from jaxcam.profiling.saved import read_run

    if options.target:
        # Otherwise the CUDA plugin would require a driver, or reserve a real GPU's memory.
        jax.config.update("jax_platforms", "cpu")
    catalog.check_names(options.names)
    if options.list:
        print(catalog.format_catalog(options.names))
        return 0
    _check_combinations(options)
    baselines = read_run(options.compare) if options.compare else []
    # Compile time would otherwise be the time to read the cache.
    jax.config.update("jax_enable_compilation_cache", False)
    if options.models is None:
        return _print_profiles(options, baselines)
    return _print_survey(options, baselines)


def _check_combinations(options: argparse.Namespace) -> None:
    if options.devices and not options.target:
        raise JaxcamError("--devices requires --target")
    for name in ("trace", "plot") if options.target else ():
        if getattr(options, name):
            raise JaxcamError(f"--{name} requires a timed run, so it cannot be used with --target")
    if options.models is not None:
        flags = [f"--{name}" for name in _SINGLE_PROFILE_OPTIONS if getattr(options, name)]
        if conflicts := [*options.names, *flags]:
            raise JaxcamError(f"--models cannot be combined with {conflicts[0]}")


def _print_profiles(options: argparse.Namespace, baselines: list["SavedProfile"]) -> int:
    from jaxcam.benchmarking.runner import OutputFiles, Selection, profile_selection
    from jaxcam.profiling import saved
    from jaxcam.profiling.workload import Size

    size = options.size and Size(*options.size)
    selection = Selection(
        options.names,
        options.config,
        options.set,
        options.batch,
        size,
        options.dtype,
        options.grad,
        options.weights,
    )
    inputs = [options.compare] if options.compare else []
    files = OutputFiles(options.hlo, options.trace, options.plot, options.force, inputs)
    results = profile_selection(
        selection, files, options.seconds, options.target, options.devices or 1
    )
    if options.json:
        print(saved.encode_run([saved.build_record(result, baselines) for result in results]))
        return 0
    for result in results:
        print(result)
        if options.compare:
            print(f"  compared  {saved.describe_comparison(result, baselines)}")
        print(flush=True)
    return 0


def _print_survey(options: argparse.Namespace, baselines: list["SavedProfile"]) -> int:
    from jaxcam.benchmarking import survey

    logging.getLogger(survey.__name__).setLevel(logging.INFO)
    rows = []
    try:
        for row in survey.run_survey(
            options.models, options.set, options.dtype, options.batch, options.seconds
        ):
            rows.append(row)
    finally:
        # An interrupted survey still shows its finished rows.
        if rows:
            table = survey.format_survey(rows, baselines if options.compare else None)
            print(table, file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(survey.encode_survey(rows, baselines))
    return int(any(isinstance(row, survey.Failure) for row in rows))


def _parse_seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise argparse.ArgumentTypeError(f"expected a number of seconds like 0.5, got {text!r}")
    return float(text)
