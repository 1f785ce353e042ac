"""The aligner's workloads for `jaxcam profile`."""

from functools import partial

import numpy as np

from jaxcam.homography.steps import align_frames
from jaxcam.profiling.workload import Size, Workload
from jaxcam.registry import load

_DEFAULT_SIZE = Size(640, 360)


def build_homography_workload(
    batch: int = 1, size: Size = _DEFAULT_SIZE, dtype: str = "float32"
) -> Workload:
    """The shipped aligner: conversion, network and refinement."""
    model = load("homography")
    references = np.random.default_rng(0).random((batch, size.height, size.width, 1), np.float32)
    arguments = model.params, references, np.roll(references, 1, axis=2)
    function = partial(align_frames, config=model.config, dtype=dtype)
    return Workload(function, arguments, batch, "pairs", replicated=(0,))


WORKLOADS = {"homography": build_homography_workload}
