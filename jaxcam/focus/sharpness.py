"""Sharpness of focal stacks, in the regions of the four autofocus objectives."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

OBJECTIVES = ("global", "9 points", "51 points", "face")

Boxes = Float[Array | np.ndarray, "*boxes 4"]
"""Left, top, right and bottom, as fractions of the frame."""

# The relative standard deviation of a camera's sharpness measurement between frames.
_METERING_NOISE = 0.03


def _build_box_grid(row_lengths: tuple[int, ...], width: float, height: float) -> list[list[float]]:
    """Returns centred rows of adjacent boxes."""
    corners = [
        (0.5 + (column - length / 2) * width, 0.5 + (row - len(row_lengths) / 2) * height)
        for row, length in enumerate(row_lengths)
        for column in range(length)
    ]
    return [[x, y, x + width, y + height] for x, y in corners]


WHOLE_FRAME = np.array([0, 0, 1, 1], np.float32)
FIXED_BOXES = np.array(
    [
        WHOLE_FRAME,
        *_build_box_grid((3, 3, 3), 0.16, 0.18),
        *_build_box_grid((9, 11, 11, 11, 9), 0.07, 0.12),
    ],
    np.float32,
)
# The regions are the fixed boxes and then the face.
_OBJECTIVE_BY_REGION = np.repeat(np.arange(4), [1, 9, 51, 1])


def compute_overlap(low: Array, high: Array, other_low: Array, other_high: Array) -> Array:
    """Returns the fraction of the interval from `low` to `high` that the other interval covers."""
    length = jnp.minimum(high, other_high) - jnp.maximum(low, other_low)
    return jnp.maximum(length, 0) / (high - low)


def measure_sharpness(luma: Float[Array, "k h w"], face_box: Boxes) -> Float[Array, "regions k"]:
    """Returns the mean squared Sobel gradient of each slice of a focal stack in each region."""
    smoothed_y = luma[:, :-2] + 2 * luma[:, 1:-1] + luma[:, 2:]
    difference_y = luma[:, 2:] - luma[:, :-2]
    sobel_x = smoothed_y[..., 2:] - smoothed_y[..., :-2]
    sobel_y = difference_y[..., :-2] + 2 * difference_y[..., 1:-1] + difference_y[..., 2:]

    def compute_pooling_weights(intervals: Array, size: int) -> Array:
        edges = (np.arange(1, size, dtype=np.float32) / size)[None]
        weights = compute_overlap(intervals[:, :1], intervals[:, 1:], edges[:, :-1], edges[:, 1:])  # pyrefly: ignore
        return weights / jnp.maximum(weights.sum(axis=1, keepdims=True), 1e-6)

    # The boxes have few distinct row intervals, so pooling rows first saves most of the work.
    bands, band_by_box = np.unique(FIXED_BOXES[:, 1::2], axis=0, return_inverse=True)
    _, height, width = luma.shape
    rows = compute_pooling_weights(jnp.vstack([bands, face_box[1::2]]), height)
    columns = compute_pooling_weights(jnp.vstack([FIXED_BOXES[:, ::2], face_box[::2]]), width)
    pooled = jnp.einsum("bh,khw->bkw", rows, sobel_x**2 + sobel_y**2, precision="highest")
    return (pooled[np.append(band_by_box, len(bands))] * columns[:, None]).sum(axis=-1)


def select_region(
    key: Key[Array, ""], peaks: Float[Array, "t regions"], objective: Int[Array, ""] | int
) -> Int[Array, "t"]:
    """Returns the region of `objective` with the highest noisy peak. Switches cause hunting."""
    noise = _METERING_NOISE * 3**0.5 * jax.random.uniform(key, peaks.shape, minval=-1)
    return jnp.where(_OBJECTIVE_BY_REGION[None] == objective, peaks * (1 + noise), -1).argmax(
        axis=1
    )


def find_best_position(curves: Float[Array, "*t k"], dioptres: np.ndarray) -> Float[Array, "*t"]:
    """Returns the element of `dioptres` at which each sharpness curve peaks."""
    return jnp.asarray(dioptres)[curves.argmax(axis=-1)]


def interpolate_sharpness(
    curves: Float[Array, "*t k"], dioptres: np.ndarray, lens: Float[Array, "*t"]
) -> Float[Array, "*t"]:
    """Interpolates `curves` linearly at `lens`. `dioptres` must be evenly spaced."""
    index = jnp.clip((lens - dioptres[0]) / (dioptres[1] - dioptres[0]), 0, len(dioptres) - 1)
    lower = jnp.minimum(index.astype(int), len(dioptres) - 2)
    low, high = (jnp.take_along_axis(curves, (lower + i)[..., None], -1)[..., 0] for i in (0, 1))
    return low + (index - lower) * (high - low)
