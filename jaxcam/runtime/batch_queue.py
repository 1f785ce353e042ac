"""Collects items from any number of streams into full batches."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from threading import Lock
from typing import Any

# How long an incomplete batch waits for other streams. It is short beside any step's duration.
_MAX_DELAY_S = 0.003


class BatchQueue:
    """Has no thread: the caller that completes a batch, or needs its result, dispatches it."""

    def __init__(self, dispatch: Callable[[Sequence[Any]], Sequence[Any]], capacity: int) -> None:
        self._dispatch, self._capacity = dispatch, capacity
        self._pending: dict[Future, Any] = {}
        self._stream_count = 0
        self._lock = Lock()

    @contextmanager
    def open_stream(self) -> Generator[None]:
        """Tells other streams that items may follow, which makes them worth waiting for."""
        with self._lock:
            self._stream_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._stream_count -= 1

    def submit_item(self, item: object) -> Future:
        """Returns a future that is done once the item's batch has been dispatched."""
        future = Future()
        with self._lock:
            self._pending[future] = item
            batch = self._pop_batch() if len(self._pending) == self._capacity else {}
        self._dispatch_batch(batch)
        return future

    def get_result(self, future: Future) -> Any:  # noqa: ANN401
        """Dispatches an incomplete batch if `future` is still waiting in it."""
        if not future.done():
            wait([future], _MAX_DELAY_S if self._stream_count > 1 else 0)
            with self._lock:
                batch = self._pop_batch() if future in self._pending else {}
            self._dispatch_batch(batch)
        return future.result()

    def _pop_batch(self) -> dict[Future, Any]:
        batch, self._pending = self._pending, {}
        return batch

    def _dispatch_batch(self, batch: dict[Future, Any]) -> None:
        if not batch:
            return
        try:
            results = self._dispatch(list(batch.values()))
        except BaseException as error:
            # The other streams in this batch would otherwise wait forever.
            for future in batch:
                future.set_exception(error)
            raise
        for future, result in zip(batch, results, strict=True):
            future.set_result(result)
