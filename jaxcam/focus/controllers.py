"""Simulated conventional autofocus, which hunts. Each controller maps sharpness to a lens path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxcam.focus.config import FRAME_UNROLL
from jaxcam.focus.sampler import ArraySampler
from jaxcam.focus.sharpness import find_best_position, interpolate_sharpness
from jaxcam.ops.platforms import scan_steps

# In dioptres per update.
DEFAULT_SLEW_LIMIT = 1.5
_MAX_DELAY_FRAMES = 3
_INITIAL_DEFOCUS_PROBABILITY = 0.4

_State = tuple[Array, ...]


class Observation(NamedTuple):
    """A controller's input for one frame."""

    sharpness: Array
    exposed_position: Array
    """The lens position at which `sharpness` was measured."""
    best_position: Array
    lens: Array
    is_at_limit: Array
    """Whether the last move was blocked by an end of the range."""
    noise: Array
    """Standard normal draws, of which a controller may use the first three."""
    frame_index: Array


class Controller(NamedTuple):
    initial_state: Any
    update_state: Callable[[Any, Observation], tuple[Any, Array]]
    """Returns the next state, and the lens's target position."""


def _build_peak_controller(sampler: ArraySampler) -> Controller:
    """Targets a noisy estimate of the sharpest position, with occasional outliers."""
    noise_std = sampler.sample_log_uniform(0.01, 0.4)
    outlier_threshold = sampler.sample_uniform(1.8, 4)

    def update_state(_: None, observation: Observation) -> tuple[None, Array]:
        noise = observation.noise
        outlier = (noise[1] > outlier_threshold) * 1.5 * noise[2]
        return None, observation.best_position + noise_std * noise[0] + outlier

    return Controller(None, update_state)


def _build_phase_controller(sampler: ArraySampler) -> Controller:
    """Phase detection: a proportional loop on noisy defocus, which oscillates when delayed."""
    gain, noise_std = sampler.sample_uniform(0.2, 0.8), sampler.sample_log_uniform(0.02, 0.6)
    dropout_threshold, correlation = sampler.sample_uniform(0.5, 3), sampler.sample_uniform(0, 0.9)

    def update_state(error: Array, observation: Observation) -> tuple[Array, Array]:
        noise = observation.noise
        error = correlation * error + jnp.sqrt(1 - correlation**2) * noise_std * noise[0]
        defocus = observation.best_position - observation.exposed_position + error
        return error, observation.lens + (noise[1] < dropout_threshold) * gain * defocus

    return Controller(jnp.zeros(()), update_state)


def _build_scan_controller(sampler: ArraySampler) -> Controller:
    """Idles until the sharpness changes or a timeout expires, then sweeps and targets the peak."""
    min_range, stride = sampler.sample_log_uniform(0.3, 3), sampler.sample_log_uniform(0.15, 0.6)
    timeout, tolerance = sampler.sample_log_uniform(15, 150), sampler.sample_uniform(0.05, 0.25)
    settling_frames = 2 * _MAX_DELAY_FRAMES

    def update_state(state: _State, observation: Observation) -> tuple[_State, Array]:
        # `phase` runs from -1 to 1 during a sweep.
        phase, direction, idle_frames, origin, peak, peak_position = state
        sharpness, is_idle = observation.sharpness, phase > 1
        is_triggered = (abs(sharpness / peak - 1) > tolerance) | (idle_frames > timeout)
        starts_sweep = is_idle & (idle_frames > settling_frames) & is_triggered
        is_new_peak = starts_sweep | (~is_idle & (sharpness > peak))
        peak = jnp.where(
            is_new_peak | (is_idle & (idle_frames == settling_frames)), sharpness, peak
        )
        peak_position = jnp.where(is_new_peak, observation.exposed_position, peak_position)
        direction = jnp.where(starts_sweep, jnp.sign(observation.noise[0]), direction)
        origin = jnp.where(starts_sweep, observation.lens, origin)
        phase = jnp.where(starts_sweep, -1, phase + stride)
        idle_frames = jnp.where(is_idle & ~starts_sweep, idle_frames + 1, 0)
        # The range grows with the defocus.
        sweep_range = jnp.maximum(min_range, 1.2 * abs(observation.best_position - origin))
        idle_target = jnp.where(jnp.isnan(peak_position), observation.lens, peak_position)
        target = jnp.where(phase > 1, idle_target, origin + direction * phase * sweep_range)
        return (phase, direction, idle_frames, origin, peak, peak_position), target

    return Controller(tuple(map(jnp.float32, (2, 1, 0, 1, 1, np.nan))), update_state)


def _build_wobble_controller(sampler: ArraySampler) -> Controller:
    """Converges on the peak while oscillating about it, continuously or in bursts."""
    gain, amplitude = sampler.sample_log_uniform(0.1, 1), sampler.sample_log_uniform(0.05, 1.0)
    period, burst_period = sampler.sample_log_uniform(4, 40), sampler.sample_log_uniform(40, 200)
    burst_threshold = sampler.sample_uniform(-1.3, 0.95)
    phase, jitter = sampler.sample_uniform(0, 7), sampler.sample_uniform(0, 0.3)

    def update_state(centre: Array, observation: Observation) -> tuple[Array, Array]:
        filtered = centre + gain * (observation.best_position - centre)
        centre = jnp.where(jnp.isnan(centre), observation.lens, filtered)
        angle = 2 * np.pi * observation.frame_index
        is_active = jnp.sin(angle / burst_period + 9 * phase) > burst_threshold
        oscillation = is_active * jnp.sin(angle / period + phase) + jitter * observation.noise[0]
        return centre, centre + amplitude * oscillation

    return Controller(jnp.full((), jnp.nan), update_state)


def _build_climb_controller(sampler: ArraySampler) -> Controller:
    """Hill climbing on the current sharpness alone, which overshoots and reverses.

    After a few reversals it idles at the sharpest position found, until the sharpness changes.
    """
    stride, max_reversals = sampler.sample_uniform(0.2, 0.4), sampler.sample_uniform(2, 5)
    tolerance, timeout = sampler.sample_uniform(0.05, 0.15), sampler.sample_log_uniform(30, 150)

    def update_state(state: _State, observation: Observation) -> tuple[_State, Array]:
        direction, reversal_count, idle_frames, reference, peak, peak_position = state
        sharpness, lens = observation.sharpness, observation.lens
        is_idle = reversal_count > max_reversals
        has_settled = is_idle & (idle_frames > 0)
        is_triggered = (abs(sharpness / reference - 1) > tolerance) | (idle_frames > timeout)
        restarts = has_settled & is_triggered
        reverses = ~is_idle & ((sharpness < reference) | observation.is_at_limit)
        is_new_peak = restarts | (~is_idle & (sharpness > peak))

        direction = jnp.where(reverses, -direction, direction)
        reversal_count = jnp.where(restarts, 0, reversal_count + reverses)
        idle_frames = jnp.where(is_idle & ~restarts, idle_frames + 1, 0)
        reference = jnp.where(has_settled & ~restarts, reference, sharpness)
        peak = jnp.where(is_new_peak, sharpness, peak)
        peak_position = jnp.where(is_new_peak, lens, peak_position)
        target = jnp.where(reversal_count > max_reversals, peak_position, lens + direction * stride)
        next_state = direction, reversal_count, idle_frames, reference, peak, peak_position
        # The controller waits until it has a measurement at the current lens position.
        is_current = observation.exposed_position == lens
        return _select_tree(is_current, (next_state, target), (state, lens))

    return Controller((jnp.ones(()), *[jnp.zeros(())] * 5), update_state)


_CONTROLLER_BUILDERS = {
    "peak": _build_peak_controller,
    "phase": _build_phase_controller,
    "scan": _build_scan_controller,
    "wobble": _build_wobble_controller,
    "climb": _build_climb_controller,
}


def simulate_controller(
    name: str,
    key: Key[Array, ""],
    curves: Float[Array, "t k"],
    dioptres: np.ndarray,
    step_size: Array | float,
    slew_limit: Array | float = DEFAULT_SLEW_LIMIT,
) -> Float[Array, "t"]:
    """Returns the positions that the controller `name` requests, with random parameters.

    Args:
        name: One of `CONTROLLER_NAMES`.
        key: Selects the controller's parameters, its delay and its noise.
        curves: Each frame's sharpness at `dioptres`.
        dioptres: Evenly spaced lens positions, which also bound the lens's range.
        step_size: The motor's resolution, in dioptres.
        slew_limit: The largest move of one update, in dioptres.
    """
    sampler, frame_count = ArraySampler(key), len(curves)
    controller = _CONTROLLER_BUILDERS[name](sampler)
    delay = sampler.sample_uniform(0, _MAX_DELAY_FRAMES).astype(int)
    update_period = 1 + sampler.sample_bernoulli(0.4)
    metering_noise = sampler.sample_log_uniform(0.003, 0.03)

    def round_to_step(position: Array) -> Array:
        return jnp.round(jnp.clip(position, dioptres[0], dioptres[-1]) / step_size) * step_size

    def run_frame(carry: tuple, frame: tuple[Array, ...]) -> tuple[tuple, Array]:
        (state, history, is_at_limit), (curve, best_position, noise, frame_index) = carry, frame
        exposed, lens = history[delay], history[0]
        sharpness = interpolate_sharpness(curve, dioptres, exposed) * (
            1 + metering_noise * noise[3]
        )
        next_state, target = controller.update_state(
            state,
            Observation(sharpness, exposed, best_position, lens, is_at_limit, noise, frame_index),
        )
        next_lens = round_to_step(jnp.clip(target, lens - slew_limit, lens + slew_limit))
        is_outside = (target < dioptres[0] - step_size / 2) | (
            target > dioptres[-1] + step_size / 2
        )
        state, next_lens, is_at_limit = _select_tree(
            frame_index % update_period == 0,
            (next_state, next_lens, is_outside & (next_lens == lens)),
            (state, lens, is_at_limit),
        )
        return (state, jnp.append(next_lens, history[:-1]), is_at_limit), lens

    delayed_curves = curves[jnp.maximum(np.arange(frame_count) - delay, 0)]
    best_positions = find_best_position(delayed_curves, dioptres)
    is_defocused = sampler.sample_bernoulli(_INITIAL_DEFOCUS_PROBABILITY)
    lens = round_to_step(best_positions[0] + is_defocused * sampler.sample_uniform(-2, 2))
    carry = controller.initial_state, jnp.full(_MAX_DELAY_FRAMES, lens), jnp.array(False)
    noise = sampler.sample_normal(frame_count, 4)
    frames = delayed_curves, best_positions, noise, jnp.arange(frame_count)
    return scan_steps(run_frame, carry, frames, unroll=FRAME_UNROLL)[1]


def _select_tree[Tree](condition: Array, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
