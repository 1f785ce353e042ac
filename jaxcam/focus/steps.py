"""Lens smoothing as pure functions: for batches of clips, and for one frame of live streams.

All forms fill missing positions, resample the frames to the network's 30 Hz ticks, run the
network, interpolate back to frames, and quantize to motor steps.
"""

import math
from fractions import Fraction
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxcam.focus.config import FPS, FRAME_UNROLL, ModelConfig
from jaxcam.focus.filters import quantize_path, quantize_position
from jaxcam.focus.model import Recurrence, build_model
from jaxcam.ops.platforms import scan_steps

# The scalars that precede the network's state in a row of `smooth_stream_frames`.
_STREAM_SCALAR_COUNT = 7
# Bounds the integer phase, so that float32 holds it exactly.
_MAX_RATE_DENOMINATOR = 2**15


class LensSettings(NamedTuple):
    """Arrays with one value per clip for `smooth_positions`, and floats for a stream."""

    strength: Any
    steps_per_dioptre: Any
    step_size: Any
    """None for no quantization."""

    def broadcast_to(self, batch_shape: tuple[int, ...], xp: ModuleType = np) -> "LensSettings":
        return jax.tree.map(lambda value: xp.full(batch_shape, value, np.float32), self)


class TickSchedule(NamedTuple):
    """The correspondence between a clip's frames and the network's ticks."""

    frame_by_tick: Int[Array | np.ndarray, "*clips ticks"]
    """The frame whose position is each tick's request."""
    tick_by_frame: Int[Array | np.ndarray, "*clips frames"]
    blend_by_frame: Float[Array | np.ndarray, "*clips frames"]
    """The weight of the frame's tick, in an interpolation with the previous tick."""


class StreamState(NamedTuple):
    network_state: Any
    frame_index: int = -1
    tick: float = -1
    origin: float = math.nan
    """The first finite position. The next three fields are dioptres relative to it."""
    request: float = math.nan
    previous_output: float = 0.0
    output: float = 0.0
    lens: float = math.nan
    """The latest smoothed position, in the stream's units."""


def smooth_positions(
    params: dict[str, Any],
    positions: Float[Array, "*clips frames"],
    schedule: TickSchedule | None,
    settings: LensSettings,
    *,
    config: ModelConfig,
    dtype: str = "float32",
) -> Float[Array, "*clips frames"]:
    """Smooths each row causally, so padding at the end does not change the frames before it.

    Args:
        params: The network's variables.
        positions: A non-finite value repeats the previous one. Leading ones give NaN.
        schedule: From `build_tick_schedule`, or None at 30 fps.
        settings: The options of each clip.
        config: The network's architecture.
        dtype: Of the network's matmul inputs. Positions stay float32.
    """
    origins, positions = _fill_missing_positions(positions)
    # Subtracting the origin keeps the precision of large motor codes.
    scale = settings.steps_per_dioptre[..., None]
    requests = jnp.where(jnp.isnan(origins), 0, positions - origins) / scale
    if schedule:
        requests = _gather_columns(requests, schedule.frame_by_tick)
    outputs: Any = build_model(config, dtype).apply(params, requests, settings.strength)
    if schedule:
        _, ticks, blend = schedule
        previous_outputs = _gather_columns(outputs, jnp.maximum(ticks - 1, 0))
        outputs = _interpolate_ticks(previous_outputs, _gather_columns(outputs, ticks), blend)
    lens = origins + scale * outputs
    return lens if settings.step_size is None else quantize_path(lens, settings.step_size)


def smooth_stream_frame(
    recurrence: Recurrence, state: StreamState, position: float, fps: float, settings: LensSettings
) -> StreamState:
    """Computes one frame of `smooth_positions` on the host. The result is the state's `lens`."""
    network_state, frame_index, tick, origin, request, previous_output, output, lens = state
    frame_index += 1
    if math.isfinite(position):
        origin = float(position) if math.isnan(origin) else origin
        request = (float(position) - origin) / settings.steps_per_dioptre
    elif math.isnan(origin):
        return state._replace(frame_index=frame_index)
    frame_tick, blend = compute_ticks(frame_index, fps)
    while tick < frame_tick:
        tick, previous_output = tick + 1, output
        network_state, output = recurrence.run_tick(network_state, request)
    target = origin + settings.steps_per_dioptre * _interpolate_ticks(
        previous_output, output, blend
    )
    step_size = settings.step_size
    lens = float(target if step_size is None else quantize_position(lens, target, step_size, np))
    return StreamState(
        network_state, frame_index, tick, origin, request, previous_output, output, lens
    )


def get_stream_state_size(config: ModelConfig) -> int:
    return _STREAM_SCALAR_COUNT + build_model(config).state_size


def smooth_stream_frames(
    params: dict[str, Any],
    states: Float[Array, "n state"],
    positions: Float[Array, "n"],
    *,
    settings: LensSettings,
    fps: float,
    config: ModelConfig,
    dtype: str = "float32",
) -> tuple[Float[Array, "n state"], Float[Array, "n"]]:
    """`smooth_stream_frame` on the device, for independent streams. Returns states and positions.

    A row of zeros is the state of a new stream.
    """
    has_origin, origin, request, previous, output, lens, phase = states.T[:_STREAM_SCALAR_COUNT]
    network, network_states = build_model(config, dtype), states[:, _STREAM_SCALAR_COUNT:]
    is_finite, has_origin = jnp.isfinite(positions), has_origin > 0
    lens = jnp.where(has_origin, lens, jnp.nan)
    origin = jnp.where(is_finite & ~has_origin, positions, origin)
    request = jnp.where(is_finite, (positions - origin) / settings.steps_per_dioptre, request)
    has_origin |= is_finite

    # `phase` is the time since the earliest tick that has not run, in integer units.
    ticks_per_frame = Fraction(FPS / fps).limit_denominator(_MAX_RATE_DENOMINATOR)
    frame_duration, tick_duration = ticks_per_frame.as_integer_ratio()

    def run_tick(_: int, carry: tuple) -> tuple:
        network_states, previous, output, phase = carry
        is_due = phase >= 0
        arguments = network_states, request, settings.strength
        advanced: Any = network.apply(params, *arguments, method="advance_states")
        return (
            jnp.where(is_due[:, None], advanced[0], network_states),
            jnp.where(is_due, output, previous),
            jnp.where(is_due, advanced[1], output),
            phase - is_due * tick_duration,
        )

    carry = network_states, previous, output, phase
    network_states, previous, output, phase = jax.lax.fori_loop(
        0, math.ceil(ticks_per_frame), run_tick, carry
    )
    phase += frame_duration
    blend = jnp.minimum(phase / tick_duration + 1, 1)
    target = origin + settings.steps_per_dioptre * _interpolate_ticks(previous, output, blend)
    step_size = settings.step_size
    lens = target if step_size is None else quantize_position(lens, target, step_size)
    scalars = jnp.stack([has_origin, origin, request, previous, output, lens, phase], axis=1)
    return jnp.concatenate([scalars, network_states], axis=1), jnp.where(has_origin, lens, jnp.nan)


def compute_ticks(frame_index: Any, fps: float) -> tuple[Any, Any]:  # noqa: ANN401
    """Returns the last tick at or before each frame, and that tick's interpolation weight.

    Above 30 fps, the weight rises to 1 over a tick's frames, so that the lens moves continuously.
    """
    tick = frame_index * FPS / fps // 1
    if fps <= FPS:
        return tick, 1 + 0 * tick
    return tick, np.minimum((frame_index + 1) * FPS / fps - tick, 1)


def build_tick_schedule(frame_count: int, fps: float) -> TickSchedule:
    """Returns the schedule of one clip. It is computed on the host, since it needs float64."""
    ticks, blend = compute_ticks(np.arange(frame_count), fps)
    frame_by_tick = np.searchsorted(ticks, np.arange(ticks[-1] + 1))
    indices = (array.astype(np.int32)[None] for array in (frame_by_tick, ticks))
    return TickSchedule(*indices, blend.astype(np.float32)[None])  # pyrefly: ignore


def _fill_missing_positions(positions: Array) -> tuple[Array, Array]:
    """Returns the first and the latest finite position up to each frame, or else NaN."""

    def read_frame(state: tuple[Array, Array], position: Array) -> tuple[tuple, tuple]:
        origin, latest = state
        latest = jnp.where(jnp.isfinite(position), position, latest)
        state = jnp.where(jnp.isnan(origin), latest, origin), latest
        return state, state

    missing = jnp.full_like(positions[..., 0], jnp.nan)
    _, (origins, filled) = scan_steps(
        read_frame, (missing,) * 2, jnp.moveaxis(positions, -1, 0), unroll=FRAME_UNROLL
    )
    return jnp.moveaxis(origins, 0, -1), jnp.moveaxis(filled, 0, -1)


def _gather_columns(values: Array, indices: Array | np.ndarray) -> Array:
    return jnp.take_along_axis(values, indices, axis=-1, mode="promise_in_bounds")


def _interpolate_ticks(previous: Any, current: Any, blend: Any) -> Any:  # noqa: ANN401
    return current - (1 - blend) * (current - previous)
