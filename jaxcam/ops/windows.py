"""Weighted sums over small windows of an image: the memory access of all resampling."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxcam.ops.fusion import materialize
from jaxcam.ops.platforms import dispatch_by_platform
from jaxcam.ops.taps import Span, sum_terms

# A matmul reads a whole group's image for each point. Up to about this many values, a TPU's
# nominal matmul rate makes that cheaper than a few gathers. It is an estimate, not a measurement.
_MAX_MATMUL_VALUES = 2**18
_MATMUL_BATCH_SIZE = 1024
_MAX_STACKED_CHANNELS = 16


def blend_windows(
    image: Shaped[Array, "h w groups c"], rows: Span, columns: Span
) -> Float[Array, "*points groups samples c"]:
    """Sums each sample's window in float32. The spans have shape [*points, groups, samples]."""
    if not 0 < image.size < 2**31:
        raise ValueError(f"an image must hold from 1 to 2**31 - 1 values, got {image.size}")
    if image.size // image.shape[2] > _MAX_MATMUL_VALUES:
        return _blend_by_gathers(image, rows, columns)
    return dispatch_by_platform(
        image, rows, columns, tpu=_blend_by_matmuls, default=_blend_by_gathers
    )


def blend_packed_windows(
    image: Shaped[Array, "h w 1 1"], rows: Span, columns: Span
) -> Float[Array, "*points 1 1 1"]:
    """`blend_windows` for one plane. Adjacent integer pixels are gathered as one 32-bit word."""
    if image.dtype not in (jnp.uint8, jnp.uint16):
        return blend_windows(image, rows, columns)
    bits = 8 * image.dtype.itemsize
    pixels_per_word = max(n for n in range(1, 32 // bits + 1) if len(columns.weights) % n == 0)
    pixels = image.ravel()
    word_count = image.size - pixels_per_word + 1
    words = sum_terms(
        [pixels[i : i + word_count].astype(jnp.uint32) << bits * i for i in range(pixels_per_word)]
    )
    width = image.shape[1]
    first = rows.first * width + columns.first
    if len(columns.weights) == 2:
        # With few gathers, XLA would fuse the index arithmetic into each, which does not vectorize.
        first = materialize(first)

    def read_tap(row: int, column: int) -> Array:
        start = column - column % pixels_per_word
        word = gather_along_axis(words, first + (row * width + start))[..., None]
        # Signed integers convert to float in one instruction; unsigned ones may not.
        return ((word >> bits * (column - start)) & (2**bits - 1)).astype(jnp.int32)

    return _sum_weighted_taps(read_tap, rows.weights, columns.weights)


def gather_along_axis(
    table: Shaped[Array, "..."], indices: Int[Array | np.ndarray, "*points"], axis: int = 0
) -> Shaped[Array, "..."]:
    """`jnp.take` for in-bounds `indices`, without the code that wraps and masks others."""
    index = (slice(None),) * (axis % table.ndim) + (indices,)
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _sum_weighted_taps(
    read_tap: Callable[[int, int], Array], y_weights: Sequence[Array], x_weights: Sequence[Array]
) -> Array:
    def sum_row(row: int) -> Array:
        pixels = [read_tap(row, column).astype(jnp.float32) for column in range(len(x_weights))]
        return sum_terms([pixel * x[..., None] for pixel, x in zip(pixels, x_weights, strict=True)])

    return sum_terms([sum_row(row) * y[..., None] for row, y in enumerate(y_weights)])


def _blend_by_gathers(image: Array, rows: Span, columns: Span) -> Array:
    _, width, groups, channels = image.shape
    group = lax.broadcasted_iota(jnp.int32, rows.first.shape, rows.first.ndim - 2)
    first = (rows.first * width + columns.first) * groups + group
    offsets = tuple(
        (y * width + x) * groups for y, x in np.ndindex(len(rows.weights), len(columns.weights))
    )
    return _blend_table(offsets, image.reshape(-1, channels), first, rows.weights, columns.weights)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _blend_table(
    offsets: tuple[int, ...],
    table: Array,
    first: Array,
    y_weights: Sequence[Array],
    x_weights: Sequence[Array],
) -> Array:
    """Sums the rows `table[first + offset]`. `offsets` lists a window's taps in row-major order."""

    def gather_from_views() -> list[Array]:
        """With one index into shifted views, a CPU checks its bounds once instead of per tap."""
        length = len(table) - offsets[-1]
        return [gather_along_axis(table[offset : offset + length], first) for offset in offsets]

    def gather_at_offsets() -> list[Array]:
        return [gather_along_axis(table, first + offset) for offset in offsets]

    taps = dispatch_by_platform(cpu=gather_from_views, default=gather_at_offsets)
    return _sum_weighted_taps(lambda y, x: taps[y * len(x_weights) + x], y_weights, x_weights)


@_blend_table.defjvp
def _differentiate_blend(
    offsets: tuple[int, ...], primals: tuple, tangents: tuple
) -> tuple[Array, Array]:
    """Written so that its transpose is one scatter and a dot product per tap."""
    (table, first, *weights), (table_tangent, _, *weight_tangents) = primals, tangents

    def multiply_weights(y_weights: Sequence[Array], x_weights: Sequence[Array]) -> list[Array]:
        return [y * x for y in y_weights for x in x_weights]

    def repeat_per_channel(weight: Array) -> Array:
        """Transposed, a stack is a few additions. A broadcast would be a slow reduction."""
        channels = table.shape[1]
        return jnp.stack([weight] * (channels if channels <= _MAX_STACKED_CHANNELS else 1), axis=-1)

    products, product_tangents = jax.jvp(multiply_weights, weights, weight_tangents)
    terms = [
        gather_along_axis(table, first + offset).astype(jnp.float32) * repeat_per_channel(tangent)
        for offset, tangent in zip(offsets, product_tangents, strict=True)
    ]
    # An integer image has no tangent.
    if jnp.issubdtype(table.dtype, jnp.floating):
        indices = first[None] + np.array(offsets, np.int32).reshape(-1, *[1] * first.ndim)
        taps = gather_along_axis(table_tangent.astype(jnp.float32), indices)
        terms.append((taps * jnp.stack(products)[..., None]).sum(axis=0))
    return _blend_table(offsets, *primals), sum_terms(terms)


def _blend_by_matmuls(image: Array, rows: Span, columns: Span) -> Array:
    """Expands each span to a dense weight vector over its axis, and contracts the image with it."""
    height, width, groups, channels = image.shape
    values = image.astype(jnp.float32)

    def expand_weights(span: Span, size: int) -> Float[Array, "groups size"]:
        offset = jnp.arange(size)[None] - span.first[:, None]
        return sum_terms(
            [(offset == tap) * weight[:, None] for tap, weight in enumerate(span.weights)]
        )

    @jax.checkpoint
    def blend_point(spans: tuple[Span, Span]) -> Array:
        y_weights, x_weights = expand_weights(spans[0], height), expand_weights(spans[1], width)
        row = jnp.einsum("gh,hwgc->gwc", y_weights, values, precision="highest")
        return (row * x_weights[..., None]).sum(axis=1)

    points = jax.tree.map(lambda field: field.mT.reshape(-1, groups), (rows, columns))
    sums = lax.map(blend_point, points, batch_size=_MATMUL_BATCH_SIZE)
    return sums.reshape(*rows.first.mT.shape, channels).swapaxes(-2, -3)
