"""Runs the host stages of a stream in threads, ahead of their consumer and in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import copy_context
from itertools import islice, repeat, takewhile
from typing import Any

from jaxcam.runtime.cancellation import check_cancelled

_END: Any = object()


def bind_context[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Returns `function` with this thread's default device, executor and cancellation event."""
    import jax

    context, device = copy_context(), jax.config.jax_default_device  # pyrefly: ignore

    def call_in_context(*arguments: object) -> Result:
        with jax.default_device(device):
            return context.copy().run(function, *arguments)

    return call_in_context


@contextmanager
def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    thread_count: int,
    depth: int,
    initial_depth: int = 0,
) -> Generator[Iterator[Result]]:
    """Yields an iterator over `function(item)`, in order and at most `depth` items ahead.

    `initial_depth` allows a longer lead at the start, while the consumer is still compiling.
    Exceptions are raised in the consumer. Leaving the block waits for the calls in progress.
    """
    pool, function, items = ThreadPoolExecutor(thread_count), bind_context(function), iter(items)
    pending = deque()

    def submit_until(count: int) -> None:
        for item in islice(items, max(count - len(pending), 0)):
            pending.append(pool.submit(function, item))

    def iterate_results() -> Iterator[Result]:
        while pending:
            result = pending.popleft().result()
            check_cancelled()
            submit_until(depth)
            yield result

    try:
        submit_until(max(depth, initial_depth))
        yield iterate_results()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def prefetch_in_thread[Item](
    items: Generator[Item], depth: int = 2, *, initial_depth: int = 0
) -> Generator[Iterator[Item]]:
    """Runs the generator `items` in one thread, as `map_in_threads` does, and then closes it."""
    results = map_in_threads(
        lambda _: next(items, _END),
        repeat(None),
        thread_count=1,
        depth=depth,
        initial_depth=initial_depth,
    )
    with closing(items), results as prefetched:
        yield takewhile(lambda item: item is not _END, prefetched)
