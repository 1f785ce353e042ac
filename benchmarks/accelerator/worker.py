"""A process that compiles and checks one group of cases, then times them on request."""

import os
import traceback
from collections.abc import Iterator
from contextlib import chdir
from importlib import import_module
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple


class Group(NamedTuple):
    module: str
    function: str
    """Takes `tiny` and `options`, and yields `Case`s. It runs in a temporary directory."""
    options: dict[str, Any] = {}  # noqa: RUF012


class Settings(NamedTuple):
    tiny: bool
    seconds: float
    trace: bool


def run_worker(group: Group, settings: Settings, connection: Connection) -> None:
    """Sends its environment when ready, waits for any message, then sends rows and a final None."""
    # The parent process must not import JAX, which would reserve device memory.
    import jax

    from benchmarks.accelerator.case import measure_case

    def generate_cases() -> Iterator[Any]:
        builder = getattr(import_module(f"benchmarks.accelerator.{group.module}"), group.function)
        return builder(settings.tiny, **group.options)

    with TemporaryDirectory() as directory, chdir(directory):
        cases, failures = [], []
        try:
            for case in generate_cases():
                cases.append(case)
        except Exception:
            failures.append(traceback.format_exc())
        environment = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
        connection.send(environment | {"cores": os.cpu_count(), "tiny": settings.tiny})
        connection.recv()
        for case in cases:
            try:
                connection.send(measure_case(case, settings.seconds, trace=settings.trace))
            except Exception:
                failures.append(traceback.format_exc())
        for failure in failures:
            connection.send({"passed": False, "failure": failure})
    connection.send(None)
