"""Curved motion paths, from the frames before and after a pair.

With the pair at times 0 and 1, the cubic through a point's four positions is the linear path plus
`t (t - 1) d(t)`, where `d` interpolates linearly between the second divided differences at the
pair's two frames. Each of those needs only the two flows that start from its frame.
"""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcam.interpolation.flows import FLOW_SIGNS, MOTION_SCALE_PX, blur_features, compress_range
from jaxcam.interpolation.pairs import PairMap, map_over_pair, split_pair, stack_pair
from jaxcam.layers import Conv, apply_activation, concatenate_channels
from jaxcam.ops.grids import FeatureMap, average_pool, compute_in_bounds_mask, upsample_bilinear
from jaxcam.ops.plane_warps import warp_features_by_flow

PATH_SCALE = 4
"""The cell size in pixels of every map in this module."""

Gaps = Float[Array, "n 2"]
"""The time from the frame before a pair to its first frame, and from its second frame to the frame
after it, in units of the pair's interval. 0 means that there is no such frame."""

# The confidence of a flow vector is zero from this range-compressed round-trip error: about 3 px.
_MAX_ROUND_TRIP_ERROR = 1.5
# A cell's estimate takes its neighbourhood's, and that the frame's, below this mean confidence.
_PRIOR_CONFIDENCE = 0.01
_NEIGHBOURHOOD_CELLS = 4
# A neighbouring frame fades out between these mean confidences, as it does across a cut.
_CUT_CONFIDENCE_RANGE = 0.01, 0.04
# Three frames cannot separate acceleration from jitter, so their parabola overshoots on average.
_ONE_SIDED_TRUST = 0.5


class Curvature(NamedTuple):
    """What the neighbouring frames add to a pair. It does not depend on the output time."""

    fields: Float[Array, "n 2 rows columns 3"]
    """On each frame's grid: the second divided difference in pixels, and its confidence."""
    gaps: Gaps


def estimate_curvature(inner: PairMap, outer: PairMap, gaps: Gaps) -> Curvature:
    """Takes two `FlowPyramid` levels of `PATH_SCALE`, both on the grids of the pair's frames.

    `inner` is the pair's own. `outer` holds the second half of the previous pair's, and the first
    half of the next pair's.
    """
    gap = gaps.reshape(-1, 2, 1, 1, 1)
    inner_xy, outer_xy = inner[..., 3:5], outer[..., 3:5]
    difference_xy = FLOW_SIGNS * (inner_xy - outer_xy / jnp.where(gap > 0, gap, 1)) / (1 + gap)
    confidence = (
        jnp.maximum(1 - outer[..., 6:] / _MAX_ROUND_TRIP_ERROR, 0) ** 3
        * jnp.exp(-outer[..., 5:6] - inner[..., 6:] / 2)
        * map_over_pair(compute_in_bounds_mask, -FLOW_SIGNS * outer_xy / PATH_SCALE)
    )
    return Curvature(map_over_pair(_fill_by_confidence, difference_xy, confidence), gaps)


def compute_path_shift(
    curvature: Curvature,
    splats: PairMap,
    t: Float[Array, "n 1 1 1"],
    trust_network: nn.Module | None,
) -> FeatureMap:
    """Returns the displacement in pixels from the linear path to the cubic one, at time `t`.

    `splats` starts with each frame's motion, on the grid of the frame at `t`.
    """
    offsets_xy = stack_pair(-t, 1 - t) * splats[..., :2] / PATH_SCALE
    fields = map_over_pair(warp_features_by_flow, curvature.fields, offsets_xy)
    gap_before, gap_after = split_pair(curvature.gaps.reshape(-1, 2, 1, 1, 1))
    is_present = stack_pair(gap_before > 0, gap_after > 0)
    cubic_weights = stack_pair(1 + gap_after - t, t + gap_before)
    cubic_weights /= (1 + gap_before + gap_after)[:, None]
    is_two_sided = is_present.all(axis=1, keepdims=True)
    weights = jnp.where(is_two_sided, cubic_weights, _ONE_SIDED_TRUST * is_present)
    if trust_network:
        weights *= trust_network(is_present * fields, splats[..., :2], is_present, t)
    return t * (t - 1) * jnp.add(*split_pair(weights * fields[..., :2]))


class TrustNetwork(nn.Module):
    """Scales each frame's curvature by 0 to 2, from inputs that do not depend on direction."""

    width: int

    @nn.compact
    def __call__(
        self, fields: PairMap, motion_xy: PairMap, is_present: Array, t: Float[Array, "n 1 1 1"]
    ) -> PairMap:
        def compute_length(xy: PairMap) -> PairMap:
            return jnp.sqrt(xy[..., :1] ** 2 + xy[..., 1:] ** 2 + 1e-6) / MOTION_SCALE_PX

        own_xy, other_xy = fields[..., :2], fields[:, ::-1, ..., :2]
        vectors = own_xy, other_xy, own_xy + other_xy, own_xy - other_xy
        vectors += motion_xy, motion_xy - motion_xy[:, ::-1]
        inputs = [
            *(compress_range(compute_length(xy)) for xy in vectors),
            2 * fields[..., 2:],
            2 * fields[:, ::-1, ..., 2:],
            is_present[:, ::-1] - 0.5,
            abs(stack_pair(t, 1 - t)) - 0.5,
        ]
        x = concatenate_channels(*jnp.broadcast_arrays(*inputs))
        return map_over_pair(self._predict_trust, lax.stop_gradient(x))

    def _predict_trust(self, x: FeatureMap) -> FeatureMap:
        # A trust that varied from cell to cell would deform rigid objects.
        x = blur_features(x, 2)
        for _ in range(2):
            x = apply_activation(Conv(self.width, 1)(x))
        return 2 * nn.sigmoid(Conv(1, 1, gain=0)(x))


def _fill_by_confidence(values_xy: FeatureMap, confidence: FeatureMap) -> FeatureMap:
    """Normalized convolution at three scales. Appends the smoothed confidence."""

    def blend_with_prior(sums: FeatureMap, prior_xy: Array | float) -> FeatureMap:
        return (sums[..., :2] + _PRIOR_CONFIDENCE * prior_xy) / (sums[..., 2:] + _PRIOR_CONFIDENCE)

    _, rows, columns, _ = values_xy.shape
    terms = concatenate_channels(confidence * values_xy, confidence)
    local = blur_features(terms, 2)
    regional = blur_features(average_pool(terms, _NEIGHBOURHOOD_CELLS), 2)
    overall = regional.mean(axis=(1, 2), keepdims=True)
    prior_xy = blend_with_prior(regional, blend_with_prior(overall, 0))
    prior_xy = upsample_bilinear(prior_xy, _NEIGHBOURHOOD_CELLS)[:, :rows, :columns]
    low, high = _CUT_CONFIDENCE_RANGE
    continuity = jnp.clip((overall[..., 2:] - low) / (high - low), 0, 1)
    return concatenate_channels(continuity * blend_with_prior(local, prior_xy), local[..., 2:])
