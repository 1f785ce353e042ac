"""A device's peak copy bandwidth and matmul rate, measured on first use."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcam.profiling.timing import time_call

_MEASUREMENT_S = 0.15
_MIN_COPY_BYTES, _MAX_COPY_BYTES = 2**20, 2**29
_MAX_CALL_S = 0.01


def measure_copy_bandwidth(working_set_bytes: int, device: jax.Device) -> float:
    """Returns bytes read plus written per second, in a pass over about `working_set_bytes`.

    The size matters: a small program runs from cache, and would exceed the rate of main memory.
    """
    size = 2 ** int(np.log2(np.clip(working_set_bytes, _MIN_COPY_BYTES, _MAX_COPY_BYTES)))
    return _measure_copy_bandwidth(size, device)


@cache
def _measure_copy_bandwidth(size: int, device: jax.Device) -> float:
    # In place and repeated, so that allocation and dispatch are negligible.
    pass_count = max(_MAX_COPY_BYTES // size // 4, 2)
    sweep = jax.jit(lambda x: lax.fori_loop(0, pass_count, lambda _, x: 1 - x, x), donate_argnums=0)
    buffers = [jnp.zeros(size // 4, jnp.float32, device=device)]

    def run_passes() -> jax.Array:
        buffers[0] = sweep(buffers[0])
        return buffers[0]

    return 2 * size * pass_count / time_call(run_passes, _MEASUREMENT_S).low_s


@cache
def measure_matmul_rate(dtype: str, device: jax.Device) -> float:
    """Returns FLOP/s at JAX's default precision, from square matmuls of increasing size."""
    best = 0.0
    for side in (512, 1024, 2048, 4096, 8192):
        # Accelerators clock higher on constant data, which is unrepresentative.
        values = np.random.default_rng(0).standard_normal((side, side), np.float32)
        matrix = jax.device_put(values, device).astype(dtype)
        seconds = time_call(lambda matrix=matrix: jnp.matmul(matrix, matrix), _MEASUREMENT_S).low_s
        best = max(best, 2 * side**3 / seconds)
        if seconds > _MAX_CALL_S:
            break
    return best
