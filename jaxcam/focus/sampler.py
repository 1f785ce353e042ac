"""A sequential interface to JAX's random numbers, for the simulator."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

_POOL_SIZE = 256


class ArraySampler:
    """Draws arrays from `key` in call order, so reordering calls changes every seeded scene.

    Small uniform draws are slices of one pool, because each PRNG call adds compile time.
    """

    def __init__(self, key: Key[Array, ""]) -> None:
        self._key, self._key_count = key, 0
        self._pool, self._pool_offset = jax.random.uniform(self.derive_key(), (_POOL_SIZE,)), 0

    def derive_key(self) -> Key[Array, ""]:
        self._key_count += 1
        return jax.random.fold_in(self._key, self._key_count)

    def sample_uniform(self, low: float, high: float, *shape: int) -> Array:
        start, end = self._pool_offset, self._pool_offset + math.prod(shape)
        if end > _POOL_SIZE:
            return jax.random.uniform(self.derive_key(), shape, minval=low, maxval=high)
        self._pool_offset = end
        return low + (high - low) * self._pool[start:end].reshape(shape)

    def sample_log_uniform(self, low: float, high: float, *shape: int) -> Array:
        return jnp.exp(self.sample_uniform(np.log(low), np.log(high), *shape))

    def sample_normal(self, *shape: int) -> Array:
        return jax.random.normal(self.derive_key(), shape)

    def sample_bernoulli(self, probability: Array | float, *shape: int) -> Array:
        return self.sample_uniform(0, 1, *shape) < probability
