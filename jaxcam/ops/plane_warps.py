"""Warps of video planes and feature maps by a flow or a mesh, and upsampling of a coarse flow."""

import math
from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxcam.ops.batching import map_rows
from jaxcam.ops.fusion import materialize
from jaxcam.ops.pixels import quantize_pixels
from jaxcam.ops.platforms import dispatch_by_platform
from jaxcam.ops.sampling import sample_planes
from jaxcam.ops.stencils import upsample_planes
from jaxcam.ops.taps import Method
from jaxcam.ops.warps import interpolate_mesh, warp_by_flow


def upsample_to_plane(
    fields: Float[Array, "n c rows columns"],
    cell: int,
    spacing_xy: tuple[int, int],
    shape: tuple[int, ...],
) -> Float[Array, "n c height width"]:
    """Interpolates `fields`, which have a value every `cell` pixels, at the samples of a plane.

    The plane has the (height, width) `shape`, and a sample every `spacing_xy` pixels.
    """
    divisor = math.gcd(cell, *spacing_xy)
    stride_x, stride_y = (step // divisor for step in spacing_xy)
    coarse = materialize(fields.reshape(-1, *fields.shape[2:]))
    dense = upsample_planes(coarse, cell // divisor, (shape[0] * stride_y, shape[1] * stride_x))
    return dense[:, ::stride_y, ::stride_x].reshape(*fields.shape[:2], *shape)


def warp_features_by_flow(
    features: Float[Array, "*batch h w c"],
    flow_xy: Float[Array, "*batch h w 2"],
    method: Method = "bilinear",
) -> Float[Array, "*batch h w c"]:
    """`warp_by_flow` for intermediate values of a larger program.

    A CPU stores the operands and the result, which it would otherwise recompute for each tap.
    """
    return materialize(warp_by_flow(*materialize((features, flow_xy)), method=method))


def warp_planes_by_flow(
    planes: Shaped[Array, "n frames c h w"], flow_xy: Float[Array, "n frames 2 h w"], method: Method
) -> Float[Array, "n frames c h w"]:
    """`warp_by_flow` with channels first and a repeated edge. The result is not rounded."""
    interleaved = partial(_warp_interleaved, method=method)
    if jnp.issubdtype(planes.dtype, jnp.floating):
        return interleaved(planes, flow_xy)
    # In the interpolator on a GPU, interleaving has the least memory traffic up to cubic. With
    # Lanczos, XLA stores all 36 interleaved taps, and packing has the least.
    packed = partial(_warp_packed, method=method)
    default = packed if method == "lanczos" else interleaved
    return dispatch_by_platform(planes, flow_xy, cpu=packed, default=default)


def _warp_interleaved(planes: Array, flow_xy: Array, method: Method) -> Array:
    image, flow_xy = (jnp.moveaxis(x, 2, -1).astype(jnp.float32) for x in (planes, flow_xy))
    return jnp.moveaxis(warp_features_by_flow(image, flow_xy, method), -1, 2)


def _warp_packed(planes: Array, flow_xy: Array, method: Method) -> Array:
    def warp_example(planes: Array, flow_xy: Array) -> Array:
        x, y = (
            lax.broadcasted_iota(jnp.float32, planes.shape, 3 - axis) + flow_xy[:, axis, None]
            for axis in (0, 1)
        )
        flat_planes, x, y = (array.reshape(-1, *planes.shape[2:]) for array in (planes, x, y))
        return materialize(sample_planes(flat_planes, x, y, method)).reshape(planes.shape)

    return map_rows(warp_example, planes, flow_xy)


def warp_planes_by_mesh(
    planes: Shaped[Array, "frames planes h w"],
    source_xy: Float[Array, "frames rows columns 2"],
    *,
    step: int,
    method: Method,
    white: float | None = None,
    shape: tuple[int, int] | None = None,
) -> Shaped[Array, "frames planes height width"]:
    """`warp_by_mesh` with channels first and a repeated edge. Integers saturate at `white`.

    `shape` is the result's (height, width), by default that of `planes`.
    As for `sample_planes`, shard the frames with `shard_map` or `vmap`, not along this batch axis.
    """
    (frame_count, plane_count), (height, width) = planes.shape[:2], shape or planes.shape[2:]
    x, y = (
        jnp.repeat(bands, plane_count, axis=0) for bands in interpolate_mesh(source_xy, step, width)
    )
    warped = sample_planes(planes.reshape(-1, *planes.shape[2:]), x, y, method)
    # Fused with the reshape, the loop's index arithmetic would be a third slower.
    bands = materialize(quantize_pixels(warped, planes.dtype, white=white))
    return bands.reshape(frame_count, plane_count, -1, width)[:, :, :height]
