"""Conversions between stored pixels (uint8, uint16, or float in [0, 1]) and float32."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from jaxcam.errors import JaxcamError
from jaxcam.ops.taps import sum_terms


def get_white_level(dtype: DTypeLike) -> float:
    """Returns the value of white: the maximum of an integer `dtype`, or 1."""
    return float(jnp.iinfo(dtype).max) if jnp.issubdtype(dtype, jnp.integer) else 1.0


def check_frames(frames: Array | np.ndarray) -> None:
    """Raises `JaxcamError` unless `frames` has the shape, dtype and range that the API takes."""
    if frames.ndim < 3 or not 1 <= frames.shape[-1] <= 4 or 0 in frames.shape:
        raise JaxcamError(
            f"expected frames [..., H, W, C] with 1 to 4 channels, got {frames.shape}"
        )
    if not (frames.dtype in (np.uint8, np.uint16) or jnp.issubdtype(frames.dtype, jnp.floating)):
        raise JaxcamError(f"expected frames of uint8, uint16 or float, got {frames.dtype}")
    if frames.dtype.kind == "u" or isinstance(frames, jax.core.Tracer):
        return
    # A caller's jit would otherwise stage even these, on constant frames.
    with jax.ensure_compile_time_eval():
        low, high = float(frames.min()), float(frames.max())
    # Resampling overshoots a little. Values beyond that indicate another scale, such as 0-255.
    if not -0.5 <= low <= high <= 1.5:
        found = "NaN" if np.isnan(low) else f"{low:g} to {high:g}"
        raise JaxcamError(f"float frames must lie in [0, 1], got {found}")


def to_grey(image: Shaped[Array, "*batch h w c"]) -> Float[Array, "*batch h w"]:
    """Returns the mean over channels, in [0, 1]."""
    # On a CPU, a reduction over so short an axis is ten times slower than these additions.
    channels = jnp.unstack(image.astype(jnp.float32), axis=-1)
    return sum_terms(channels) / (len(channels) * get_white_level(image.dtype))


def quantize_pixels(
    values: Float[Array, "*shape"], dtype: DTypeLike, *, white: float | None = None
) -> Shaped[Array, "*shape"]:
    """Casts to `dtype`. Integers are rounded, and saturate at `white` (1023 for 10-bit video)."""
    if jnp.issubdtype(dtype, jnp.integer):
        values = jnp.clip(values + 0.5, 0, get_white_level(dtype) if white is None else white)
    return values.astype(dtype)
