"""The exported lens smoother: whole clips, or one frame of many streams."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.focus.config import FPS
from jaxcam.focus.inference import parse_options
from jaxcam.focus.steps import get_stream_state_size, smooth_positions, smooth_stream_frames
from jaxcam.registry import Model
from jaxcam.serving import ServingFunction

_SAMPLE_FRAME_COUNT = 256


def build_serving_function(
    model: Model,
    *,
    streaming: bool = False,
    fps: float = FPS,
    strength: float | None = None,
    steps_per_dioptre: float = 1.0,
    step: float | None = None,
    dtype: str = "float32",
) -> ServingFunction:
    """Maps `[n, frames]` to `[n, frames]`, or if `streaming`, `(state, [n])` to `(state, [n])`."""
    options = parse_options(fps, strength, steps_per_dioptre, step, model, dtype)
    static, state_size = options.static_arguments, get_stream_state_size(model.config)
    smooth_frames = partial(
        smooth_stream_frames, settings=options.settings, fps=options.fps, **static
    )

    def smooth_clips(params: dict[str, Any], positions: Float[Array, "n frames"]) -> Array:
        clip_count = positions.shape[0]
        if options.fps == FPS:
            settings = options.settings.broadcast_to((clip_count,), jnp)
            return smooth_positions(params, positions, None, settings, **static)
        # A `TickSchedule` requires a concrete frame count.
        state = jnp.zeros((clip_count, state_size), jnp.float32)
        return jax.lax.scan(partial(smooth_frames, params), state, positions.T)[1].T

    positions = np.random.default_rng(0).random((1, _SAMPLE_FRAME_COUNT), np.float32)
    if streaming:
        state = np.zeros((1, state_size), np.float32)
        return ServingFunction(smooth_frames, (state, positions[:, 0]))
    return ServingFunction(smooth_clips, (positions,), "n, frames")
