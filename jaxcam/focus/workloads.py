"""`smooth_positions` with example arguments, for `jaxcam profile`."""

from typing import Any

import numpy as np
from jaxtyping import Array

from jaxcam.focus.inference import parse_options
from jaxcam.focus.steps import smooth_positions
from jaxcam.profiling.workload import Workload

_FRAME_COUNT = 300


def build_focus_workload(batch: int = 256, dtype: str = "float32") -> Workload:
    """The default lens smoother, on clips of 300 frames."""
    return _build_workload("focus", batch, dtype)


def build_blstm_workload(batch: int = 16, dtype: str = "float32") -> Workload:
    """The paper's BLSTM-20, on clips of 300 frames."""
    return _build_workload("focus_blstm20_ma", batch, dtype)


def _build_workload(weights: str, batch: int, dtype: str) -> Workload:
    options = parse_options(weights=weights, dtype=dtype)
    positions = np.random.default_rng(0).normal(3, 0.3, (batch, _FRAME_COUNT)).astype(np.float32)

    def smooth_clips(params: dict[str, Any], positions: Array) -> Array:
        settings = options.settings.broadcast_to(positions.shape[:-1])
        return smooth_positions(params, positions, None, settings, **options.static_arguments)

    arguments = options.model.params, positions
    return Workload(smooth_clips, arguments, batch * _FRAME_COUNT, "frames", replicated=(0,))


WORKLOADS = {"focus": build_focus_workload, "focus_blstm": build_blstm_workload}
