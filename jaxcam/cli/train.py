"""`jaxcam train`."""

import argparse
import logging
import os
import signal
import sys

from jaxcam.cli.cluster_options import add_cluster_options, parse_cluster_options
from jaxcam.errors import JaxcamError

_TERMINATED_EXIT_CODE = 128 + signal.SIGTERM
_log = logging.getLogger(__name__)


def add_subparser(commands: "argparse._SubParsersAction") -> None:
    summary = "train a model; run the same command again to resume"
    parser = commands.add_parser("train", help=summary, description=summary)
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a TOML file, or a shipped recipe such as focus")
    add("--workdir", required=True, metavar="DIR", help="the directory or bucket URL of this run")
    add_overrides(parser)
    add("--init", metavar="WEIGHTS", help="weights to fine-tune: a shipped name or a file")
    add_cluster_options(parser)
    parser.set_defaults(run=run_command)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key of the config, such as optimizer.learning_rate=3e-4",
    )


def run_command(options: argparse.Namespace) -> int:
    import jax

    from jaxcam.runtime.devices import join_cluster
    from jaxcam.training import devices
    from jaxcam.training.config import read_config
    from jaxcam.training.runs import train_model
    from jaxcam.training.validation_cache import format_scores

    # An invalid config must fail before this process waits for the others.
    read_config(options.config, options.set)
    if cluster := parse_cluster_options(options):
        join_cluster(*cluster)
    if devices.is_leader():
        logging.getLogger("jaxcam").setLevel(logging.INFO)
    # Orbax's dependencies add a handler to the root logger, which would duplicate every line.
    logging.getLogger("jaxcam").propagate = False

    try:
        result = train_model(options.config, options.workdir, options.init, overrides=options.set)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, JaxcamError) or not devices.is_distributed():
            raise
        _log.error("stopped, possibly because another process died; run again to resume: %s", error)
        sys.stderr.flush()
        # A normal exit would wait minutes for the dead process at JAX's shutdown barrier.
        os._exit(1)

    if result.after is None:
        _log.info("stopped after saving step %d; run the same command to resume", result.step)
        return _TERMINATED_EXIT_CODE
    if devices.is_leader():
        if result.before:
            print(f"before: {format_scores(result.before)}")
        print(f"{'after' if result.before else 'validation'}: {format_scores(result.after)}")
        print(f"{result.weights}: the weights of step {result.best_step}")
    return 0
