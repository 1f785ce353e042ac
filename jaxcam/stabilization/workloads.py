"""The stabilizer's steps, for `jaxcam profile`. Together, the workloads cover all five."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcam.geometry import fields
from jaxcam.io.video.clip import FULL_PLANE
from jaxcam.ops.batching import map_rows
from jaxcam.ops.pixels import get_white_level
from jaxcam.profiling.workload import Size, Workload
from jaxcam.registry import load
from jaxcam.stabilization import steps
from jaxcam.stabilization.analysis import build_thumbnail_filter
from jaxcam.stabilization.config import CHUNK_FRAMES, TEMPORAL_RADIUS
from jaxcam.stabilization.grid import CellGrid
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.motion import create_motion_state
from jaxcam.stabilization.rendering import RenderSettings
from jaxcam.synthetic.textures import generate_fractal_noise

_FULL_HD = Size(1920, 1080)
_GRID_SHAPE = CellGrid.from_display_size(_FULL_HD).shape
_YUV420_PLANES = FULL_PLANE, *[((2, 2), (0.0, 0.5))] * 2


def build_network_workload(batch: int = 1, dtype: str = "float32") -> Workload:
    """The stabilizer's 3D CNN, for 16 frames of 40 x 23 cells per clip."""
    model, rng = load("stabilization"), np.random.default_rng(0)
    window_frames = CHUNK_FRAMES + 2 * TEMPORAL_RADIUS

    def refine_clip(params: dict[str, Any], cells: jax.Array, field_uv: jax.Array) -> jax.Array:
        window = steps.WarpWindow(
            crops=jnp.full((1, window_frames + 1), 0.9),
            field_uv=field_uv[None],
            is_valid=jnp.ones((1, window_frames), bool),
            gain=jnp.ones(1),
            offset_uv=jnp.zeros((1, CHUNK_FRAMES, *_GRID_SHAPE, 2)),
        )
        chunks: Any = jnp.split(cells, 3)
        return steps.refine_warps(params, chunks, window, config=model.config, dtype=dtype)[0]

    def refine_clips(params: dict[str, Any], *arrays: jax.Array) -> jax.Array:
        return _map_batch(partial(refine_clip, params), 5, *arrays)

    cells = rng.random((batch, 3, CHUNK_FRAMES, *_GRID_SHAPE, 6), np.float32)
    arguments = model.params, cells, _sample_shifts(batch, window_frames + 1, fields.TERM_COUNT)
    return Workload(refine_clips, arguments, batch * CHUNK_FRAMES, "frames", replicated=(0,))


def build_analysis_workload(
    batch: int = 1, size: Size = _FULL_HD, dtype: str = "uint8"
) -> Workload:
    """The stabilizer's thumbnails, flow and background fit, for 16 frames per clip."""
    layout, grid = _get_layout(size, dtype), CellGrid.from_display_size(size)
    resize = _repeat_rows(build_thumbnail_filter(layout, grid), CHUNK_FRAMES + 1)

    def analyze_clip(lumas: jax.Array) -> Any:  # noqa: ANN401
        thumbnails = steps.create_thumbnails(None, lumas, resize)
        flow = steps.estimate_flow(None, thumbnails[:-1], thumbnails[1:], None)
        flows = [jax.tree.map(lambda x, i=index: x[i, None], flow) for index in range(CHUNK_FRAMES)]
        return steps.fit_motion(None, create_motion_state(*grid.shape), flows, None)[1]

    lumas = np.stack([_render_pan(layout, layout.bucket_shape, CHUNK_FRAMES + 1)] * batch)
    return Workload(partial(_map_batch, analyze_clip, 3), (lumas,), batch * CHUNK_FRAMES, "frames")


def build_rendering_workload(
    batch: int = 1, size: Size = _FULL_HD, dtype: str = "uint8"
) -> Workload:
    """The stabilizer's warp of 4:2:0 frames: cubic for luma, and bilinear for chroma."""
    layout = _get_layout(size, dtype)
    settings = RenderSettings(layout)
    bases = settings.build_bases(_GRID_SHAPE)

    def render_frame(coefficients_uv: jax.Array, residual_uv: jax.Array, *planes: jax.Array) -> Any:  # noqa: ANN401
        warp = steps.FrameWarp(
            coefficients_uv[None], residual_uv[None, None], np.zeros(1, np.int32)
        )
        groups = settings.group_planes(plane[None] for plane in planes)
        return steps.render_frames(None, groups, warp, bases, **settings.static)

    shifts = (
        _sample_shifts(batch, *[fields.AXIS_DEGREE + 1] * 2),
        _sample_shifts(batch, *_GRID_SHAPE),
    )
    planes = (_render_pan(layout, shape, batch) for shape in layout.padded_shapes)
    return Workload(partial(_map_batch, render_frame, 3), (*shifts, *planes), batch, "frames")


def _map_batch(function: Callable[..., Any], rank: int, *arrays: jax.Array) -> Any:  # noqa: ANN401
    """Maps `function`, whose first argument has `rank` axes, over a batch axis if there is one."""
    return map_rows(function, *arrays) if arrays[0].ndim > rank else function(*arrays)


def _get_layout(size: Size, dtype: str) -> FrameLayout:
    return FrameLayout(*size, _YUV420_PLANES, jnp.dtype(dtype), get_white_level(dtype))


def _sample_shifts(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, 1e-3, (*shape, 2)).astype(np.float32)


def _repeat_rows[Tree](tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda x: x.repeat(count, axis=0), tree)


def _render_pan(layout: FrameLayout, shape: tuple[int, int], frame_count: int) -> np.ndarray:
    """Returns planes of `shape` whose texture moves by one pixel a frame."""
    height, width = shape
    noise = generate_fractal_noise(np.random.default_rng(0), height, width + frame_count)
    texture = (np.clip(0.5 + 0.2 * noise, 0, 1) * layout.white).astype(layout.dtype)
    return np.stack([texture[:, index : index + width] for index in range(frame_count)])


WORKLOADS = {
    "stabilization": build_network_workload,
    "stabilization_analysis": build_analysis_workload,
    "stabilization_rendering": build_rendering_workload,
}
