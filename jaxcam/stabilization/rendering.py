"""Runs the rendering step on a stream of frames and their warps."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Shaped

from jaxcam.geometry import fields
from jaxcam.io.video.clip import PlaneGeometry
from jaxcam.ops.sampling import select_plane_method
from jaxcam.ops.warps import mesh_nodes
from jaxcam.runtime.executor import BatchedStep, Executor
from jaxcam.stabilization import steps
from jaxcam.stabilization.config import CHUNK_FRAMES
from jaxcam.stabilization.framing import FramedWarp
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.planner import Warp
from jaxcam.stabilization.refinement import RefinedWarp

PaddedPlanes = Sequence[Shaped[np.ndarray | jax.Array, "1 h w"]]

_MIN_MESH_CELLS = 32
# In pixels. A CPU renders small frames faster one at a time, and this fills its pixel budget.
_MIN_FRAME_COST = 2**19
# The field that equals uv, so that a crop is a multiple of it.
_NODES_UV, _COEFFICIENTS_FROM_NODES = fields.build_quadrature()
_IDENTITY_FIELD = _COEFFICIENTS_FROM_NODES @ _NODES_UV


class RenderSettings:
    """The plane groups and static arguments of a step that renders frames of `layout`."""

    def __init__(self, layout: FrameLayout) -> None:
        self._layout, self.mesh_step = layout, select_mesh_step(layout)
        planes = zip(layout.planes, layout.padded_shapes, strict=True)
        groups = [(key, len(list(members))) for key, members in groupby(planes)]
        self.groups = [key for key, _ in groups]
        self._group_sizes = [size for _, size in groups]
        self.static: dict[str, Any] = {
            "methods": tuple(
                select_plane_method(spacing, "cubic") for (spacing, _), _ in self.groups
            ),
            "mesh_step": self.mesh_step,
            "white": layout.white if layout.dtype.kind == "u" else None,
        }

    def group_planes(self, planes: Iterable[Any]) -> steps.PlaneGroups:
        iterator = iter(planes)
        return tuple(tuple(islice(iterator, size)) for size in self._group_sizes)

    def build_bases(self, grid_shape: tuple[int, int]) -> list[steps.MeshBasis]:
        """Returns the `bases` of `steps.render_frames`, for residuals of `grid_shape`."""
        return [self._build_basis(*group, grid_shape) for group in self.groups]

    def _build_basis(
        self, geometry: PlaneGeometry, shape: tuple[int, int], grid_shape: tuple[int, int]
    ) -> steps.MeshBasis:
        (spacing_xy, origin_xy), size = geometry, np.array(self._layout.size)

        def build_axis(axis: int) -> Float[np.ndarray, "nodes degrees+cells"]:
            node_count = mesh_nodes(shape[1 - axis], self.mesh_step)
            pixels = np.arange(node_count) * self.mesh_step * spacing_xy[axis] + origin_xy[axis]
            fraction, cell_count = (pixels + 0.5) / size[axis], grid_shape[1 - axis]
            cells = np.clip(fraction * cell_count - 0.5, 0, cell_count - 1)
            linear_weights = np.maximum(1 - np.abs(cells[:, None] - np.arange(cell_count)), 0)
            return np.hstack([fields.evaluate_polynomials(2 * fraction - 1), linear_weights])

        arrays = build_axis(1), build_axis(0), size / 2 / spacing_xy
        return steps.MeshBasis(*(array[None].astype(np.float32) for array in arrays))


class Renderer:
    """Warps frames of one `layout`, by warps whose residuals have `grid_shape`."""

    def __init__(
        self, executor: Executor, layout: FrameLayout, grid_shape: tuple[int, int]
    ) -> None:
        self._layout, self._grid_shape = layout, grid_shape
        self._settings = RenderSettings(layout)
        self._bases = executor.upload_arrays(self._settings.build_bases(grid_shape))
        batch_size = compute_render_batch_size(executor, math.prod(layout.bucket_shape))
        self._step = executor.bind_step(
            steps.render_frames, batch_size=batch_size, **self._settings.static
        )

    def precompile_step(self) -> None:
        residual: Any = jax.ShapeDtypeStruct((1, CHUNK_FRAMES, *self._grid_shape, 2), np.float32)
        warp = RefinedWarp(Warp(1.0, np.zeros_like(_IDENTITY_FIELD), 0), residual, 0)
        self._step.precompile(*self._build_item(self._layout.describe_planes(), warp))

    def render_frames[Context](
        self, entries: Iterable[tuple[Context, PaddedPlanes, FramedWarp]], *, to_host: bool
    ) -> Iterator[tuple[Context, PaddedPlanes]]:
        """Yields each entry's context and warped planes, as NumPy arrays if `to_host`."""
        items = (
            (context, self._build_item(planes, warp.refined)) for context, planes, warp in entries
        )
        return read_planes(self._step, items, to_host=to_host)

    def _build_item(self, planes: Iterable[Any], warp: RefinedWarp) -> tuple:
        return self._settings.group_planes(planes), build_frame_warp(warp), self._bases


def select_mesh_step(layout: FrameLayout) -> int:
    """Returns the spacing of a mesh's nodes, in samples of its plane."""
    return 1 << max((min(layout.bucket_shape) // _MIN_MESH_CELLS).bit_length() - 1, 0)


def compute_render_batch_size(executor: Executor, pixel_count: int) -> int:
    return executor.compute_batch_size(max(pixel_count, _MIN_FRAME_COST))


def build_frame_warp(warp: RefinedWarp) -> steps.FrameWarp:
    field_uv = warp.planned.field_uv + (warp.planned.crop - 1) * _IDENTITY_FIELD
    coefficients_uv = np.zeros((1, *[fields.AXIS_DEGREE + 1] * 2, 2), np.float32)
    coefficients_uv[0, *fields.DEGREES_UV.T[::-1]] = field_uv
    index = np.array([warp.chunk_index], np.int32)
    return steps.FrameWarp(coefficients_uv, warp.chunk_residual_uv, index)


def read_planes[Context](
    step: BatchedStep, items: Iterable[tuple[Context, tuple]], *, to_host: bool
) -> Iterator[tuple[Context, PaddedPlanes]]:
    """Runs a `step` that returns plane groups, and yields each context with its planes."""
    results = step.map_items(items)
    for context, groups in step.read_results(results) if to_host else results:
        yield context, [plane for group in groups for plane in group]
