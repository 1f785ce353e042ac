"""Stopping on a signal, with all processes at the same step."""

from collections.abc import Callable, Generator
from contextlib import contextmanager

from jax.experimental import multihost_utils

from jaxcam.runtime.cancellation import handle_stop_signals
from jaxcam.training import devices


@contextmanager
def handle_stop_requests() -> Generator[Callable[[int], bool]]:
    """Yields the predicate `should_stop(step)`, which must be called after every step."""
    if devices.is_distributed():
        # JAX handles SIGTERM itself, and its coordinator selects a step that no process has passed.
        yield multihost_utils.reached_preemption_sync_point
        return
    with handle_stop_signals(interrupt=False) as stop_requested:
        yield lambda _step: stop_requested.is_set()
