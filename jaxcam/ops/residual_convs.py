"""A stack of residual 3x3 convolutions, which a CPU computes with Winograd's method."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxcam.ops.convolution import conv2d
from jaxcam.ops.fusion import materialize
from jaxcam.ops.grids import FeatureMap
from jaxcam.ops.planar import convolve_images
from jaxcam.ops.platforms import dispatch_by_platform
from jaxcam.ops.taps import sum_terms
from jaxcam.ops.winograd import compute_transforms

Activation = Callable[[Array], Array]
Layer = tuple[Float[Array, "3 3 c c"], Float[Array, "c"]]

# Output rows per tile. Six products replace twelve; a 2D tile loses its gain to memory traffic.
_TILE_ROWS = 4


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def apply_residual_convs(
    activation: Activation, x: FeatureMap, layers: Sequence[Layer]
) -> FeatureMap:
    """Computes `x += activation(conv2d(x, kernel) + bias)` for each layer, in the dtype of `x`."""
    direct = partial(_apply_directly, activation)
    # The transforms would amplify the rounding errors of a 16-bit dtype.
    if x.dtype != jnp.float32:
        return direct(x, layers)
    return dispatch_by_platform(x, layers, cpu=partial(_apply_in_tiles, activation), default=direct)


@apply_residual_convs.defjvp
def _differentiate_directly(
    activation: Activation, primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    """The tiled form would store every transformed input for the backward pass."""
    return jax.jvp(partial(_apply_directly, activation), primals, tangents)


def _apply_directly(activation: Activation, x: FeatureMap, layers: Sequence[Layer]) -> FeatureMap:
    for kernel, bias in layers:
        x += activation(
            conv2d(x, kernel.astype(x.dtype), 1, 1) + bias.astype(x.dtype)[None, None, None]
        )
    return x


def _apply_in_tiles(activation: Activation, x: FeatureMap, layers: Sequence[Layer]) -> FeatureMap:
    count, height, width, channel_count = x.shape
    padded_height = height + -height % _TILE_ROWS
    transforms = compute_transforms(_TILE_ROWS)
    output_columns = transforms.outputs.T.reshape(-1, 1, 1, _TILE_ROWS, 1, 1).astype(np.float32)

    def apply_layer(x: FeatureMap, layer: Layer) -> tuple[FeatureMap, None]:
        kernel, bias = layer
        padded = materialize(jnp.pad(x, [(0, 0), (1, 1 + padded_height - height), (0, 0), (0, 0)]))
        rows = [padded[:, i : i + padded_height : _TILE_ROWS] for i in range(_TILE_ROWS + 2)]
        products = [
            convolve_images(
                _combine_linearly(signal_weights, rows),
                _combine_linearly(kernel_weights, jnp.split(kernel, 3)),
                (1, 1),
                ((0, 0), (1, 1)),
                (1, 1),
            )
            for signal_weights, kernel_weights in zip(*transforms[:2], strict=True)
        ]
        terms = zip(products, output_columns, strict=True)
        tiles = materialize(sum_terms([product[:, :, None] * column for product, column in terms]))
        y = tiles.reshape(count, padded_height, width, channel_count)[:, :height]
        return x + activation(y + bias[None, None, None]), None

    # One loop body compiles faster than a copy for each layer.
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays, dtype=x.dtype), *layers)
    return lax.scan(apply_layer, x, stacked)[0]


def _combine_linearly(weights: np.ndarray, arrays: Sequence[Array]) -> Array:
    return sum_terms([w * x for w, x in zip(weights.tolist(), arrays, strict=True) if w])
