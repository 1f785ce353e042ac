"""The command's entry point. Commands import their system lazily, so `--help` is fast."""

import argparse
import gc
import logging
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from jaxcam.cli import (
    align,
    convert,
    demo,
    evaluate,
    export,
    extrapolate,
    focus,
    interpolate,
    profile,
    stabilize,
    train,
)
from jaxcam.cli.process import configure_for_throughput, enable_compilation_cache
from jaxcam.errors import JaxcamError

_INTERRUPTED_EXIT_STATUS = 130


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(prog="jaxcam", description="Camera and video models in JAX.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    systems = stabilize, interpolate, extrapolate, align, focus
    for command in (*systems, train, evaluate, export, convert, profile, demo):
        command.add_subparser(commands)
    _add_system_option(parser)
    return parser


def _add_system_option(parser: argparse.ArgumentParser) -> None:
    """Adds `--system` to every command under `parser` that opens weights."""
    for action in list(parser._actions):
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                _add_system_option(subparser)
        elif "--weights" in action.option_strings:
            parser.add_argument(
                "--system",
                dest="system_reference",
                default=argparse.SUPPRESS,
                metavar="MODULE:SPEC",
                help="import your own system, whose weights --weights names",
            )


def _import_user_system(options: argparse.Namespace) -> None:
    """Removes the option, since batch records identify a model by its weights."""
    if reference := vars(options).pop("system_reference", None):
        from jaxcam.registry import resolve_system

        resolve_system(reference)


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    log_handler = logging.StreamHandler()
    log_handler.setFormatter(logging.Formatter("jaxcam: %(message)s"))
    logging.getLogger("jaxcam").addHandler(log_handler)
    # Either signal unwinds the stack, which removes any partial output.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    enable_compilation_cache()
    configure_for_throughput()
    try:
        _import_user_system(options)
        return options.run(options)
    except (JaxcamError, OSError) as error:
        print(f"jaxcam: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxcam: interrupted", file=sys.stderr)
        return _INTERRUPTED_EXIT_STATUS
    finally:
        # Skips the full garbage collection at interpreter exit.
        gc.freeze()
