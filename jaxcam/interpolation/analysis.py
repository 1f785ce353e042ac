"""The stages of the guided interpolator that have no parameters and no output time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcam.interpolation.config import QUALITY_PRESETS, SCALES, Quality
from jaxcam.interpolation.flows import (
    FlowPyramid,
    build_flow_pyramid,
    estimate_bidirectional_flow,
    score_flow,
)
from jaxcam.interpolation.overlays import detect_overlay
from jaxcam.interpolation.pairs import PairMap, map_over_pair, stack_pair
from jaxcam.interpolation.paths import PATH_SCALE, Curvature, Gaps, estimate_curvature
from jaxcam.interpolation.planes import FrameLayout, PlanarFrames, convert_to_yuv
from jaxcam.interpolation.synthesis import PlanarPairs
from jaxcam.ops.grids import average_pool, pad_to_multiple


class FrameEncoding(NamedTuple):
    """Everything that depends on one frame only. A pair's has the leading axes `[n, 2]`."""

    luma: Float[Array, "*batch h w 1"]
    color: Float[Array, "*batch h//2 w//2 3"]
    features: dict[int, Float[Array, "*batch _rows _columns _channels"]]
    """By scale."""


class Neighbours(NamedTuple):
    """The frames before and after a pair. Where `gaps` is 0, the other fields are padding."""

    frames: PlanarPairs
    flows: PairMap
    """As `select_outer_flows` returns them."""
    gaps: Gaps


class PairAnalysis(NamedTuple):
    curvature: Curvature | None
    overlay_mask: Bool[Array, "n h w"]


def encode_colors(
    frames: PlanarFrames, layout: FrameLayout, downscale_factor: int
) -> FrameEncoding:
    """Returns an encoding without features, which suffices for optical flow."""
    yuv = pad_to_multiple(convert_to_yuv(frames, layout, downscale_factor), SCALES[0])
    return FrameEncoding(yuv[..., :1], average_pool(yuv, 2), {})


def estimate_flow_pyramid(encodings: FrameEncoding, quality: Quality) -> FlowPyramid:
    flow_xy = estimate_bidirectional_flow(encodings.luma, QUALITY_PRESETS[quality].flow_cell)
    return build_flow_pyramid(encodings.color, score_flow(encodings.color, flow_xy))


def estimate_window_flows(
    inner: FrameEncoding, outer: FrameEncoding, sides: tuple[bool, bool], quality: Quality
) -> tuple[FlowPyramid, PairMap]:
    """Returns the pyramid of the pair `inner`, and the outer flows to its neighbours `outer`.

    `sides` says which of the two neighbours exist. All pairs form one batch, which compiles once.
    """
    first, stop = 1 - sides[0], 3 + sides[1]

    def list_pairs(inner: Array, outer: Array) -> Array:
        frames = jnp.concatenate([outer[:, :1], inner, outer[:, 1:]], axis=1)[:, first:stop]
        return jnp.stack([frames[:, :-1], frames[:, 1:]], axis=2).reshape(-1, *inner.shape[1:])

    def select_pair(index: int) -> FlowPyramid:
        return jax.tree.map(lambda x: x.reshape(-1, 1 + sum(sides), *x.shape[1:])[:, index], batch)

    pairs = jax.tree.map(list_pairs, inner._replace(features={}), outer)
    batch = estimate_flow_pyramid(pairs, quality)
    return select_pair(1 - first), select_outer_flows(select_pair(0), select_pair(-1))


def select_outer_flows(previous: FlowPyramid, following: FlowPyramid) -> PairMap:
    """Returns the halves of the adjacent pairs' flows that are on the middle pair's grids."""
    return stack_pair(previous[PATH_SCALE][:, 1], following[PATH_SCALE][:, 0])


def analyze_pair(
    pairs: PlanarPairs,
    pyramid: FlowPyramid,
    neighbours: Neighbours | None,
    layout: FrameLayout,
    downscale_factor: int,
) -> PairAnalysis:
    def extract_luma(pairs: PlanarPairs) -> Array:
        return map_over_pair(lambda x: convert_to_yuv(x, layout)[..., 0], pairs)

    luma, curvature, outer = extract_luma(pairs), None, None
    if neighbours:
        curvature = estimate_curvature(pyramid[PATH_SCALE], neighbours.flows, neighbours.gaps)
        outer = extract_luma(neighbours.frames), neighbours.gaps > 0
    return PairAnalysis(curvature, detect_overlay(luma, outer, pyramid, downscale_factor))
