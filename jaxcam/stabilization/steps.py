"""The stabilizer's device steps, in the order that they run. Every array has a leading batch axis.

`create_thumbnails`, `estimate_flow` and `render_frames` take one frame a row. `fit_motion` and
`refine_warps` take a chunk of `CHUNK_FRAMES` consecutive frames a row. Only the first and the last
step depend on the frame size, so clips of all sizes share the programs that are slow to compile.
For an output of another size or projection, `map_to_source` and `resample_frames` replace the last.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped, UInt8

from jaxcam.geometry import fields
from jaxcam.ops.batching import map_rows
from jaxcam.ops.grids import average_pool
from jaxcam.ops.pixels import quantize_pixels
from jaxcam.ops.plane_warps import warp_planes_by_mesh
from jaxcam.ops.resizing import AxisFilter, resize_plane
from jaxcam.ops.taps import Method
from jaxcam.stabilization.config import CHUNK_FRAMES, TEMPORAL_RADIUS, ModelConfig
from jaxcam.stabilization.features import (
    compute_flow_features,
    get_pixels_per_uv,
    interpolate_cells,
)
from jaxcam.stabilization.model import build_model
from jaxcam.stabilization.motion import (
    Cells,
    FittedMotion,
    GyroFlow,
    MotionState,
    PairFlow,
    estimate_pair_flow,
    fit_clip_motion,
    fit_keyframe_flow,
)

Thumbnails = UInt8[Array, "batch h w"]
PlaneGroups = tuple[tuple[Shaped[Array, "batch h w"], ...], ...]
"""A frame's planes, in groups that have the same subsampling and siting."""
Mesh = Float[Array, "batch _ _ 2"]

# A shot with a smaller margin has almost no shake, so the network's effect fades out.
_FULL_EFFECT_MARGIN = 0.01


class ThumbnailFilter(NamedTuple):
    rows: AxisFilter | None
    columns: AxisFilter | None
    levels: Float[Array | np.ndarray, "batch 2"]
    """The luma values of black and of white."""


class WarpWindow(NamedTuple):
    """The planned warps of a chunk and of `TEMPORAL_RADIUS` frames on either side."""

    crops: Float[Array | np.ndarray, "batch frames+1"]
    field_uv: Float[Array | np.ndarray, "batch frames+1 terms 2"]
    is_valid: Bool[Array | np.ndarray, "batch frames"]
    """Whether the network may read a frame's cells."""
    gain: Float[Array | np.ndarray, "batch"]
    offset_uv: Float[Array | np.ndarray, "batch chunk rows columns 2"]
    """Added to the network's output."""


class FrameWarp(NamedTuple):
    """A frame's backward displacement: a polynomial field plus a residual at cell centres."""

    coefficients_uv: Float[Array | np.ndarray, "batch degrees degrees 2"]
    """Indexed by the degree in v and the degree in u."""
    chunk_residual_uv: Float[Array, "batch chunk rows columns 2"]
    chunk_index: Int[Array | np.ndarray, "batch"]
    """The frame's index in `chunk_residual_uv`."""


class MeshBasis(NamedTuple):
    """At a plane's mesh nodes: the polynomials, followed by the cells' interpolation weights."""

    rows: Float[Array | np.ndarray, "batch node_rows degrees+rows"]
    columns: Float[Array | np.ndarray, "batch node_columns degrees+columns"]
    samples_per_uv: Float[Array | np.ndarray, "batch 2"]


class PlaneAxes(NamedTuple):
    """Converts uv to the samples of a plane."""

    centre_xy: Float[Array | np.ndarray, "batch 2"]
    samples_per_uv: Float[Array | np.ndarray, "batch 2"]


def create_thumbnails(
    _params: None, lumas: Shaped[Array, "batch h w"], resize: ThumbnailFilter
) -> Thumbnails:
    """Resizes `lumas`, which are padded to their bucket, and scales them to 8 bits."""
    black, white = jnp.asarray(resize.levels).T[:, :, None, None]
    resized = map_rows(resize_plane, lumas, resize.rows, resize.columns)
    return quantize_pixels((resized - black) * (255 / (white - black)), jnp.uint8)


def estimate_flow(
    _params: None,
    first: Thumbnails,
    second: Thumbnails,
    hint_xy: Float[Array, "batch 2 rows columns"] | None,
) -> PairFlow:
    """Returns the flow from `first` to `second`. `hint_xy` is a candidate, such as the gyro's."""
    return map_rows(estimate_pair_flow, first, second, hint_xy)


def fit_motion(
    _params: None, state: MotionState, flows: Sequence[PairFlow], gyro: GyroFlow | None
) -> tuple[MotionState, tuple[FittedMotion, Cells]]:
    """Fits the background in a chunk's `flows`, continuing from `state`. Rows are clips."""
    chunk = jax.tree.map(lambda *pairs: jnp.stack(pairs, axis=1), *flows)
    return map_rows(fit_clip_motion, state, chunk, gyro)


def fit_keyframe_motion(
    _params: None,
    flow: PairFlow,
    cells: Cells,
    chunk_index: Int[Array, "batch"],
    background_xy: Float[Array, "batch rows columns 2"],
) -> tuple[Float[Array, "batch terms 2"], Float[Array, "batch"]]:
    """Fits the `flow` to a keyframe, from the frame at `chunk_index` in a chunk's `cells`."""
    frame_cells = map_rows(lambda chunk, index: chunk[index], cells, chunk_index)
    return map_rows(fit_keyframe_flow, flow, frame_cells, background_xy)


def refine_warps(
    params: dict[str, Any],
    cells: tuple[Cells, Cells, Cells],
    window: WarpWindow,
    *,
    config: ModelConfig,
    dtype: str,
) -> Float[Array, "batch chunk rows columns 2"]:
    """Returns a chunk's residual warps in uv, from the network of `config` run in `dtype`.

    `cells` are those of the previous chunk, this chunk and the next chunk.
    """
    radius, (previous, current, following) = TEMPORAL_RADIUS, cells
    window_cells = jnp.concatenate([previous[:, -radius:], current, following[:, :radius]], axis=1)
    window_cells = jnp.where(window.is_valid[:, :, None, None, None], window_cells, 0)
    features = map_rows(compute_flow_features, window_cells, window.crops, window.field_uv)
    warp_px: Any = build_model(config, dtype).apply(params, features)
    crops = window.crops[:, radius : radius + CHUNK_FRAMES]
    scale = window.gain[:, None] * crops * jnp.minimum((1 - crops) / _FULL_EFFECT_MARGIN, 1)
    warp_uv = warp_px / get_pixels_per_uv(*current.shape[2:4])[None]
    return scale[:, :, None, None, None] * warp_uv + window.offset_uv


def render_frames(
    _params: None,
    groups: PlaneGroups,
    warp: FrameWarp,
    bases: Sequence[MeshBasis],
    *,
    methods: tuple[Method, ...],
    mesh_step: int,
    white: float | None,
) -> PlaneGroups:
    """Resamples every plane once by `warp`. Integers saturate at `white`.

    Each of `groups` has an entry in `bases` and `methods`. Nodes are `mesh_step` samples apart.
    """
    residual_uv = map_rows(lambda chunk, index: chunk[index], *warp[1:])
    degree_count, (rows, columns) = warp.coefficients_uv.shape[1], residual_uv.shape[1:3]
    # One block-diagonal matrix holds both parts, since both are separable.
    weights_uv = jnp.pad(warp.coefficients_uv, [(0, 0), (0, rows), (0, columns), (0, 0)])
    weights_uv += jnp.pad(residual_uv, [(0, 0), (degree_count, 0), (degree_count, 0), (0, 0)])

    def render_group(planes: Sequence[Array], basis: MeshBasis, method: Method) -> tuple:
        shift_uv = jnp.einsum(
            "bik,bklx,bjl->bijx", basis.rows, weights_uv, basis.columns, precision="highest"
        )
        nodes_xy = mesh_step * jnp.indices(shift_uv.shape[2:0:-1], jnp.float32).T
        source_xy = nodes_xy[None] + shift_uv * basis.samples_per_uv[:, None, None]
        warped = warp_planes_by_mesh(
            jnp.stack(planes, axis=1), source_xy, step=mesh_step, method=method, white=white
        )
        return jnp.unstack(warped, axis=1)

    return tuple(map(render_group, groups, bases, methods))


def map_to_source(_params: None, warp: FrameWarp, meshes_uv: Sequence[Mesh]) -> tuple[Mesh, ...]:
    """Returns the source's uv at arbitrary points of the frame that `render_frames` would give."""
    residual_uv = map_rows(lambda chunk, index: chunk[index], *warp[1:])

    def map_mesh(uv: Mesh) -> Mesh:
        powers = jnp.stack([uv**degree for degree in range(fields.AXIS_DEGREE + 1)], axis=-1)
        along_u, along_v = jnp.einsum(
            "bijap,pk->abijk", powers, fields.POLYNOMIALS_FROM_POWERS, precision="highest"
        )
        shift_uv = jnp.einsum(
            "bijk,bklx,bijl->bijx", along_v, warp.coefficients_uv, along_u, precision="highest"
        )
        return uv + shift_uv + interpolate_cells(residual_uv, np.arange(len(uv))[:, None, None], uv)

    return tuple(map(map_mesh, meshes_uv))


def resample_frames(
    _params: None,
    groups: PlaneGroups,
    meshes_uv: Sequence[Mesh],
    axes: Sequence[PlaneAxes],
    *,
    methods: tuple[Method, ...],
    shapes: tuple[tuple[int, int], ...],
    mesh_step: int,
    supersampling: int,
    white: float | None,
) -> PlaneGroups:
    """Resamples each of `groups` once, to its entry of `shapes`, by its mesh of source positions.

    An output sample is the mean of `supersampling` squared samples, to which the meshes refer.
    """

    def resample_group(
        planes: Sequence[Array], uv: Mesh, axes: PlaneAxes, method: Method, shape: tuple[int, int]
    ) -> tuple:
        warped = warp_planes_by_mesh(
            jnp.stack(planes, axis=1),
            uv * axes.samples_per_uv[:, None, None] + axes.centre_xy[:, None, None],
            step=mesh_step * supersampling,
            method=method,
            white=white,
            shape=(shape[0] * supersampling, shape[1] * supersampling),
        )
        if supersampling > 1:
            flat = warped.reshape(-1, *warped.shape[2:], 1).astype(jnp.float32)
            means = average_pool(flat, supersampling).reshape(*warped.shape[:2], *shape)
            warped = quantize_pixels(means, warped.dtype)
        return jnp.unstack(warped, axis=1)

    return tuple(map(resample_group, groups, meshes_uv, axes, methods, shapes))
