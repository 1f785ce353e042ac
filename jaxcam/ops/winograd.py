"""Winograd's minimal filtering for three taps: m outputs from m + 2 products, instead of 3 m."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

TAP_COUNT = 3
_MAX_TILE_SIZE = 4
# Where the polynomials are evaluated, besides infinity. Small points minimize rounding error.
_POINTS = np.array([0, 1, -1, 2, -0.5])


class Transforms(NamedTuple):
    """The correlation of a signal with a kernel is `outputs @ (signal @ s * kernel @ k)`."""

    signal: Float[np.ndarray, "products products"]
    kernel: Float[np.ndarray, "products taps"]
    outputs: Float[np.ndarray, "outputs products"]


def choose_tile_size(length: int) -> int:
    """Returns the outputs per tile that minimize the products needed for `length` outputs."""
    return min(
        range(1, _MAX_TILE_SIZE + 1), key=lambda tile: -(-length // tile) * (tile + TAP_COUNT - 1)
    )


@cache
def compute_transforms(tile: int) -> Transforms:
    """Toom-Cook multiplication of polynomials, transposed from a convolution to a correlation."""
    product_count = tile + TAP_COUNT - 1

    def build_vandermonde(term_count: int) -> np.ndarray:
        at_infinity = np.eye(term_count)[-1:]
        return np.vstack(
            [np.vander(_POINTS[: product_count - 1], term_count, increasing=True), at_infinity]
        )

    signal = np.linalg.inv(build_vandermonde(product_count)).T.round(12)
    return Transforms(signal, build_vandermonde(TAP_COUNT), build_vandermonde(tile).T)
