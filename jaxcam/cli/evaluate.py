"""`jaxcam eval`."""

import argparse

from jaxcam.cli import (
    evaluate_focus,
    evaluate_homography,
    evaluate_interpolation,
    evaluate_stabilization,
    evaluate_validation,
)


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "score a system beside its baselines"
    parser = commands.add_parser("eval", help=summary, description=summary)
    systems = parser.add_subparsers(title="systems", required=True, metavar="SYSTEM")
    for system in (
        evaluate_stabilization,
        evaluate_interpolation,
        evaluate_homography,
        evaluate_focus,
        evaluate_validation,
    ):
        system.add_subparser(systems)
