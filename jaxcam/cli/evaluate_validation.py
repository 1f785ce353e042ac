"""`jaxcam eval validation`."""

import argparse
import json

from jaxcam.cli.train import add_overrides


def add_subparser(systems: "argparse._SubParsersAction") -> None:
    summary = "score weights of any system, including your own, on a config's validation set"
    parser = systems.add_parser("validation", help=summary, description=summary)
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a TOML file, or a shipped recipe such as focus")
    add("--weights", required=True, help="a shipped name or a file")
    add_overrides(parser)
    add("--json", action="store_true", help="print the scores as JSON")
    parser.set_defaults(run=run_command)


def run_command(options: argparse.Namespace) -> int:
    from jaxcam.training.runs import validate_model
    from jaxcam.training.validation_cache import format_scores

    scores = validate_model(options.config, options.weights, overrides=options.set)
    print(json.dumps(scores, indent=1) if options.json else format_scores(scores))
    return 0
