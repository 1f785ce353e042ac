"""Training examples that are stored as groups of image files."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jaxcam.data.shuffling import shuffle_indices
from jaxcam.errors import JaxcamError
from jaxcam.runtime.devices import get_core_count


class ImageGroupReader:
    """Reads `groups` of image files, such as pairs or triplets, once per epoch in random order."""

    def __init__(self, groups: Sequence[Sequence[Path]], seed: int) -> None:
        self._groups, self._seed = groups, seed
        self._threads = ThreadPoolExecutor(get_core_count())

    def get_accessor(
        self, example_indices: np.ndarray
    ) -> Callable[[int, np.random.Generator], np.ndarray]:
        """As `ExamplePool.get_accessor`. An item is the stacked images of one group."""
        group_indices = shuffle_indices(example_indices, len(self._groups), self._seed)
        reads = [self._threads.submit(_read_group, self._groups[index]) for index in group_indices]
        reads_by_example = dict(zip(example_indices.tolist(), reads, strict=True))
        return lambda example_index, _rng: reads_by_example[example_index].result()


def _read_group(paths: Sequence[Path]) -> np.ndarray:
    from jaxcam.io.images import read_image

    images = [read_image(path) for path in paths]
    if any((image.shape, image.dtype) != (images[0].shape, np.uint8) for image in images):
        raise JaxcamError(
            f"{paths[0]} and the other images of its group must be 8-bit and equal in size"
        )
    return np.stack(images)
