"""Causal networks that map the positions requested by autofocus to smoother ones.

Their inputs are differences between positions, so a constant request is reproduced exactly.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Key

from jaxcam.focus.config import DEFAULT_STRENGTH, FRAME_UNROLL, ModelConfig
from jaxcam.ops.platforms import scan_steps
from jaxcam.ops.recurrent import lstm
from jaxcam.ops.windows import gather_along_axis

# The constants are 0-d arrays, because NumPy converts a Python scalar on every operation.
_HALF = np.array(0.5, np.float32)
# In dioptres: about the smallest visible defocus, and a clearly blurred one.
_FINE_SCALE, _COARSE_SCALE = np.array(0.08, np.float32), np.array(1, np.float32)
# Gains span three decades, which a head on activations in [-1, 1] would be slow to learn.
_GAIN_LOGIT_SCALE = np.array(3, np.float32)
# Four position errors at two scales, signed and absolute, and the strength.
_TRACKER_FEATURE_COUNT = 17


class Recurrence(NamedTuple):
    """A network in streaming form, for a lens that starts at rest at position 0."""

    initial_state: Any
    run_tick: Callable[[Any, float], tuple[Any, float]]
    """Maps the state and one tick's request to the next state and the lens position."""


class Smoother(nn.Module):
    """`__call__` smooths whole clips, and `build_recurrence` one tick at a time."""

    config: ModelConfig
    dtype: Any = jnp.float32
    remat: bool = False

    @nn.nowrap
    def init_variables(self, key: Key[Array, ""]) -> dict[str, Any]:
        return dict(self.init(key, jnp.zeros(1)))

    @nn.nowrap
    def build_recurrence(self, variables: dict[str, Any], strength: float) -> Recurrence:
        raise NotImplementedError

    @property
    def state_size(self) -> int:
        raise NotImplementedError

    def advance_states(
        self, states: Float[Array, "n state"], requests: Float[Array, "n"], strength: float
    ) -> tuple[Float[Array, "n state"], Float[Array, "n"]]:
        """`Recurrence.run_tick` for a batch on the device. The initial state is all zeros."""
        raise NotImplementedError


class WindowedLstm(Smoother):
    """The paper's model: a unidirectional or bidirectional LSTM over the last few frames."""

    def setup(self) -> None:
        units, directions = self.config.units, 2 if self.config.kind == "blstm" else 1
        init_kernel = partial(_init_uniform, limit=units**-0.5)
        self.lstm_params = (
            self.param("input_kernel", init_kernel, (directions, 1, 4 * units)),
            self.param("hidden_kernel", init_kernel, (directions, units, 4 * units)),
            self.param("bias", lambda _: _init_gate_bias(units)[None].repeat(directions, 0)),
        )
        self.head_kernel = self.param("head_kernel", nn.initializers.zeros, (directions * units,))
        self.head_bias = self.param("head_bias", nn.initializers.zeros, ())

    def __call__(
        self, positions: Float[Array, "*batch t"], strength: Array | float = DEFAULT_STRENGTH
    ) -> Float[Array, "*batch t"]:
        """Ignores `strength`: the teacher determines how much this model smooths."""
        delays = np.arange(self.config.window)[None, ::-1]
        indices = jnp.maximum(jnp.arange(positions.shape[-1])[:, None] - delays, 0)
        return self.predict_position(gather_along_axis(jnp.asarray(positions), indices, -1))

    @property
    def state_size(self) -> int:
        return self.config.window

    def advance_states(
        self, states: Float[Array, "n state"], requests: Float[Array, "n"], strength: float
    ) -> tuple[Float[Array, "n state"], Float[Array, "n"]]:
        windows = jnp.concatenate([states[:, 1:], requests[:, None]], axis=1)
        return windows, self.predict_position(windows)

    @nn.nowrap
    def build_recurrence(self, variables: dict[str, Any], strength: float) -> Recurrence:
        variables = jax.device_put(variables)

        def run_tick(window: np.ndarray, request: float) -> tuple[np.ndarray, float]:
            window = np.concatenate([window[1:], [request]], dtype=np.float32)
            return window, float(_predict_position(self, variables, window))

        return Recurrence(np.zeros(self.config.window, np.float32), run_tick)

    def predict_position(self, windows: Float[Array, "*batch window"]) -> Float[Array, "*batch"]:
        """Returns the lens position for the last frame of each window."""

        def encode_windows(lstm_params: tuple, offsets: Array) -> Array:
            states = lstm(offsets[..., None].astype(self.dtype), *lstm_params, final_only=True)
            return states.astype(jnp.float32)

        encode = jax.checkpoint(encode_windows) if self.remat else encode_windows
        states = encode(self.lstm_params, (windows - windows[..., -1:]) / _COARSE_SCALE)
        correction = jnp.matmul(states, self.head_kernel, precision="highest") + self.head_bias
        # Clipping bounds the output for windows that are outside the training distribution.
        lens = windows[..., -1] + _COARSE_SCALE * correction
        return jnp.clip(lens, windows.min(axis=-1), windows.max(axis=-1))


@partial(jax.jit, static_argnums=0)
def _predict_position(module: WindowedLstm, variables: dict[str, Any], window: Array) -> Any:  # noqa: ANN401
    return module.apply(variables, window, method="predict_position")


class _TrackerState(NamedTuple):
    """The first three fields are positions, with a last axis of length 1."""

    request: Array
    subject_estimate: Array
    lens: Array
    hidden: Array
    cell: Array


class Tracker(Smoother):
    """An LSTM that outputs the gains of two first-order filters in series.

    The first estimates the subject's position from the requests, and the second moves the lens
    towards that estimate. The lens position is fed back, so the network can hold it constant.
    """

    def setup(self) -> None:
        units = self.config.units
        kernel_shape = _TRACKER_FEATURE_COUNT + units, 4 * units
        self.weights = {
            "kernel": self.param("kernel", _init_uniform, kernel_shape, units**-0.5),
            "bias": self.param("bias", lambda _: _init_gate_bias(units)),
            "head_kernel": self.param("head_kernel", _init_uniform, (units, 2), 0.01),
            "head_bias": self.param("head_bias", nn.initializers.constant(-1.0), (2,)),
        }

    def __call__(
        self, positions: Float[Array, "*batch t"], strength: Array | float = DEFAULT_STRENGTH
    ) -> Float[Array, "*batch t"]:
        """`strength` is in [0, 1] and weights the travel cost. It is a scalar or one per clip."""
        positions = jnp.asarray(positions, jnp.float32)
        first, batch_shape = positions[..., :1], positions.shape[:-1]
        update_state = self._bind_update(strength, batch_shape)

        def run_tick(state: _TrackerState, request: Array) -> tuple[_TrackerState, Array]:
            state = update_state(state, request[..., None])
            return state, state.lens[..., 0]

        step = jax.checkpoint(run_tick, prevent_cse=False) if self.remat else run_tick
        # Derived from `first`, so that under shard_map they vary over the same mesh axes.
        zeros = jnp.zeros_like(first, shape=(*batch_shape, self.config.units))
        initial_state = _TrackerState(first, first, first, zeros, zeros)
        _, lens = scan_steps(
            step, initial_state, jnp.moveaxis(positions, -1, 0), unroll=FRAME_UNROLL
        )
        return jnp.moveaxis(lens, 0, -1)

    @property
    def state_size(self) -> int:
        return sum(self._field_sizes)

    @property
    def _field_sizes(self) -> tuple[int, ...]:
        return 1, 1, 1, self.config.units, self.config.units

    def advance_states(
        self, states: Float[Array, "n state"], requests: Float[Array, "n"], strength: float
    ) -> tuple[Float[Array, "n state"], Float[Array, "n"]]:
        fields = _TrackerState._make(lax.split(states, self._field_sizes, axis=1))
        fields = self._bind_update(strength, requests.shape)(fields, requests[:, None])
        return jnp.concatenate(fields, axis=1), fields.lens[:, 0]

    def _bind_update(
        self, strength: Array | float, batch_shape: tuple[int, ...]
    ) -> Callable[[_TrackerState, Array], _TrackerState]:
        strength = jnp.broadcast_to(jnp.float32(strength), batch_shape)[..., None]
        weights = {
            name: weight.astype(self.dtype)
            if weight.ndim == 2
            else lax.expand_dims(weight, range(len(batch_shape)))
            for name, weight in self.weights.items()
        }

        def multiply_matrices(inputs: Array, kernel: Array) -> Array:
            return jnp.matmul(inputs.astype(self.dtype), kernel, preferred_element_type=jnp.float32)

        return partial(
            _update_tracker, jnp, nn.sigmoid, multiply_matrices, weights, _encode_strength(strength)
        )

    @nn.nowrap
    def build_recurrence(self, variables: dict[str, Any], strength: float) -> Recurrence:
        """Runs in NumPy, because a tick takes less time than one JAX dispatch."""

        def round_to_dtype(x: np.ndarray) -> np.ndarray:
            return x.astype(self.dtype).astype(np.float32)

        def multiply_rounded(inputs: np.ndarray, kernel: np.ndarray) -> np.ndarray:
            return np.dot(round_to_dtype(inputs), kernel)

        weights = {
            name: round_to_dtype(weight) if weight.ndim == 2 else weight
            for name, weight in jax.device_get(variables["params"]).items()
        }
        strength_feature = np.array([_encode_strength(strength)], np.float32)
        matmul = np.dot if self.dtype == np.float32 else multiply_rounded
        update_state = partial(
            _update_tracker, np, _compute_sigmoid, matmul, weights, strength_feature
        )

        def run_tick(state: _TrackerState, request: float) -> tuple[_TrackerState, float]:
            state = update_state(state, np.array([request], np.float32))
            return state, state.lens.item()

        sizes = self._field_sizes
        return Recurrence(_TrackerState._make(np.zeros(n, np.float32) for n in sizes), run_tick)


def build_model(config: ModelConfig, dtype: str = "float32", remat: bool = False) -> Smoother:
    module_type = Tracker if config.kind == "tracker" else WindowedLstm
    return module_type(config, jnp.dtype(dtype), remat)


def _update_tracker(
    xp: ModuleType,
    sigmoid: Callable[[Any], Any],
    matmul: Callable[[Any, Any], Any],
    weights: dict[str, Any],
    strength_feature: Array | np.ndarray,
    state: _TrackerState,
    request: Any,  # noqa: ANN401
) -> _TrackerState:
    """Computes one tick. `xp` is `numpy` or `jax.numpy`."""
    previous_request, estimate, lens, hidden, cell = state
    innovation = request - estimate
    errors = [request - previous_request, innovation, request - lens, estimate - lens]
    errors = xp.concatenate(errors, -1)
    magnitudes = abs(errors)
    softsigns = errors / (magnitudes + _FINE_SCALE), errors / (magnitudes + _COARSE_SCALE)
    features = 2 * xp.concatenate(softsigns, -1)
    inputs = xp.concatenate([features, abs(features), strength_feature, hidden], -1)

    logits, units = matmul(inputs, weights["kernel"]) + weights["bias"], hidden.shape[-1]
    gates, candidate = sigmoid(logits), xp.tanh(logits[..., 2 * units : 3 * units])
    input_gate, forget_gate = gates[..., :units], gates[..., units : 2 * units]
    cell = forget_gate * cell + input_gate * candidate
    hidden = gates[..., 3 * units :] * xp.tanh(cell)

    gain_logits = _GAIN_LOGIT_SCALE * matmul(hidden, weights["head_kernel"]) + weights["head_bias"]
    gains = sigmoid(gain_logits)
    estimate = estimate + gains[..., :1] * innovation
    return _TrackerState(request, estimate, lens + gains[..., 1:] * (estimate - lens), hidden, cell)


def _encode_strength(strength: Any) -> Any:  # noqa: ANN401
    return 4 * strength - 2


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    """Unlike the form with `exp`, this cannot overflow."""
    return _HALF * np.tanh(_HALF * x) + _HALF


def _init_uniform(key: Key[Array, ""], shape: tuple[int, ...], limit: float) -> Array:
    return jax.random.uniform(key, shape, jnp.float32, -limit, limit)


def _init_gate_bias(units: int) -> Array:
    """The forget gate's bias is 1, and the others are 0."""
    return jnp.array([0.0, 1.0, 0.0, 0.0], jnp.float32).repeat(units)
