"""`jaxcam demo`."""

import argparse
from pathlib import Path


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "render small scenes, and run each of the four systems on them"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "-o", "--output", required=True, type=Path, metavar="DIR", help="the output directory"
    )
    parser.add_argument("--seed", type=int, default=0, help="selects the scenes; default: 0")
    parser.add_argument("--force", action="store_true", help="replace existing results")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.demo.overview import run_all_demos

    paths, remarks = run_all_demos(options.output, seed=options.seed, force=options.force)
    print(*paths, *remarks, sep="\n")
    return 0
