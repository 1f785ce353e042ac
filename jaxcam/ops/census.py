"""The census transform, and patch matching by it. Neither has a gradient."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped, UInt32

from jaxcam.ops.batching import map_over_batch
from jaxcam.ops.platforms import dispatch_by_platform
from jaxcam.ops.stencils import pad_planes
from jaxcam.ops.taps import sum_terms

_WORD_BITS = 32
# An accelerator compares up to this many candidates in one kernel. More would compile slowly.
_MAX_FUSED_CANDIDATES = 128


class Match(NamedTuple):
    """For each pixel p of the query, the best match is `sources[source][p + offset_xy]`."""

    source: Int[Array, "*batch h w"]
    offset_xy: Int[Array, "*batch h w 2"]
    distance: Int[Array, "*batch h w"]
    """The Hamming distance between the two censuses."""


@partial(jax.jit, static_argnames="patch")
def census_transform(
    image: Shaped[Array, "*batch h w c"], *, patch: int = 3
) -> UInt32[Array, "*batch h w words"]:
    """Compares each pixel with the others in its patch, per channel, with edge padding.

    Args:
        image: Images of any dtype.
        patch: The side of the patch in pixels: odd, and at least 3.

    Returns:
        Bit `channel * (patch**2 - 1) + neighbour` is set if that neighbour is at least the centre.
        Neighbours are in row-major order, and bit 0 is the lowest of the first word.
    """
    return jnp.stack(_compute_words(image, patch), axis=-1)


@partial(jax.jit, static_argnames=("patch", "radius"))
def census_match(
    query: Shaped[Array, "*batch h w c"],
    sources: Shaped[Array, "*batch n h w c"],
    *,
    patch: int = 3,
    radius: int = 3,
) -> Match:
    """Finds, for each pixel of `query`, the nearby source pixel with the most similar census.

    Ties go to the shortest offset, then the first source, then row-major order. No match lies
    outside the frame. Candidates are never stored, so memory does not grow with their number.

    Args:
        query: The image to find matches for.
        sources: N images of the same shape, which are all searched.
        patch: The side of the census patch, as for `census_transform`.
        radius: The maximum offset along each axis, in pixels.
    """
    if query.ndim < 3 or sources.ndim < 4 or query.shape[-3:] != sources.shape[-3:]:
        raise ValueError(
            "expected query [..., H, W, C] and sources [..., N, H, W, C], "
            f"got {query.shape} and {sources.shape}"
        )
    if radius < 0:
        raise ValueError(f"radius must not be negative, got {radius}")
    return map_over_batch(
        partial(_match_image, patch=patch, radius=radius), (query, sources), (3, 4)
    )


def _compute_words(image: Array, patch: int) -> list[UInt32[Array, "*batch h w"]]:
    if image.ndim < 3 or patch < 3 or patch % 2 == 0:
        raise ValueError(
            "expected image [..., H, W, C] and an odd patch of at least 3, "
            f"got {image.shape} and patch={patch}"
        )
    height, width = image.shape[-3:-1]
    planes = _pad_with_edge(jnp.moveaxis(image, -1, -3), patch // 2)
    bits = []
    for plane in jnp.unstack(planes, axis=-3):
        neighbours = [
            plane[..., y : y + height, x : x + width] for y, x in np.ndindex(patch, patch)
        ]
        centre = neighbours.pop(len(neighbours) // 2)
        bits += [(neighbour >= centre).astype(jnp.uint32) for neighbour in neighbours]
    return [
        sum_terms([bit << index for index, bit in enumerate(bits[first : first + _WORD_BITS])])
        for first in range(0, len(bits), _WORD_BITS)
    ]


def _pad_with_edge(planes: Array, margin: int) -> Array:
    def pad_in_place(planes: Array) -> Array:
        """On a CPU, `mode="edge"` copies the image once for each axis."""
        padded = pad_planes(planes, margin)
        for axis in (planes.ndim - 2, planes.ndim - 1):
            end = padded.shape[axis] - margin
            for edge, start in ((margin, 0), (end - 1, end)):
                line = lax.slice_in_dim(padded, edge, edge + 1, axis=axis)
                padded = lax.dynamic_update_slice_in_dim(
                    padded, jnp.repeat(line, margin, axis), start, axis
                )
        return padded

    pad_fused = partial(pad_planes, margin=margin, fill="edge")
    return dispatch_by_platform(planes, cpu=pad_in_place, default=pad_fused)


def _match_image(query: Array, sources: Array, patch: int, radius: int) -> Match:
    source_count, side = len(sources), 2 * radius + 1
    # A key holds a candidate's distance, squared length, source, row and column, in that order of
    # significance. So the minimum key is the best match under the tie rule, and encodes it.
    axis_bits, source_bits = (side - 1).bit_length(), (source_count - 1).bit_length()
    length_shift = source_bits + 2 * axis_bits
    distance_shift = length_shift + (2 * radius**2).bit_length()
    distance_bits = (query.shape[-1] * (patch**2 - 1)).bit_length()
    if (key_bits := distance_shift + distance_bits) > _WORD_BITS:
        raise ValueError(
            f"radius={radius} with {source_count} sources needs {key_bits} key bits; "
            f"the maximum is {_WORD_BITS}"
        )
    source, top, left = np.indices((source_count, side, side)).reshape(3, -1, side)
    length = (top - radius) ** 2 + (left - radius) ** 2
    ranks = length << length_shift | (source << axis_bits | top) << axis_bits | left

    # A padding pixel is never selected, because the edge pixel that it copies is nearer.
    source_words = [_pad_with_edge(word, radius) for word in _compute_words(sources, patch)]
    search = partial(_find_min_keys, ranks=ranks.astype(np.uint32), distance_shift=distance_shift)
    keys = dispatch_by_platform(
        _compute_words(query, patch),
        source_words,
        cpu=partial(search, unroll=False),
        default=partial(search, unroll=ranks.size <= _MAX_FUSED_CANDIDATES),
    )

    def extract_field(shift: int, bits: int) -> Array:
        return ((keys >> shift) & (2**bits - 1)).astype(jnp.int32)

    return Match(
        source=extract_field(2 * axis_bits, source_bits),
        offset_xy=jnp.stack(
            [extract_field(0, axis_bits), extract_field(axis_bits, axis_bits)], axis=-1
        )
        - radius,
        distance=extract_field(distance_shift, distance_bits),
    )


def _find_min_keys(
    query_words: list[Array],
    source_words: list[Array],
    ranks: np.ndarray,
    distance_shift: int,
    unroll: bool,
) -> UInt32[Array, "h w"]:
    """Makes one pass over the image for each row of each source's search window."""
    (height, width), (pass_count, side) = query_words[0].shape, ranks.shape

    def slice_strips(row: Array | int) -> list[Array]:
        corner, shape = (row // side, row % side, 0), (1, height, width + side - 1)
        return [lax.dynamic_slice(word, corner, shape)[0] for word in source_words]

    def run_pass(row: Array, state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        keys, current = state
        for left, rank in enumerate(jnp.asarray(ranks)[row]):
            differences = [
                a ^ b[:, left : left + width] for a, b in zip(query_words, current, strict=True)
            ]
            distance = sum_terms([lax.population_count(word) for word in differences])
            keys = jnp.minimum(keys, distance << distance_shift | rank)
        # Slicing one iteration ahead leaves static offsets above, which a CPU vectorizes.
        return keys, slice_strips(row + 1)

    initial_keys = jnp.full((height, width), np.iinfo(np.uint32).max, jnp.uint32)
    return lax.fori_loop(0, pass_count, run_pass, (initial_keys, slice_strips(0)), unroll=unroll)[0]
