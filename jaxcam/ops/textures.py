"""Texture lookups for renderers, whose coordinates are costly to compute.

On a CPU, XLA would recompute the coordinates for every tap and channel, and the lookup for every
reader. These functions materialize both.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8, UInt32

from jaxcam.ops.fusion import materialize
from jaxcam.ops.pixels import quantize_pixels
from jaxcam.ops.sampling import sample_image
from jaxcam.ops.taps import compute_span, sum_terms
from jaxcam.ops.windows import gather_along_axis

_CHANNEL_SHIFTS = 0, 8, 16, 24


def mirror_coordinates(coordinates: Float[Array, "*points"], size: int) -> Float[Array, "*points"]:
    """Reflects `coordinates` into [0, `size` - 1]. It is far cheaper than a reflecting border."""
    period = 2 * (size - 1)
    return abs(coordinates - period * jnp.floor(coordinates / period + 0.5))


def sample_mirrored_texture(
    texture: Float[Array, "h w c"], u: Float[Array, "*points"], v: Float[Array, "*points"]
) -> Float[Array, "*points c"]:
    """Cubic lookup at column `u` and row `v` in a texture that repeats by reflection."""
    height, width, _ = texture.shape
    u, v = materialize((mirror_coordinates(u, width), mirror_coordinates(v, height)))
    return materialize(sample_image(texture, u, v, "cubic"))


def pack_rgba(rgba: UInt8[np.ndarray, "*pixels 4"]) -> UInt32[np.ndarray, "*pixels"]:
    """Packs each pixel into one word, so that one gather reads all four channels."""
    return np.ascontiguousarray(rgba).view("<u4")[..., 0]


def sample_rgba_texture(
    textures: UInt32[Array, "count h w"],
    index: Int[Array, ""] | int,
    u: Float[Array, "*points"],
    v: Float[Array, "*points"],
) -> list[Float[Array, "*points"]]:
    """Bilinear lookup at column `u` and row `v` in `textures[index]`, which `pack_rgba` packed.

    Returns the four channels, rounded to whole values from 0 to 255. Edges repeat.
    """
    _, height, width = textures.shape
    u, v = materialize((u, v))

    def sample_words() -> Array:
        rows, columns = (
            compute_span(v, height, "bilinear", "edge"),
            compute_span(u, width, "bilinear", "edge"),
        )
        first_index = (index * height + rows.first) * width + columns.first
        taps = [
            [
                channel * (row_weight * column_weight)
                for channel in _unpack_rgba(
                    gather_along_axis(textures.ravel(), first_index + (row * width + column))
                )
            ]
            for row, row_weight in enumerate(rows.weights)
            for column, column_weight in enumerate(columns.weights)
        ]
        channels = (
            quantize_pixels(sum_terms(terms), jnp.int32, white=255)
            for terms in zip(*taps, strict=True)
        )
        return sum_terms([x << shift for x, shift in zip(channels, _CHANNEL_SHIFTS, strict=True)])

    return _unpack_rgba(materialize(sample_words()))


def _unpack_rgba(words: Array) -> list[Array]:
    # Signed integers convert to float in one instruction; unsigned ones may not.
    words = words.astype(jnp.int32)
    return [((words >> shift) & 255).astype(jnp.float32) for shift in _CHANNEL_SHIFTS]
