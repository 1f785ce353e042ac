"""The array API: `smooth_lens` for whole clips, and `LensStream` for one frame at a time."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxcam.config import check_network_dtype
from jaxcam.errors import JaxcamError
from jaxcam.focus.config import DEFAULT_STRENGTH, FPS, MAX_FPS, MIN_FPS
from jaxcam.focus.model import build_model
from jaxcam.focus.steps import (
    LensSettings,
    StreamState,
    TickSchedule,
    build_tick_schedule,
    smooth_positions,
    smooth_stream_frame,
)
from jaxcam.registry import Model, resolve_model
from jaxcam.runtime.array_calls import apply_step

Weights = str | Path | Model | None

_MIN_PADDED_LENGTH = 256
# Padded lengths are powers of two up to this, and then its multiples.
_MAX_PADDING = 2**17
# The weight of one LSTM step against the executor's pixel budget.
_PIXELS_PER_LSTM_STEP = 4


class SmoothingOptions(NamedTuple):
    """The validated options of `smooth_lens`."""

    model: Model
    fps: float
    settings: LensSettings
    dtype: str

    @property
    def static_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `smooth_positions`."""
        return {"config": self.model.config, "dtype": self.dtype}


class StepInputs(NamedTuple):
    """The arguments of `smooth_positions` that have a row for each clip."""

    positions: Float[Array | np.ndarray, "clips frames"]
    schedule: TickSchedule | None
    settings: LensSettings

    @property
    def tick_count(self) -> int:
        return (self.schedule.frame_by_tick if self.schedule else self.positions).shape[1]


def smooth_lens(
    positions: Float[ArrayLike, "*batch t"],
    fps: float = FPS,
    *,
    strength: float | None = None,
    steps_per_dioptre: float = 1.0,
    step: float | None = None,
    weights: Weights = None,
    dtype: str = "float32",
) -> Float[Array, "*batch t"]:
    """Removes hunting from the positions that autofocus requests. The filter is causal.

    Args:
        positions: One position per frame. A non-finite value repeats the previous position, and
            the result is NaN until the first finite one.
        fps: The frame rate, from 0.1 to 10,000.
        strength: From 0, which follows quickly, to 1, which moves least. The default is 0.5.
            Only a tracker model accepts it.
        steps_per_dioptre: The scale of `positions`, if they are motor steps and not dioptres.
        step: Quantizes the result to multiples of this value, with hysteresis.
        weights: A shipped name, a path or a loaded model. The default is "focus".
        dtype: "float32" or "bfloat16", for the network's matmuls.

    Returns:
        The smoothed positions as float32, in the units of `positions`.
    """
    options = parse_options(fps, strength, steps_per_dioptre, step, weights, dtype)
    array = positions if isinstance(positions, jax.Array) else np.asarray(positions)
    if array.dtype.kind in "bcOSU" or array.ndim == 0:
        raise JaxcamError(
            f"expected positions [..., T] as real numbers, got {array.dtype} {array.shape}"
            + "; use LensStream for single positions" * (array.ndim == 0)
        )
    if 0 in array.shape:
        return jnp.zeros(array.shape, jnp.float32)

    frame_count, config = array.shape[-1], options.model.config
    inputs = build_step_inputs(array.astype(np.float32).reshape(-1, frame_count), options)
    # Single clips rarely have equal lengths, so they would each compile a program.
    if array.ndim == 1 and isinstance(array, np.ndarray):
        inputs = pad_step_inputs(inputs, _MIN_PADDED_LENGTH)
    lstm_step_count = inputs.tick_count * (1 if config.kind == "tracker" else config.window)
    lens = apply_step(
        smooth_positions,
        options.model.params,
        *inputs,
        pixels_per_row=_PIXELS_PER_LSTM_STEP * lstm_step_count,
        **options.static_arguments,
    )
    lens = (lens if lens.shape[1] == frame_count else lens[:, :frame_count]).reshape(array.shape)
    return lens if isinstance(lens, jax.Array) else jax.device_put(lens)


class LensStream:
    """`smooth_lens` for a live camera. It takes the same options, and returns the same values."""

    def __init__(
        self,
        fps: float = FPS,
        *,
        strength: float | None = None,
        steps_per_dioptre: float = 1.0,
        step: float | None = None,
        weights: Weights = None,
        dtype: str = "float32",
    ) -> None:
        options = parse_options(fps, strength, steps_per_dioptre, step, weights, dtype)
        model, self._fps, self._settings, dtype = options
        module = build_model(model.config, dtype)
        self._recurrence = module.build_recurrence(model.params, self._settings.strength)
        # This call compiles any program now, and not on the first frame.
        self._recurrence.run_tick(self._recurrence.initial_state, 0.0)
        self.reset()

    def reset(self) -> None:
        """Clears the state, for a new clip."""
        self._state = StreamState(self._recurrence.initial_state)

    def __call__(self, position: float) -> float:
        """Returns the lens position for the next frame, in which autofocus requests `position`."""
        self._state = smooth_stream_frame(
            self._recurrence, self._state, position, self._fps, self._settings
        )
        return self._state.lens


def parse_options(
    fps: float = FPS,
    strength: float | None = None,
    steps_per_dioptre: float = 1.0,
    step: float | None = None,
    weights: Weights = None,
    dtype: str = "float32",
) -> SmoothingOptions:
    """Validates the options of `smooth_lens`, and loads the model."""
    model = resolve_model("focus", weights)
    if not MIN_FPS <= fps <= MAX_FPS:
        raise JaxcamError(f"fps must be from {MIN_FPS} to {MAX_FPS}, got {fps}")
    if strength is not None and model.config.kind != "tracker":
        raise JaxcamError(f"a {model.config.kind} model has no strength option, got {strength}")
    if strength is not None and not 0 <= strength <= 1:
        raise JaxcamError(f"strength must be from 0 to 1, got {strength}")
    for name, value in (("steps_per_dioptre", steps_per_dioptre), ("step", step)):
        if value is not None and not 0 < value < math.inf:
            raise JaxcamError(f"{name} must be a positive number, got {value}")
    check_network_dtype(dtype)
    strength = DEFAULT_STRENGTH if strength is None else float(strength)
    settings = LensSettings(strength, float(steps_per_dioptre), step and float(step))
    return SmoothingOptions(model, float(fps), settings, dtype)


def build_step_inputs(
    positions: Float[Array | np.ndarray, "clips frames"], options: SmoothingOptions
) -> StepInputs:
    """Broadcasts `options` to every clip."""
    clip_count, frame_count = positions.shape
    schedule = None if options.fps == FPS else build_tick_schedule(frame_count, options.fps)
    xp = jnp if isinstance(positions, jax.core.Tracer) else np
    return StepInputs(
        positions,
        jax.tree.map(lambda row: xp.broadcast_to(row, (clip_count, row.shape[1])), schedule),
        options.settings.broadcast_to((clip_count,), xp),
    )


def pad_step_inputs(inputs: StepInputs, min_length: int) -> StepInputs:
    """Pads the frame and tick axes of host arrays with zeros, so that clips share programs."""

    def pad_rows(array: np.ndarray) -> np.ndarray:
        row_count, length = array.shape
        multiple = min(max(1 << (length - 1).bit_length(), min_length), _MAX_PADDING)
        padded = np.zeros((row_count, length + -length % multiple), array.dtype)
        padded[:, :length] = array
        return padded

    positions, schedule = jax.tree.map(pad_rows, (inputs.positions, inputs.schedule))
    return StepInputs(positions, schedule, inputs.settings)
