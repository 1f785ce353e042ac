"""Dense optical flow, coarse to fine.

The coarsest level is searched exhaustively. On every level, each pixel then adopts a neighbour's
flow where that matches better, and variational refinement adds sub-pixel precision.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxcam.ops.batching import map_over_batch
from jaxcam.ops.flow.matching import propagate_flow, search_integer_flow
from jaxcam.ops.flow.pyramid import Level
from jaxcam.ops.flow.refinement import refine_flow
from jaxcam.ops.pixels import to_grey
from jaxcam.ops.stencils import upsample_planes

_MIN_CELL_SIZE = 2
_MAX_COARSEST_SIDE = 64


class _LevelSettings(NamedTuple):
    propagation_distances: tuple[int, ...]
    smoothness: float
    warp_count: int
    sweep_count: int


# Finest level first. The last entry applies to all further levels, and always to the coarsest.
_LEVEL_SETTINGS = (
    _LevelSettings((3,), 1.3, 1, 8),
    _LevelSettings((2, 6), 0.55, 2, 12),
    _LevelSettings((2, 6), 0.6, 4, 20),
)


@partial(jax.jit, static_argnames="cell")
def optical_flow(
    a: Shaped[Array, "*batch h w c"], b: Shaped[Array, "*batch h w c"], *, cell: int = 4
) -> Float[Array, "*batch h w 2"]:
    """Estimates the flow from `a` to `b`, for motion up to about a tenth of the longer side.

    Args:
        a: The first image: uint8, uint16 or float in [0, 1]. Channels are averaged.
        b: The second image, of the same shape.
        cell: The resolution of the flow in pixels: 2, 4, 8, and so on. One vector is estimated
            for every `cell / 2` pixels along each axis, and the rest is interpolated.

    Returns:
        (x, y) displacements in pixels, such that `a[p]` corresponds to `b[p + flow[p]]`.
    """
    if a.shape != b.shape or a.ndim < 3:
        raise ValueError(
            f"expected a and b of one shape [..., H, W, C], got {a.shape} and {b.shape}"
        )
    if cell < _MIN_CELL_SIZE or cell & (cell - 1):
        raise ValueError(f"cell must be a power of two, at least {_MIN_CELL_SIZE}, got {cell}")
    estimate = partial(_estimate_pair_flow, finest_index=cell.bit_length() - 2)
    return map_over_batch(estimate, (a, b), (3, 3))


def _estimate_pair_flow(a: Array, b: Array, finest_index: int) -> Float[Array, "h w 2"]:
    levels = [Level(to_grey(a), to_grey(b), density=1)]
    while (side := max(levels[-1].a.shape)) > _MAX_COARSEST_SIDE:
        is_sampled = len(levels) >= finest_index or side <= 2 * _MAX_COARSEST_SIDE
        levels.append(levels[-1].build_coarser_level(density=2 if is_sampled else 1))
    finest_index = min(finest_index, len(levels) - 1)

    flow = search_integer_flow(levels[-1])
    for index, level in reversed(list(enumerate(levels[finest_index:]))):
        settings = _LEVEL_SETTINGS[-1]
        if level is not levels[-1]:
            flow = upsample_planes(2 * flow, 2, level.a.shape)
            settings = _LEVEL_SETTINGS[min(index, len(_LEVEL_SETTINGS) - 1)]
        flow = propagate_flow(level, flow, settings.propagation_distances)
        flow = refine_flow(
            level, flow, settings.smoothness, settings.warp_count, settings.sweep_count
        )
    scale = 2**finest_index
    return jnp.moveaxis(upsample_planes(scale * flow, scale, a.shape[:2]), 0, -1)
