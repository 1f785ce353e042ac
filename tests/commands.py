"""Runs the `jaxcam` command in this process, which saves importing JAX and tracing again."""

import io
import logging
import signal
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess
from unittest import mock

import jax

from jaxcam.cli import main


def dispatch_command(*arguments):
    """Returns the subcommand's exit status, and lets its exceptions propagate."""
    options = main.build_parser().parse_args(list(map(str, arguments)))
    return options.run(options)


def run_main(*arguments):
    """Like `subprocess.run` with captured text. Undoes the process-wide settings of `main`."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.enter_context(mock.patch.object(logging.getLogger("jaxcam"), "handlers", []))
        for name in ("enable_compilation_cache", "configure_for_throughput", "gc"):
            stack.enter_context(mock.patch.object(main, name))
        # `jaxcam profile` disables the cache.
        stack.callback(jax.config.update, "jax_enable_compilation_cache", True)
        try:
            status = main.main(list(map(str, arguments)))
        except SystemExit as error:
            status = error.code
    return CompletedProcess(arguments, status, stdout.getvalue(), stderr.getvalue())
