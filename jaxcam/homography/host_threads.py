"""Runs host work on images in threads: decoding, feature matching and encoding."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager

from jaxcam.runtime.devices import get_core_count
from jaxcam.runtime.prefetch import map_in_threads

# Bounds the memory of the images in progress: two photographs of 24 MP, or 32 frames of 1080p.
_MAX_PIXELS_IN_FLIGHT = 2**26


def map_images[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], shape_hw: tuple[int, ...]
) -> AbstractContextManager[Iterator[Result]]:
    """`map_in_threads`, with as many threads as the cores and images of `shape_hw` allow."""
    core_count = get_core_count()
    depth = max(min(_MAX_PIXELS_IN_FLIGHT // math.prod(shape_hw), 2 * core_count), 1)
    return map_in_threads(function, items, thread_count=min(depth, core_count), depth=depth)
