"""Resamples frames to another size or projection, by meshes of source positions."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxcam.geometry import fields
from jaxcam.io.video.clip import PlaneGeometry
from jaxcam.ops.warps import mesh_nodes
from jaxcam.runtime.executor import Executor
from jaxcam.stabilization import steps
from jaxcam.stabilization.framing import FramedWarp
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.options import StabilizationOptions
from jaxcam.stabilization.rendering import (
    PaddedPlanes,
    Renderer,
    RenderSettings,
    build_frame_warp,
    compute_render_batch_size,
    read_planes,
)

NodeGrid = Float[np.ndarray, "rows columns 2"]

# Source pixels between samples, up to which cubic interpolation has no visible aliasing.
_MAX_SAMPLE_SPACING = 1.2


def select_supersampling(source_pixels_per_pixel: float) -> int:
    """Returns the number of samples along each side of an output pixel."""
    return math.ceil(source_pixels_per_pixel / _MAX_SAMPLE_SPACING)


class MeshRenderer:
    """Renders frames of `source` as `output`. `nodes_uv` has each mesh's nodes in the output."""

    def __init__(
        self, executor: Executor, source: FrameLayout, output: FrameLayout, supersampling: int = 1
    ) -> None:
        self._source, self._settings = source, RenderSettings(output)
        geometries, shapes = zip(*self._settings.groups, strict=True)
        self.nodes_uv = [
            self._build_nodes(output, *group, supersampling) for group in self._settings.groups
        ]
        self._axes = executor.upload_arrays([self._build_axes(x) for x in geometries])
        pixel_count = max(
            math.prod(source.bucket_shape), math.prod(output.bucket_shape) * supersampling**2
        )
        self.batch_size = compute_render_batch_size(executor, pixel_count)
        self._step = executor.bind_step(
            steps.resample_frames,
            batch_size=self.batch_size,
            shapes=shapes,
            supersampling=supersampling,
            **self._settings.static,
        )

    def precompile_step(self) -> None:
        meshes = [jax.ShapeDtypeStruct((1, *uv.shape), np.float32) for uv in self.nodes_uv]
        self._step.precompile(*self._build_item(self._source.describe_planes(), meshes))

    def render_frames[Context](
        self, entries: Iterable[tuple[Context, PaddedPlanes, Sequence[Any]]], *, to_host: bool
    ) -> Iterator[tuple[Context, PaddedPlanes]]:
        """Takes a context, planes, and the source's uv at `nodes_uv` with a batch axis."""
        items = ((context, self._build_item(*arguments)) for context, *arguments in entries)
        return read_planes(self._step, items, to_host=to_host)

    def _build_item(self, planes: Iterable[Any], meshes_uv: Iterable[Any]) -> tuple:
        return self._settings.group_planes(planes), tuple(meshes_uv), self._axes

    def _build_nodes(
        self,
        output: FrameLayout,
        geometry: PlaneGeometry,
        shape: tuple[int, int],
        supersampling: int,
    ) -> NodeGrid:
        step, (spacing_xy, origin_xy) = self._settings.mesh_step, geometry
        samples_xy = build_mesh_nodes(shape, step) + (1 / supersampling - 1) / 2
        return convert_to_uv(samples_xy * spacing_xy + origin_xy, output.size)

    def _build_axes(self, geometry: PlaneGeometry) -> steps.PlaneAxes:
        (spacing_xy, origin_xy), size = geometry, np.array(self._source.size)
        arrays = ((size - 1) / 2 - origin_xy) / spacing_xy, size / 2 / spacing_xy
        return steps.PlaneAxes(*(array[None].astype(np.float32) for array in arrays))


class ViewRenderer:
    """Renders the views of frames of `source` as `output`, which keeps `crop` of them at most."""

    def __init__(
        self, executor: Executor, source: FrameLayout, output: FrameLayout, crop: float
    ) -> None:
        scale_y = crop * min(np.divide(source.display_size, output.display_size))
        scale_x = scale_y * output.pixel_aspect / source.pixel_aspect
        supersampling = select_supersampling(max(scale_x, scale_y))
        self._executor, self._renderer = (
            executor,
            MeshRenderer(executor, source, output, supersampling),
        )

    def precompile_step(self) -> None:
        self._renderer.precompile_step()

    def render_frames[Context](
        self, entries: Iterable[tuple[Context, PaddedPlanes, FramedWarp]], *, to_host: bool
    ) -> Iterator[tuple[Context, PaddedPlanes]]:
        """Yields each entry's context and warped planes, as NumPy arrays if `to_host`."""
        renderer = self._renderer
        step = self._executor.bind_step(steps.map_to_source, batch_size=renderer.batch_size)
        build_item = MappingItemBuilder(self._executor, renderer.nodes_uv)
        meshes = step.map_items((entry[:2], build_item(entry[2])) for entry in entries)
        return renderer.render_frames(((*entry, uv) for entry, uv in meshes), to_host=to_host)


class MappingItemBuilder:
    """Builds the items of `steps.map_to_source` for the output's points `nodes_uv`."""

    def __init__(self, executor: Executor, nodes_uv: Sequence[NodeGrid]) -> None:
        self._executor, self._nodes_uv = executor, nodes_uv
        self._key: tuple = ()
        self._meshes_uv = None

    def __call__(self, warp: FramedWarp) -> tuple:
        # The view changes only with the roll or the crop, so most frames reuse the last upload.
        if (key := (warp.view, warp.refined.planned.crop)) != self._key:
            meshes_uv = [warp.map_points(uv)[None].astype(np.float32) for uv in self._nodes_uv]
            self._key, self._meshes_uv = key, self._executor.upload_arrays(meshes_uv)
        return build_frame_warp(warp.refined), self._meshes_uv


def create_renderer(
    executor: Executor,
    layout: FrameLayout,
    grid_shape: tuple[int, int],
    options: StabilizationOptions,
) -> Renderer | ViewRenderer:
    """Returns the renderer that `options` need for frames of `layout`, and starts compiling it."""
    renderer = (
        ViewRenderer(executor, layout, layout.resize_frame(options.size), options.crop or 1)
        if options.changes_view
        else Renderer(executor, layout, grid_shape)
    )
    renderer.precompile_step()
    return renderer


def build_mesh_nodes(shape: tuple[int, int], step: int) -> NodeGrid:
    """Returns the (x, y) of the nodes, `step` pixels apart, that enclose an image of `shape`."""
    return fields.build_grid(*(step * np.arange(float(mesh_nodes(x, step))) for x in shape[::-1]))


def convert_to_uv(xy: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return (2 * xy + 1) / size - 1


def convert_to_pixels(uv: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return ((uv + 1) * size - 1) / 2
