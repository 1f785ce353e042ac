"""The device steps of interpolation: pure functions `step(params, *item, **static)` of a batch.

The guided network streams through `encode_frames` (once a source frame), `estimate_flows` and
`analyze_window` (once a pair) and `interpolate_frames` (for each group of output times).
`interpolate_arrays` is those four in one program. The paper's network streams through
`unpack_rgb`, `predict_frames` and `pack_rgb`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxcam.interpolation.analysis import (
    FrameEncoding,
    Neighbours,
    PairAnalysis,
    analyze_pair,
    estimate_flow_pyramid,
    select_outer_flows,
)
from jaxcam.interpolation.config import QUALITY_PRESETS, ModelConfig, NetworkDtype, Quality
from jaxcam.interpolation.flows import FlowPyramid
from jaxcam.interpolation.model import build_model
from jaxcam.interpolation.pairs import stack_pair
from jaxcam.interpolation.paths import Gaps
from jaxcam.interpolation.planes import FrameLayout, PlanarFrames, convert_to_rgb, replace_colors
from jaxcam.interpolation.synthesis import blend_linearly
from jaxcam.interpolation.tiling import apply_in_tiles
from jaxcam.ops.grids import FeatureMap

Params = dict[str, Any]

# Costs of a pixel that a network sees, relative to a pixel that is only warped.
_GUIDED_PIXEL_COST = 3
_PAPER_PIXEL_COST = 16


def estimate_frame_cost(config: ModelConfig, quality: Quality, height: int, width: int) -> int:
    """Returns what one output frame counts for in the executor's pixel budget."""
    if config.kind != "guided":
        return _PAPER_PIXEL_COST * height * width
    factor = QUALITY_PRESETS[quality].compute_downscale_factor(height, width)
    return height * width + _GUIDED_PIXEL_COST * height * width // factor**2


def encode_frames(
    params: Params,
    frames: PlanarFrames,
    *,
    config: ModelConfig,
    dtype: NetworkDtype,
    layout: FrameLayout,
    quality: Quality,
) -> FrameEncoding:
    network: Any = build_model(config, dtype)
    factor = QUALITY_PRESETS[quality].compute_downscale_factor(*frames[0].shape[2:])
    return network.apply(params, frames, layout, factor, method="encode_frames")


def estimate_flows(
    _params: None, encoding_a: FrameEncoding, encoding_b: FrameEncoding, *, quality: Quality
) -> FlowPyramid:
    return estimate_flow_pyramid(stack_pair(encoding_a, encoding_b), quality)


def analyze_window(
    _params: None,
    frames: tuple[PlanarFrames, ...],
    pyramids: tuple[FlowPyramid, ...],
    gaps: Gaps,
    *,
    layout: FrameLayout,
    quality: Quality,
) -> PairAnalysis:
    """Analyzes the middle pair of four consecutive `frames`, given the three pairs' `pyramids`."""
    (before, a, b, after), (previous, pyramid, following) = frames, pyramids
    factor = QUALITY_PRESETS[quality].compute_downscale_factor(*a[0].shape[2:])
    outer_flows = select_outer_flows(previous, following)
    neighbours = Neighbours(stack_pair(before, after), outer_flows, gaps)
    return analyze_pair(stack_pair(a, b), pyramid, neighbours, layout, factor)


def interpolate_frames(
    params: Params,
    a: tuple[PlanarFrames, FrameEncoding],
    b: tuple[PlanarFrames, FrameEncoding],
    pyramid: FlowPyramid,
    analysis: PairAnalysis,
    times: Float[Array, "n times"],
    *,
    config: ModelConfig,
    dtype: NetworkDtype,
    layout: FrameLayout,
    quality: Quality,
) -> tuple[Shaped[Array, "n times _channels _h _w"], ...]:
    """Returns each pair's frames at `times`, where `a` is at 0 and `b` is at 1."""
    network: Any = build_model(config, dtype)
    pairs, encodings = stack_pair(a, b)

    def synthesize_at(t: Float[Array, "n"]) -> PlanarFrames:
        inputs = pairs, encodings, pyramid, analysis, t, layout, quality
        return network.apply(params, *inputs, method="synthesize_frames")

    if times.shape[1] == 1:
        # Under `vmap`, the network would be traced a second time.
        return tuple(group[:, None] for group in synthesize_at(times[:, 0]))
    return jax.vmap(synthesize_at, in_axes=1, out_axes=1)(times)


def interpolate_arrays(
    params: Params,
    a: Shaped[Array, "n h w c"],
    b: Shaped[Array, "n h w c"],
    t: Float[Array, "n"],
    neighbours: dict[str, Array] | None = None,
    *,
    config: ModelConfig,
    dtype: NetworkDtype,
    quality: Quality,
) -> Shaped[Array, "n h w c"]:
    """`neighbours` holds any of the network's `before`, `after`, `before_t` and `after_t`."""
    network: Any = build_model(config, dtype)
    return network.apply(params, a, b, t, quality, **neighbours or {})


def unpack_rgb(_params: None, frames: PlanarFrames, *, layout: FrameLayout) -> FeatureMap:
    return convert_to_rgb(frames, layout)


def predict_frames(
    params: Params, a: FeatureMap, b: FeatureMap, *, config: ModelConfig, dtype: NetworkDtype
) -> FeatureMap:
    """Returns the paper network's RGB frame: the midpoint or, if it extrapolates, the next one."""
    frames = apply_in_tiles(partial(build_model(config, dtype).apply, params), a, b)
    return jnp.where((a == b).all(axis=(1, 2, 3), keepdims=True), a, frames)


def pack_rgb(
    _params: None,
    rgb: FeatureMap,
    a: PlanarFrames,
    b: PlanarFrames,
    t: Float[Array, "n"],
    *,
    layout: FrameLayout,
) -> PlanarFrames:
    """Converts `rgb` to `layout`. The paper's network has no alpha, so that is cross-faded."""
    blends = tuple(blend_linearly(*groups, t) for groups in zip(a, b, strict=True))
    return replace_colors(blends, rgb, layout, a[0].dtype)
