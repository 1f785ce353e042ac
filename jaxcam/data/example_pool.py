"""A deterministic shuffle buffer of items that are expensive to load, such as decoded segments."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import islice
from threading import Lock

import numpy as np

from jaxcam.data.shuffling import shuffle_indices
from jaxcam.runtime.devices import get_core_count

_PREFETCH_COUNT = 4


class ExamplePool[Item]:
    """Holds `size` of the items that `loaders` return, and replaces one every `reuse` examples.

    The items available to an example depend only on its index and `seed`, so a resumed run draws
    the same ones.
    """

    def __init__(
        self, loaders: Sequence[Callable[[], Item]], *, size: int, reuse: int, seed: int
    ) -> None:
        self._loaders, self._size = loaders, min(size, len(loaders))
        self._reuse, self._seed = reuse, seed
        # By loader index, from the least to the most recently used.
        self._entries: dict[int, _LazyEntry[Item]] = {}
        self._pending_loads: list[Future[Item]] = []
        self._thread_count = get_core_count()
        self._lock, self._threads = Lock(), ThreadPoolExecutor(self._thread_count)

    def get_accessor(
        self, example_indices: np.ndarray
    ) -> Callable[[int, np.random.Generator], Item]:
        """Starts loading for `example_indices`, and returns `draw_item(example_index, rng)`."""
        start = self._get_window_start(example_indices.min())
        stop = self._get_window_start(example_indices.max()) + self._size + _PREFETCH_COUNT
        indices = shuffle_indices(np.arange(start, stop), len(self._loaders), self._seed).tolist()
        with self._lock:
            for index in indices:
                entry = self._entries.pop(index, None) or _LazyEntry(self._loaders[index])
                self._entries[index] = entry
            entries = [self._entries[index] for index in indices]
            for evicted in list(self._entries)[: -len(entries) - _PREFETCH_COUNT]:
                del self._entries[evicted]
        self._submit_loads(entries)

        def draw_item(example_index: int, rng: np.random.Generator) -> Item:
            offset = self._get_window_start(example_index) - start
            entry = entries[offset + rng.integers(self._size)]
            if not entry.is_requested:
                # While the pool fills, the worker threads load other items alongside this thread.
                entry.is_requested = True
                self._submit_loads(entries)
            return entry.get_item()

        return draw_item

    def _submit_loads(self, entries: list["_LazyEntry[Item]"]) -> None:
        """Submits at most one load per thread, because pending loads delay the process's exit."""
        with self._lock:
            self._pending_loads = [future for future in self._pending_loads if not future.done()]
            unrequested = dict.fromkeys(entry for entry in entries if not entry.is_requested)
            for entry in islice(unrequested, self._thread_count - len(self._pending_loads)):
                entry.is_requested = True
                self._pending_loads.append(self._threads.submit(entry.get_item))

    def _get_window_start(self, example_index: int) -> int:
        """Returns the offset of the example's `size` candidates in the shuffled item sequence."""
        return 0 if self._size == len(self._loaders) else example_index // self._reuse


class _LazyEntry[Item]:
    """Calls `load` once, in the first thread that needs the item."""

    def __init__(self, load: Callable[[], Item]) -> None:
        self.is_requested, self._load, self._lock = False, cache(load), Lock()

    def get_item(self) -> Item:
        with self._lock:
            return self._load()
