"""The interpolation workload of `jaxcam profile`."""

from functools import partial

import numpy as np

from jaxcam.interpolation.steps import interpolate_arrays
from jaxcam.profiling.workload import Size, Workload
from jaxcam.registry import load

_VIMEO_SIZE = Size(448, 256)


def build_interpolation_workload(
    batch: int = 1, size: Size = _VIMEO_SIZE, dtype: str = "float32"
) -> Workload:
    """The shipped interpolator at its best quality, with its flow."""
    model = load("interpolation")
    a = np.random.default_rng(0).random((batch, size.height, size.width, 3), np.float32)
    function = partial(interpolate_arrays, config=model.config, dtype=dtype, quality="best")  # pyrefly: ignore
    arguments = model.params, a, np.roll(a, 2, axis=2), np.full(batch, 0.5, np.float32)
    return Workload(function, arguments, batch, "frames", replicated=(0,))


WORKLOADS = {"interpolation": build_interpolation_workload}
