"""Smoothing filters without weights, over the last axis. Windows are in frames at 30 fps."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxcam.focus.config import FPS, FRAME_UNROLL
from jaxcam.ops.platforms import scan_steps

Positions = Float[Array, "*batch t"]
_State = tuple[Array, ...]

_SPEED_CUTOFF_HZ = 1.0
_HYSTERESIS_STEPS = 0.75


def apply_moving_average(x: Positions, window: int = 41) -> Positions:
    """Non-causal: the window is centred, with edge padding."""
    return _apply_fir(x, np.full(window, 1 / window), window // 2)


def apply_savitzky_golay(x: Positions, window: int = 141, degree: int = 3) -> Positions:
    """Non-causal: evaluates a polynomial fit at the centre of each window, with edge padding."""
    powers = np.vander(np.linspace(-1, 1, window), degree + 1, increasing=True)
    return _apply_fir(x, np.linalg.pinv(powers)[0], window // 2)


def apply_weighted_moving_average(x: Positions, window: int = 20) -> Positions:
    """Causal: the weights increase linearly towards the newest frame."""
    weights = np.arange(1, window + 1)
    return _apply_fir(x, weights / weights.sum(), 0)


def apply_one_euro(x: Positions, min_cutoff_hz: Array | float, beta: Array | float) -> Positions:
    """Casiez et al. (2012): a low-pass filter whose cutoff is `min_cutoff_hz + beta * speed`."""

    def compute_gain(cutoff_hz: Array | float) -> Array | float:
        return 1 / (1 + FPS / (2 * np.pi * cutoff_hz))

    def update_state(state: _State, request: Array) -> _State:
        lens, speed = state
        speed += compute_gain(_SPEED_CUTOFF_HZ) * ((request - lens) * FPS - speed)
        return lens + compute_gain(min_cutoff_hz + beta * abs(speed)) * (request - lens), speed

    return _scan_frames(update_state, (x[..., 0], jnp.zeros_like(x[..., 0])), x)


def apply_dead_band(x: Positions, band: Array | float, gain: Array | float) -> Positions:
    """Holds until the error exceeds `band`, then moves by `gain` until it is within `band / 4`."""

    def update_state(state: _State, request: Array) -> _State:
        lens, is_moving = state
        is_moving = abs(request - lens) > jnp.where(is_moving, band / 4, band)
        return lens + is_moving * gain * (request - lens), is_moving

    return _scan_frames(update_state, (x[..., 0], jnp.zeros_like(x[..., 0], bool)), x)


def quantize_position(
    lens: ArrayLike,
    target: Any,  # noqa: ANN401
    step_size: ArrayLike,
    xp: ModuleType = jnp,
) -> Array:
    """Rounds `target` to a multiple of `step_size`, unless it is near the current `lens` position.

    Without that hysteresis, the result would alternate between two adjacent steps.
    """
    is_near = abs(target - lens) / step_size <= _HYSTERESIS_STEPS
    return xp.where(is_near, lens, xp.rint(target / step_size) * step_size)


def quantize_path(x: Positions, step_size: Float[Array, "*batch"] | float) -> Positions:
    """Applies `quantize_position` to each frame in turn."""

    def update_state(state: _State, target: Array) -> _State:
        return (quantize_position(state[0], target, step_size),)

    # No position is near NaN, so the first is rounded without hysteresis.
    return _scan_frames(update_state, (jnp.full_like(x[..., 0], jnp.nan),), x)


def _scan_frames(
    update_state: Callable[[_State, Array], _State], initial_state: _State, x: Positions
) -> Positions:
    """Returns the state's first element after each frame."""

    def run_frame(state: _State, request: Array) -> tuple[_State, Array]:
        state = update_state(state, request)
        return state, state[0]

    return jnp.moveaxis(
        scan_steps(run_frame, initial_state, jnp.moveaxis(x, -1, 0), unroll=FRAME_UNROLL)[1], 0, -1
    )


def _apply_fir(x: Positions, weights: np.ndarray, lookahead: int) -> Positions:
    # Filtering offsets from the first position reproduces a constant input exactly.
    rows = (x - x[..., :1]).reshape(-1, 1, x.shape[-1])
    padded = jnp.pad(rows, [(0, 0), (0, 0), (len(weights) - 1 - lookahead, lookahead)], "edge")
    kernel = jnp.asarray(weights, padded.dtype)[None, None]
    filtered = lax.conv(padded, kernel, (1,), "VALID", precision="highest")
    return x[..., :1] + filtered.reshape(x.shape)
