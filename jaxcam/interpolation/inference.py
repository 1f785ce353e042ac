"""The public array functions. Both are pure, so they work under jit, vmap and grad."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxcam.errors import JaxcamError
from jaxcam.interpolation import steps
from jaxcam.interpolation.bisection import Bisector
from jaxcam.interpolation.config import (
    EXTRAPOLATION_TIME,
    NetworkDtype,
    Quality,
    check_inference_options,
)
from jaxcam.interpolation.planes import from_planar, get_array_layout, to_planar
from jaxcam.ops.pixels import check_frames
from jaxcam.registry import Model, resolve_model
from jaxcam.runtime.array_calls import apply_step

Weights = str | Path | Model | None


def interpolate[Frames: (np.ndarray, jax.Array)](
    a: Frames,
    b: Frames,
    t: ArrayLike = 0.5,
    quality: Quality = "best",
    *,
    before: Frames | None = None,
    after: Frames | None = None,
    before_t: ArrayLike = -1.0,
    after_t: ArrayLike = 2.0,
    weights: Weights = None,
    dtype: NetworkDtype = "float32",
) -> Frames:
    """Returns the frame at time `t` between `a` and `b`, in their shape and dtype.

    Args:
        a: The frames at time 0: `[..., H, W, C]` with 1 to 4 channels, as uint8, uint16, or float
            in [0, 1]. For a JAX array, the result stays on the device.
        b: The frames at time 1, with the shape and dtype of `a`.
        t: A time in [0, 1], or an array with one for each pair of the batch.
        quality: "best", or "fast", which runs the network at a lower resolution.
        before: The frames that precede `a`. With a neighbour, motion follows a curved path.
        after: The frames that follow `b`.
        before_t: The time of `before`, below 0. Like `t`, it may be an array.
        after_t: The time of `after`, above 1.
        weights: A shipped name, a path or a loaded model. None selects the shipped weights.
        dtype: The dtype of the network's activations. Coordinates are always float32.
    """
    t = _check_time("t", t, lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
    neighbours = _collect_neighbours(before, before_t, after, after_t)
    return _synthesize_frames(a, b, t, neighbours, quality, weights, dtype, extrapolates=False)


def extrapolate[Frames: (np.ndarray, jax.Array)](
    a: Frames,
    b: Frames,
    quality: Quality = "best",
    *,
    before: Frames | None = None,
    before_t: ArrayLike = -1.0,
    weights: Weights = None,
    dtype: NetworkDtype = "float32",
) -> Frames:
    """Returns the frame at time 2, given `a` at time 0 and `b` at time 1.

    Args:
        a: The earlier frames, as for `interpolate`.
        b: The later frames, with the shape and dtype of `a`.
        quality: "best", or "fast", which runs the network at a lower resolution.
        before: The frames that precede `a`. With them, the acceleration is extrapolated too.
        before_t: The time of `before`, below 0, or an array with one for each pair of the batch.
        weights: A shipped name, a path or a loaded model. None selects the shipped weights.
        dtype: The dtype of the network's activations. Coordinates are always float32.
    """
    t, neighbours = np.asarray(EXTRAPOLATION_TIME), _collect_neighbours(before, before_t)
    return _synthesize_frames(a, b, t, neighbours, quality, weights, dtype, extrapolates=True)


def _check_time(
    name: str, t: ArrayLike, is_valid: Callable[[np.ndarray], Any], expected: str
) -> np.ndarray | jax.Array:
    if isinstance(t, jax.core.Tracer):
        return t
    t = np.asarray(t)
    if not np.all(np.isfinite(t) & is_valid(t)):
        raise JaxcamError(f"{name} must be {expected}, got {t}")
    return t


def _collect_neighbours(
    before: object, before_t: ArrayLike, after: object = None, after_t: ArrayLike = 2.0
) -> dict[str, tuple[Any, Any]]:
    """Returns the frames and the time of each neighbour that is given, by name."""
    neighbours = {
        "before": (before, _check_time("before_t", before_t, lambda x: x < 0, "below 0")),
        "after": (after, _check_time("after_t", after_t, lambda x: x > 1, "above 1")),
    }
    return {name: entry for name, entry in neighbours.items() if entry[0] is not None}


def _synthesize_frames(
    a: Any,  # noqa: ANN401
    b: Any,  # noqa: ANN401
    t: np.ndarray | jax.Array,
    neighbours: dict[str, tuple[Any, Any]],
    quality: Quality,
    weights: Weights,
    dtype: NetworkDtype,
    *,
    extrapolates: bool,
) -> Any:  # noqa: ANN401
    check_inference_options(quality, dtype)
    model = resolve_model("interpolation", weights)
    a = a if isinstance(a, jax.Array) else np.asarray(a)
    rows_a, rows_b = _flatten_frames("a", a, a), _flatten_frames("b", b, a)
    times = _flatten_times("t", t, a)
    cost = steps.estimate_frame_cost(model.config, quality, *a.shape[-3:-1])
    run_step = partial(apply_step, pixels_per_row=cost)
    network = {"config": model.config, "dtype": dtype}

    if model.config.kind == "guided":
        outer = {}
        for name, (frames, time) in neighbours.items():
            outer[name] = _flatten_frames(name, frames, a)
            outer[f"{name}_t"] = _flatten_times(f"{name}_t", time, a)
        item = rows_a, rows_b, times, outer
        rows = run_step(steps.interpolate_arrays, model.params, *item, quality=quality, **network)
    else:
        if neighbours:
            raise JaxcamError(f"these weights take two frames, without {' or '.join(neighbours)}")
        if model.config.extrapolates != extrapolates:
            raise JaxcamError(f"these weights only {'inter' if extrapolates else 'extra'}polate")
        if isinstance(t, jax.Array) or t.ndim:
            raise JaxcamError("a network without a time input needs t as one concrete scalar")
        layout, pair = (
            get_array_layout(a.shape[-1], a.dtype),
            (to_planar(rows_a), to_planar(rows_b)),
        )
        predict = partial(run_step, steps.predict_frames, model.params, **network)
        rgb_pair = [run_step(steps.unpack_rgb, None, frames, layout=layout) for frames in pair]
        if extrapolates:
            rgb = predict(*rgb_pair)
        else:
            rgb = Bisector(predict, *rgb_pair).compute_frame(float(t))
        rows = from_planar(run_step(steps.pack_rgb, None, rgb, *pair, times, layout=layout))

    if isinstance(a, jax.Array) or isinstance(rows, jax.core.Tracer):
        return rows.reshape(a.shape)
    # The cast restores float64, which the device computes as float32.
    return np.require(rows, a.dtype, ["C", "W"]).reshape(a.shape)


def _flatten_frames(name: str, frames: Any, a: np.ndarray | jax.Array) -> Any:  # noqa: ANN401
    """Checks `frames` against `a`, and returns them with one batch axis."""
    frames = frames if isinstance(frames, jax.Array) else np.asarray(frames)
    check_frames(frames)
    if (a.shape, a.dtype) != (frames.shape, frames.dtype):
        raise JaxcamError(
            f"expected a and {name} of one shape and dtype, "
            f"got {a.shape} {a.dtype} and {frames.shape} {frames.dtype}"
        )
    return frames.reshape(-1, *a.shape[-3:])


def _flatten_times(name: str, t: np.ndarray | jax.Array, a: np.ndarray | jax.Array) -> Any:  # noqa: ANN401
    """Returns one float32 time for each frame of `a`."""
    batch_shape = a.shape[:-3]
    if t.shape not in ((), batch_shape):
        raise JaxcamError(f"expected one {name}, or an array of shape {batch_shape}, got {t.shape}")
    is_concrete = isinstance(t, np.ndarray) and not isinstance(a, jax.core.Tracer)
    broadcast = np.broadcast_to if is_concrete else jnp.broadcast_to
    return broadcast(t.astype(np.float32), batch_shape).reshape(-1)
