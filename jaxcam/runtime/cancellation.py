"""Cooperative cancellation of work in threads, and the signals that request it."""

import signal
import threading
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from threading import Event

_cancellation: ContextVar[Event | None] = ContextVar("cancellation", default=None)


@contextmanager
def cancel_on(event: Event) -> Generator[None]:
    """Makes `check_cancelled` raise in this context once `event` is set."""
    token = _cancellation.set(event)
    try:
        yield
    finally:
        _cancellation.reset(token)


def check_cancelled() -> None:
    """Raises KeyboardInterrupt if the event of the enclosing `cancel_on` is set."""
    if (event := _cancellation.get()) and event.is_set():
        raise KeyboardInterrupt


@contextmanager
def handle_stop_signals(*, interrupt: bool) -> Generator[Event]:
    """Yields an event that SIGINT or SIGTERM sets. Only the main thread receives signals.

    With `interrupt`, the first signal also raises KeyboardInterrupt. Later ones do not, so that
    cleanup completes: under a launcher, one Ctrl-C arrives both directly and forwarded. The event
    is still needed, because Python discards an exception that is raised inside a finalizer.
    """
    event, received = Event(), False

    def handle_signal(*_: object) -> None:
        nonlocal received
        if not received:
            received = True
            event.set()
            if interrupt:
                raise KeyboardInterrupt

    with ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                cleanup.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield event
