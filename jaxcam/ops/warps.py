"""Whole-image warps by a flow, a homography or a mesh. Each takes `remap`'s options."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from jaxcam.ops.batching import map_over_batch
from jaxcam.ops.sampling import sample_image
from jaxcam.ops.taps import Border, Method


@partial(jax.jit, static_argnames=("method", "border"))
def warp_by_flow(
    image: Shaped[Array, "*batch h w c"],
    flow_xy: Float[Array, "*batch h w 2"],
    *,
    method: Method = "bilinear",
    border: Border = "edge",
) -> Shaped[Array, "*batch h w c"]:
    """Warps backward: pixel p of the result is `image[p + flow_xy[p]]`.

    Args:
        image: One image or a batch. The result has its dtype.
        flow_xy: Displacements in pixels. `optical_flow(a, b)` warps `b` onto `a`.
        method: The interpolation method, as for `remap`.
        border: The border mode, as for `remap`.
    """
    _check_shapes(image, flow_xy, (*image.shape[-3:-1], 2), "flow")

    def warp_image(image: Array, flow_xy: Array) -> Array:
        y, x = jnp.indices(image.shape[:2], jnp.float32)
        return sample_image(image, x + flow_xy[..., 0], y + flow_xy[..., 1], method, border)

    return map_over_batch(warp_image, (image, flow_xy), (3, 3))


@partial(jax.jit, static_argnames=("shape", "method", "border"))
def warp_by_homography(
    image: Shaped[Array, "*batch h w c"],
    dst_from_src: Float[Array, "*batch 3 3"],
    *,
    shape: tuple[int, int] | None = None,
    method: Method = "bilinear",
    border: Border = "edge",
) -> Shaped[Array, "*batch height width c"]:
    """Applies a projective transform, like `cv2.warpPerspective`.

    Args:
        image: One image or a batch. The result has its dtype.
        dst_from_src: Maps pixel coordinates of `image` to those of the result. Any scale.
        shape: The (height, width) of the result; by default that of `image`.
        method: The interpolation method, as for `remap`.
        border: The border mode, as for `remap`.
    """
    _check_shapes(image, dst_from_src, (3, 3), "matrix")

    def warp_image(image: Array, dst_from_src: Array) -> Array:
        matrix = dst_from_src.astype(jnp.float32)
        columns = (matrix / lax.stop_gradient(jnp.abs(matrix).max())).T
        # The adjugate is the inverse up to scale, without a matmul that a GPU would round.
        src_from_dst = jnp.cross(jnp.roll(columns, -1, axis=0), jnp.roll(columns, 1, axis=0))
        y, x = jnp.indices(shape or image.shape[:2], jnp.float32)
        u, v, w = (
            row[0] * x + (row[1] * y + row[2]) for row in lax.optimization_barrier(src_from_dst)
        )
        # A point on the horizon reads the border, and has a finite gradient.
        is_finite = w != 0
        scale = 1 / jnp.where(is_finite, w, 1)
        return sample_image(
            image, jnp.where(is_finite, u * scale, jnp.nan), v * scale, method, border
        )

    return map_over_batch(warp_image, (image, dst_from_src), (3, 2))


@partial(jax.jit, static_argnames=("step", "method", "border"))
def warp_by_mesh(
    image: Shaped[Array, "*batch h w c"],
    source_xy: Float[Array, "*batch rows columns 2"],
    *,
    step: int,
    method: Method = "bilinear",
    border: Border = "edge",
) -> Shaped[Array, "*batch h w c"]:
    """Warps backward by a mesh of source positions, interpolated bilinearly between its nodes.

    Args:
        image: One image or a batch. The result has its dtype.
        source_xy: Node (i, j) is the source position of the output pixel at x = j * step and
            y = i * step. There are `mesh_nodes(size, step)` nodes along each axis.
        step: The spacing of the nodes in pixels.
        method: The interpolation method, as for `remap`.
        border: The border mode, as for `remap`.
    """
    _check_shapes(
        image, source_xy, (*(mesh_nodes(size, step) for size in image.shape[-3:-1]), 2), "mesh"
    )

    def warp_image(image: Array, source_xy: Array) -> Array:
        height, width, _ = image.shape
        x, y = (
            bands.reshape(-1, width)[:height] for bands in interpolate_mesh(source_xy, step, width)
        )
        return sample_image(image, x, y, method, border)

    return map_over_batch(warp_image, (image, source_xy), (3, 3))


def mesh_nodes(size: int, step: int) -> int:
    """Returns the number of nodes, `step` pixels apart from pixel 0, that enclose `size` pixels."""
    return -(-size // step) + 1


def interpolate_mesh(
    source_xy: Float[Array, "*batch rows columns 2"], step: int, width: int
) -> list[Float[Array, "*batch rows-1 step width"]]:
    """Returns the source x and y of the first `width` pixels of each row, in bands of `step` rows.

    Only the nodes' rows are stored. The vertical interpolation fuses into the consumer.
    """
    *batch, _, columns, _ = source_xy.shape
    column_weights = np.maximum(
        1 - np.abs(np.arange(width) / step - np.arange(columns)[:, None]), 0
    )
    row_fractions = (jnp.arange(step, dtype=jnp.float32) / step).reshape(
        *[1] * len(batch), 1, step, 1
    )

    def interpolate_nodes(nodes: Array) -> Array:
        rows = jnp.einsum(
            "...c,cw->...w", nodes, column_weights.astype(np.float32), precision="highest"
        )
        return rows[..., :-1, None, :] + jnp.diff(rows, axis=-2)[..., None, :] * row_fractions

    return [interpolate_nodes(source_xy[..., axis].astype(jnp.float32)) for axis in (0, 1)]


def _check_shapes(image: Array, motion: Array, shape: tuple[int, ...], name: str) -> None:
    if image.ndim < 3 or motion.shape[-len(shape) :] != shape:
        raise ValueError(
            f"expected an image [..., H, W, C] and a {name} that ends in {shape}, "
            f"got {image.shape} and {motion.shape}"
        )
