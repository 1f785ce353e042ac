"""Layers that the image networks share. They compute in the dtype of their input."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxcam.ops.convolution import conv2d
from jaxcam.ops.grids import FeatureMap


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def apply_activation(x: Array, slope: float = 0.1) -> Array:
    """Leaky ReLU, or ReLU if `slope` is 0."""
    return nn.leaky_relu(x, slope) if slope else nn.relu(x)


@apply_activation.defjvp
def _differentiate_activation(slope: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Reads only the output, so that a GPU fuses the activation into the convolution before it."""
    y, (tangent,) = apply_activation(*primals, slope), tangents
    # For a ReLU, XLA would rewrite `y > 0` as a test of the input.
    return y, jnp.where(y < 0, slope * tangent, tangent) if slope else jnp.where(y == 0, 0, tangent)


def concatenate_channels(*feature_maps: FeatureMap) -> FeatureMap:
    return jnp.concatenate(feature_maps, axis=-1)


class Conv(nn.Module):
    """A 2D convolution with zero padding. A `stride` of 2 needs an even height and width."""

    features: int
    kernel_size: int = 3
    stride: int = 1
    gain: float = 1.0
    """The scale of the initial weights, relative to He initialization."""
    dilation: int = 1
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        initializer = nn.initializers.variance_scaling(2 * self.gain**2, "fan_in", "normal")
        shape = self.kernel_size, self.kernel_size, x.shape[-1], self.features
        kernel = self.param("kernel", initializer, shape).astype(x.dtype)
        y = conv2d(x, kernel, self.stride, self.dilation)
        if not self.use_bias:
            return y
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)
        return y + bias[None, None, None]
