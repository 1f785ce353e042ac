"""A deterministic cache of examples that are expensive to prepare, and are used several times."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from threading import Lock

import numpy as np

from jaxcam.runtime.devices import get_core_count

_SPARE_CHUNKS = 8


class ChunkCache[Chunk]:
    """Calls `prepare(chunk_index)` for consecutive indices, and holds the latest `size` results.

    A new chunk becomes available every `interval` examples. The chunk that an example draws
    depends only on its index and its generator, so a resumed run draws the same one.
    """

    def __init__(self, prepare: Callable[[int], Chunk], *, size: int, interval: int) -> None:
        self._size, self._interval, self._lock = size, interval, Lock()
        threads = ThreadPoolExecutor(get_core_count())
        # With few cores, a chunk that is prepared early only delays the ones that are needed.
        self._prefetch_count = get_core_count() // 3
        # The margin covers expired chunks that were used recently, and lagging loader threads.
        capacity = size + size // 4 + self._prefetch_count + _SPARE_CHUNKS
        self._submit = lru_cache(capacity)(lambda index: threads.submit(prepare, index))

    def request_chunk(self, index: int) -> Future[Chunk]:
        with self._lock:
            return self._submit(index)

    def draw_chunk(self, example_index: int, rng: np.random.Generator) -> Future[Chunk]:
        newest = example_index // self._interval
        chunk = self.request_chunk(newest - int(rng.integers(min(self._size, newest + 1))))
        for index in range(newest + 1, newest + 1 + self._prefetch_count):
            self.request_chunk(index)
        return chunk
