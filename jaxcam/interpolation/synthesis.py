"""Synthesizes a frame from the pixels of a frame pair, at their own resolution and bit depth."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from jaxcam.interpolation.pairs import map_over_pair
from jaxcam.interpolation.planes import FrameLayout, PlaneGroup
from jaxcam.ops.byte_images import update_if_any
from jaxcam.ops.plane_warps import upsample_to_plane, warp_planes_by_flow
from jaxcam.ops.sampling import select_plane_method
from jaxcam.ops.taps import Method

PlanarPairs = tuple[Shaped[Array, "n 2 _channels _h _w"], ...]

# A sample is excluded if a quarter of it is overlay, which also covers antialiased outlines.
_OVERLAY_COVERAGE_GAIN = 4
# Added to the opacity, so that a transparent region keeps its colours.
_MIN_OPACITY = 2**-9


class SynthesisParameters(NamedTuple):
    """The network's output, on a grid of cells that is coarser than the frames."""

    offsets_xy: Float[Array, "n 2 rows columns 2"]
    """From each output cell to the corresponding point of each source frame, in cells."""
    weights: Float[Array, "n 2 rows columns 1"]
    """Of the two warped frames. The remainder weights their unwarped blend, for static overlays."""
    luma_residual: Float[Array, "n 2*rows 2*columns 1"] | None = None
    """Applies only to frames with two pixels to a cell."""


def synthesize_planes(
    parameters: SynthesisParameters,
    pairs: PlanarPairs,
    t: Float[Array, "n"],
    *,
    layout: FrameLayout,
    cell: int,
    method: Method,
    overlay_mask: Bool[Array, "n h w"] | None = None,
) -> tuple[Float[Array, "n _channels _h _w"], ...]:
    """Returns the frame at `t` as unclipped float32. A cell of `parameters` is `cell` pixels.

    Pixels in `overlay_mask` are neither replaced by moving ones nor moved themselves.
    """
    alpha = _find_alpha(pairs, layout)

    def synthesize_group(pair: Array, group: PlaneGroup) -> Array:
        step_x, step_y = group.spacing_xy
        units = np.float32([[[[[cell / step_x, cell / step_y]]]]])
        coarse = jnp.concatenate([units * parameters.offsets_xy, parameters.weights], axis=-1)
        dense = map_over_pair(
            lambda x: upsample_to_plane(x, cell, group.spacing_xy, pair.shape[3:]),
            jnp.moveaxis(coarse, -1, 2),
        )
        offsets_xy, weights = dense[:, :, :2], dense[:, :, 2:]
        if overlay_mask is not None:
            mask = overlay_mask[:, ::step_y, ::step_x]
            weights = update_if_any(mask, lambda x: _exclude_overlay(x, offsets_xy, mask), weights)

        def blend_warped(pair: Array) -> Array:
            group_method = select_plane_method(group.spacing_xy, method)
            warped = warp_planes_by_flow(pair, offsets_xy, group_method)
            blend = blend_linearly(pair[:, 0], pair[:, 1], t)
            return blend + sum(weights[:, i] * (warped[:, i] - blend) for i in (0, 1))

        if alpha is None or group.channels == "a":
            planes = blend_warped(pair)
        else:
            opacity = alpha[..., ::step_y, ::step_x] / layout.white_level
            planes = _blend_premultiplied(blend_warped, pair, opacity, group.channels)
        gains = layout.white_level * np.float32([name in "rgby" for name in group.channels])
        if parameters.luma_residual is None or cell != 2 or not gains.any():
            return planes
        residual = parameters.luma_residual[:, None, : pair.shape[3], : pair.shape[4], 0]
        if overlay_mask is not None:
            residual = jnp.where(overlay_mask[:, None], 0, residual)
        return planes + gains.reshape(1, -1, 1, 1) * residual

    return tuple(map(synthesize_group, pairs, layout.groups))


def blend_linearly(
    a: Shaped[Array, "n c h w"], b: Shaped[Array, "n c h w"], t: Float[Array, "n"]
) -> Float[Array, "n c h w"]:
    """Cross-fades from `a` at t=0 to `b` at t=1. Later times give `b`."""
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return a + jnp.clip(t, 0, 1).reshape(-1, 1, 1, 1) * (b - a)


def _exclude_overlay(
    weights: Float[Array, "n 2 1 h w"],
    offsets_xy: Float[Array, "n 2 2 h w"],
    mask: Bool[Array, "n h w"],
) -> Float[Array, "n 2 1 h w"]:
    """Moves the weight of a sample that touches the overlay to the other frame's, if that does not.

    Any remainder goes to the unwarped blend, as does all weight on the overlay itself.
    """
    mask = mask[:, None, None]
    planes = jnp.broadcast_to(mask, weights.shape).astype(jnp.uint8)
    coverage = warp_planes_by_flow(planes, offsets_xy, "bilinear")
    visibility = jnp.maximum(1 - _OVERLAY_COVERAGE_GAIN * coverage, 0)
    return jnp.where(mask, 0, visibility * (weights + ((1 - visibility) * weights)[:, ::-1]))


def _find_alpha(pairs: PlanarPairs, layout: FrameLayout) -> Shaped[Array, "n 2 1 h w"] | None:
    """Alpha is always the last plane."""
    return pairs[-1][:, :, -1:] if layout.groups[-1].channels.endswith("a") else None


def _blend_premultiplied(
    blend: Callable[[Array], Array],
    pair: Shaped[Array, "n 2 c h w"],
    opacity: Float[Array, "n 2 1 h w"],
    channels: str,
) -> Float[Array, "n c h w"]:
    """Weights colours by `opacity`, so that those of transparent pixels leave no fringe."""
    color_count, opacity = len(channels.rstrip("a")), opacity + _MIN_OPACITY
    planes = [opacity * pair[:, :, :color_count], opacity, pair[:, :, color_count:]]
    colors, total, alpha = jnp.split(
        blend(jnp.concatenate(planes, axis=2)), [color_count, color_count + 1], axis=1
    )
    # A resampling kernel's negative lobes make both sums negative beside an opaque region.
    total = jnp.where(abs(total) < _MIN_OPACITY / 2, _MIN_OPACITY, total)
    return jnp.concatenate([colors / total, alpha], axis=1)
