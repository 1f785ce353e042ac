"""The transformer's blocks. Every layer computes in the dtype of its input.

Class names and the order in which layers are created determine the stored parameter paths.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.ops.attention import attend_in_windows
from jaxcam.ops.grids import FeatureMap

init_embedding = nn.initializers.normal(0.02)

_MLP_RATIO = 3


def apply_gelu(x: Array) -> Array:
    """The exact GELU. `nn.gelu` uses `erfc`, which on a CPU takes several times as long."""
    return x / 2 * (1 + jax.lax.erf(x * 0.5**0.5))


def apply_dense(x: Array, features: int, gain: float = 1.0) -> Array:
    """Applies a new dense layer, whose initial weights are He's times `gain`."""
    kernel_init = nn.initializers.variance_scaling(2 * gain**2, "fan_in", "normal")
    return nn.Dense(features, kernel_init=kernel_init, dtype=x.dtype)(x)


def apply_layer_norm(x: Array) -> Array:
    return nn.LayerNorm(epsilon=1e-5, dtype=x.dtype)(x)


class SwinBlock(nn.Module):
    """Self-attention within windows, which `is_shifted` offsets by half their size, and an MLP."""

    head_count: int
    window_size: int
    is_shifted: bool

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        size, shift = self.window_size, self.window_size // 2 * self.is_shifted
        batch_size, height, width, channels = x.shape
        windows = _partition_windows(jnp.roll(apply_layer_norm(x), (-shift, -shift), (1, 2)), size)
        query, key, value = jnp.split(apply_dense(windows, 3 * channels), 3, axis=-1)

        table = self.param("bias", init_embedding, (2 * size - 1, 2 * size - 1, self.head_count))
        # Unlike a gather, a product with one-hot rows has a gradient that needs no scatter.
        offsets = np.subtract(*np.indices((size, size))) + size - 1
        one_hot = np.eye(2 * size - 1, dtype=np.float32)[offsets]
        bias = jnp.einsum("ikY,jlX,YXh->hijkl", one_hot, one_hot, table)
        bias = bias.reshape(-1, size**2, size**2)
        regions = None
        if shift:
            # Tokens that the roll wrapped around must not attend to their new neighbours.
            y, x_index = np.indices((1, height, width, 1))[1:3]
            is_wrapped = 2 * (y >= height - shift) + (x_index >= width - shift)
            regions = _partition_windows(is_wrapped, size)[0, ..., 0]

        heads = _split_heads(query, key, value, self.head_count)
        output = apply_dense(
            attend_in_windows(*heads, bias, regions).reshape(query.shape), channels
        )
        output = output.reshape(batch_size, height // size, -1, size, size, channels)
        x += jnp.roll(output.swapaxes(2, 3).reshape(x.shape), (shift, shift), (1, 2))
        return x + _apply_mlp(x)


class Decoder(nn.Module):
    """Attention from the weight tokens to the grid. Returns the tokens and the grid's logits."""

    head_count: int

    @nn.compact
    def __call__(
        self, tokens: Float[Array, "n 8 c"], grid: FeatureMap
    ) -> tuple[Float[Array, "n 8 c"], Float[Array, "n heads 8 cells"]]:
        batch_size, token_count, channels = tokens.shape
        sequence = jnp.concatenate([tokens, grid.reshape(batch_size, -1, channels)], axis=1)
        sequence = apply_layer_norm(sequence)
        inputs = sequence[:, :token_count], sequence, sequence
        query, key, value = (apply_dense(x, channels) for x in inputs)
        q, k, v = _split_heads(query, key, value, self.head_count)
        logits = jnp.einsum("nqhc,nkhc->nhqk", q, k).astype(jnp.float32)
        weights = jax.nn.softmax(logits).astype(v.dtype)
        output = jnp.einsum("nhqk,nkhc->nqhc", weights, v).reshape(query.shape)
        gains = self.param("gains", nn.initializers.constant(1e-6), (2, 1, 1, channels))
        tokens += gains[0].astype(tokens.dtype) * apply_dense(output, channels)
        tokens += gains[1].astype(tokens.dtype) * _apply_mlp(tokens)
        return _apply_mlp(tokens), logits[..., token_count:]


def _apply_mlp(x: Array) -> Array:
    hidden = apply_gelu(apply_dense(apply_layer_norm(x), _MLP_RATIO * x.shape[-1]))
    return apply_dense(hidden, x.shape[-1])


def _split_heads(
    query: Array, key: Array, value: Array, head_count: int
) -> tuple[Array, Array, Array]:
    """Also scales `query` by the inverse square root of the head size."""
    q, k, v = (x.reshape(*x.shape[:-1], head_count, -1) for x in (query, key, value))
    return q * q.shape[-1] ** -0.5, k, v


def _partition_windows(x: Array | np.ndarray, size: int) -> Float[Array, "n windows cells c"]:
    batch_size, height, _, channels = x.shape
    windows = x.reshape(batch_size, height // size, size, -1, size, channels).swapaxes(2, 3)
    return windows.reshape(batch_size, -1, size * size, channels)  # pyrefly: ignore
