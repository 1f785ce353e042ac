"""Searches two aligned images for other translations at which they match, by phase correlation.

Whitening gives the faint detail of a repeated pattern as much weight as the pattern. The pattern
correlates equally at opposite shifts, whereas content that moved correlates at only one of them.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import Matrix
from jaxcam.homography.cells import Template, sample_cells
from jaxcam.homography.consensus import blur_fields
from jaxcam.homography.pyramid import CELL_SIDE, CellGrid, Field, resize_field

_STRIDE = 2
_HIGH_PASS_SIGMA, _CONTRAST_SIGMA = 1.4, 2.6
# Contrast is normalized down to this fraction of the mean variance, below which it may be noise.
_VARIANCE_FLOOR = 0.03


class Peaks(NamedTuple):
    """Heights are in standard deviations of the correlation over all shifts."""

    aligned: Float[Array, ""]
    """At zero shift."""
    repeated: Float[Array, ""]
    """The most that a nonzero shift and its opposite both reach."""
    displaced: Float[Array, ""]
    """The most by which a shift exceeds its opposite."""
    shift_uv: Float[Array, "2"]
    """The shift of `displaced`, in the reference."""


def find_peaks(
    template: Template, grid: CellGrid, plane: Array, matrix: Matrix, in_bounds: Field
) -> Peaks:
    """Correlates the cells of `template` with `plane` under `matrix`, where `in_bounds`."""
    rows, columns = in_bounds.shape
    side = CELL_SIDE // _STRIDE
    reference = template.channels[2].reshape(side, _STRIDE, side, _STRIDE, rows, columns)
    reference = reference.mean(axis=(1, 3)) + template.statistics.means[2][None, None]
    warped = sample_cells(grid, plane, matrix, grid.centre_uv.reshape(2, -1), side, _STRIDE)
    cells = jnp.stack([reference, warped.reshape(reference.shape)])
    images = cells.transpose(0, 3, 1, 4, 2).reshape(2, rows * side, columns * side)
    correlation = _correlate_phases(images, _build_window(in_bounds, images.shape[1:]))

    shift_y, shift_x = (np.fft.fftfreq(size, 1 / size) for size in correlation.shape)
    is_distant = np.maximum(abs(shift_y[:, None]), abs(shift_x)) > 1
    opposite = jnp.roll(correlation[::-1, ::-1], (1, 1), axis=(0, 1))
    excess = jnp.where(is_distant, correlation - jnp.maximum(opposite, 0), 0)
    shifts = np.dstack(np.meshgrid(shift_x, shift_y)).reshape(-1, 2).astype(np.float32)
    return Peaks(
        aligned=correlation[0, 0],
        repeated=jnp.where(is_distant, jnp.minimum(correlation, opposite), 0).max(),
        displaced=excess.max(),
        shift_uv=jnp.asarray(shifts)[excess.argmax()] * (_STRIDE * grid.pixel_size),
    )


def _build_window(in_bounds: Field, shape_hw: tuple[int, ...]) -> Float[Array, "h w"]:
    """Tapers the overlap, whose edges would otherwise correlate at zero shift."""
    return resize_field(in_bounds * blur_fields(in_bounds, 0.8) ** 4, shape_hw)


def _correlate_phases(images: Float[Array, "2 h w"], window: Array) -> Float[Array, "h w"]:
    detail = images - blur_fields(images, _HIGH_PASS_SIGMA, normalize=True)
    variance = blur_fields(detail**2, _CONTRAST_SIGMA, normalize=True)
    mean_variance = (variance * window[None]).sum(axis=(1, 2), keepdims=True) / (window.sum() + 1)
    # A caption then counts by its area, and not by its contrast.
    weights = window[None] / jnp.sqrt(variance + _VARIANCE_FLOOR * mean_variance + 1e-10)
    first, second = jnp.fft.rfft2(weights * detail)
    spectrum = first.conj() * second
    magnitude = jnp.sqrt(spectrum.real**2 + spectrum.imag**2 + 1e-12)
    whitened = spectrum / (magnitude + jnp.exp(jnp.log(magnitude).mean()))
    correlation = jnp.fft.irfft2(whitened, window.shape)
    return correlation / jnp.sqrt((correlation**2).mean() + 1e-20)
