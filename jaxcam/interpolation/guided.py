"""The shipped network: optical flow proposes the motion, and a small pyramid corrects it.

Each level selects softly among the motion candidates, then adds a residual. Selection does not
depend on speed, so the network handles larger motion than it was trained on. Deformable
convolutions align features around that motion, and every level reads all coarser ones, as in
GCSPA. The output is a set of `SynthesisParameters` for the source frames' own pixels.
"""

from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Key, Shaped

from jaxcam.interpolation.analysis import (
    FrameEncoding,
    Neighbours,
    PairAnalysis,
    analyze_pair,
    encode_colors,
    estimate_flow_pyramid,
    estimate_window_flows,
)
from jaxcam.interpolation.config import QUALITY_PRESETS, SCALES, ModelConfig, Quality
from jaxcam.interpolation.flows import (
    COLOR_SCALE,
    MOTION_SCALE_PX,
    FlowPyramid,
    build_flow_pyramid,
    compress_range,
    resize_to_scales,
    splat_motion,
)
from jaxcam.interpolation.pairs import PairMap, map_over_pair, split_pair, stack_pair
from jaxcam.interpolation.paths import PATH_SCALE, Curvature, TrustNetwork, compute_path_shift
from jaxcam.interpolation.planes import (
    FrameLayout,
    PlanarFrames,
    from_planar,
    get_array_layout,
    quantize_planes,
    to_planar,
)
from jaxcam.interpolation.synthesis import PlanarPairs, SynthesisParameters, synthesize_planes
from jaxcam.layers import Conv, apply_activation, concatenate_channels
from jaxcam.ops.deformable import deform_conv
from jaxcam.ops.grids import (
    FeatureMap,
    compute_in_bounds_mask,
    depth_to_space,
    space_to_depth,
    upsample_bilinear,
    upsample_nearest,
)
from jaxcam.ops.plane_warps import warp_features_by_flow
from jaxcam.ops.residual_convs import apply_residual_convs

Times = Float[Array, "n 1 1 1"]

# Logits of the candidates: the current motion, both splatted flows, both sampled flows, and zero.
_CANDIDATE_PRIOR = np.float32([[[[0, 0, 0, 0.5, 0.5, -3]]]])
_STATIC_PRIOR_WEIGHT = 0.02
_RESIDUAL_GAIN = 0.02
_TRUST_WIDTH = 16


class LevelOutput(NamedTuple):
    parameters: SynthesisParameters
    motion_xy: FeatureMap
    """From the first frame to the second, in pixels, on the output frame's grid."""


class GuidedNetwork(nn.Module):
    config: ModelConfig
    dtype: Any = jnp.float32
    remat: bool = False

    def setup(self) -> None:
        level_class = nn.remat(Level) if self.remat else Level
        self.encoder = Encoder(self.config)
        self.levels = [level_class(self.config, index, self.dtype) for index in range(len(SCALES))]
        self.trust = TrustNetwork(_TRUST_WIDTH) if self.config.learns_path_trust else None

    def init_variables(self, key: Key[Array, ""]) -> dict[str, Any]:
        def run_without_flow(network: GuidedNetwork) -> list[LevelOutput]:
            frames, layout = jnp.zeros((2, 3, 32, 32)), get_array_layout(3, jnp.float32)
            encoding = network.encode_frames((frames,), layout, 1)
            encodings = jax.tree.map(lambda x: x[None], encoding)
            pyramid = build_flow_pyramid(encodings.color, jnp.zeros((1, 2, 16, 16, 4)))
            curvature = Curvature(jnp.zeros((1, 2, 8, 8, 3)), jnp.ones((1, 2)))
            return network.run_levels(encodings, pyramid, curvature, jnp.zeros(1), len(SCALES))

        return dict(self.init(key, method=run_without_flow))

    def __call__(
        self,
        a: Shaped[Array, "*batch h w c"],
        b: Shaped[Array, "*batch h w c"],
        t: Float[Array, "*batch"] | float = 0.5,
        quality: Quality = "best",
        *,
        before: Shaped[Array, "*batch h w c"] | None = None,
        after: Shaped[Array, "*batch h w c"] | None = None,
        before_t: Float[Array, "*batch"] | float = -1.0,
        after_t: Float[Array, "*batch"] | float = 2.0,
    ) -> Shaped[Array, "*batch h w c"]:
        """Returns the frame at `t`, in the dtype of `a`. A second or fourth channel is alpha.

        `a` is at time 0 and `b` at 1. `before` and `after` are their optional neighbours.
        """
        shape, layout = a.shape, get_array_layout(a.shape[-1], a.dtype)
        factor = QUALITY_PRESETS[quality].compute_downscale_factor(*shape[-3:-1])

        def flatten_times(time: Array | float) -> Array:
            return jnp.broadcast_to(jnp.asarray(time, jnp.float32), shape[:-3]).reshape(-1)

        def flatten_frames(frames: Array) -> PlanarFrames:
            return to_planar(jnp.asarray(frames).reshape(-1, *shape[-3:]))

        pairs = stack_pair(flatten_frames(a), flatten_frames(b))
        encodings = map_over_pair(lambda x: self.encode_frames(x, layout, factor), pairs)
        if before is None and after is None:
            pyramid, neighbours = estimate_flow_pyramid(encodings, quality), None
        else:
            outer_frames = stack_pair(
                flatten_frames(a if before is None else before),
                flatten_frames(b if after is None else after),
            )
            gaps = stack_pair(
                flatten_times(0 if before is None else -before_t),
                flatten_times(0 if after is None else after_t - 1),
            )
            outer = map_over_pair(lambda x: encode_colors(x, layout, factor), outer_frames)
            sides = before is not None, after is not None
            pyramid, outer_flows = estimate_window_flows(encodings, outer, sides, quality)
            neighbours = Neighbours(outer_frames, outer_flows, gaps)
        analysis = analyze_pair(pairs, pyramid, neighbours, layout, factor)
        inputs = pairs, encodings, pyramid, analysis, flatten_times(t), layout, quality
        frames = from_planar(self.synthesize_frames(*inputs)).reshape(shape)
        return jnp.where((a == b).all(axis=(-3, -2, -1), keepdims=True), a, frames)

    def encode_frames(
        self, frames: PlanarFrames, layout: FrameLayout, downscale_factor: int
    ) -> FrameEncoding:
        luma, color, _ = encode_colors(frames, layout, downscale_factor)
        inputs = 4 * concatenate_channels(space_to_depth(luma - 0.5), color[..., 1:])
        return FrameEncoding(luma, color, self.encoder(inputs.astype(self.dtype)))

    def synthesize_frames(
        self,
        pairs: PlanarPairs,
        encodings: FrameEncoding,
        pyramid: FlowPyramid,
        analysis: PairAnalysis,
        t: Float[Array, "n"],
        layout: FrameLayout,
        quality: Quality,
    ) -> PlanarFrames:
        preset = QUALITY_PRESETS[quality]
        levels = self.run_levels(encodings, pyramid, analysis.curvature, t, preset.level_count)
        cell = preset.compute_downscale_factor(*pairs[0].shape[3:]) * SCALES[preset.level_count - 1]
        groups = synthesize_planes(
            levels[-1].parameters,
            pairs,
            t,
            layout=layout,
            cell=cell,
            method=preset.method,
            overlay_mask=analysis.overlay_mask,
        )
        return tuple(quantize_planes(planes, layout, pairs[0].dtype) for planes in groups)

    def run_levels(
        self,
        encodings: FrameEncoding,
        pyramid: FlowPyramid,
        curvature: Curvature | None,
        t: Float[Array, "n"],
        level_count: int,
    ) -> list[LevelOutput]:
        """Returns the outputs of the first `level_count` levels, from the coarsest."""
        splat, t = splat_motion(pyramid, t), t.reshape(-1, 1, 1, 1)
        shift_xy = jnp.zeros_like(splat[:, 0, ..., :2])
        if curvature:
            shift_xy = compute_path_shift(curvature, splat, t, self.trust)
            # The splats followed the linear path.
            source_xy = lax.stop_gradient(-shift_xy / PATH_SCALE)
            splat = map_over_pair(warp_features_by_flow, splat, stack_pair(source_xy, source_xy))
        splats, shifts_xy = map_over_pair(resize_to_scales, splat), resize_to_scales(shift_xy)
        initial_motion_xy = (splats[16][:, 0, ..., :2] + splats[16][:, 1, ..., :2]) / 2
        state, hidden_maps, outputs = jnp.pad(initial_motion_xy, [(0, 0)] * 3 + [(0, 7)]), [], []
        for level, scale in zip(self.levels[:level_count], SCALES, strict=False):
            state = upsample_bilinear(state, 2 if hidden_maps else 1)
            state, hidden, residual = level(
                encodings, pyramid[scale], splats[scale], shifts_xy[scale], state, hidden_maps, t
            )
            hidden_maps = [*hidden_maps, hidden]
            offsets_xy = _compute_offsets(state, shifts_xy[scale], t) / scale
            parameters = SynthesisParameters(offsets_xy, _compute_blend_weights(state, t), residual)
            outputs.append(LevelOutput(parameters, state[..., :2]))
        return outputs


class Encoder(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, x: FeatureMap) -> dict[int, FeatureMap]:
        finest, *coarser = self.config.features[::-1]
        features = [apply_activation(Conv(finest)(apply_activation(Conv(finest, 4, 2)(x))))]
        for channel_count in coarser:
            features.append(apply_activation(Conv(channel_count, 4, 2)(features[-1])))
        return dict(zip(SCALES[-2::-1], features, strict=True))


class Level(nn.Module):
    """Updates the state: the motion (2 channels), each frame's offset from it (4), logits (3).

    Parameter names follow the order in which the `Conv` modules are constructed.
    """

    config: ModelConfig
    index: int
    dtype: Any

    @nn.compact
    def __call__(
        self,
        encodings: FrameEncoding,
        flows: PairMap,
        splats: PairMap,
        shift_xy: FeatureMap,
        state: FeatureMap,
        coarser_maps: list[FeatureMap],
        t: Times,
    ) -> tuple[FeatureMap, FeatureMap, FeatureMap | None]:
        """Returns the new state, the hidden features and, on the finest level, a luma residual."""
        config, scale, width = self.config, SCALES[self.index], self.config.widths[self.index]
        is_finest = scale == SCALES[-1]
        context = coarser_maps if config.alignment == "gcspa" else coarser_maps[-1:]
        motion_xy, offsets_xy = state[..., :2], _compute_offsets(state, shift_xy, t)
        sampled = map_over_pair(warp_features_by_flow, flows, offsets_xy / scale)
        candidates = [*split_pair(splats[..., :2]), *split_pair(sampled[..., 3:5]), 0 * motion_xy]
        deltas = [candidate - motion_xy for candidate in candidates]
        inputs = [
            compress_range(concatenate_channels(*deltas) / MOTION_SCALE_PX),
            compress_range(jnp.subtract(*split_pair(sampled[..., :3])) / COLOR_SCALE),
            compress_range(jnp.subtract(*split_pair(flows[..., :1])) / COLOR_SCALE),
            *split_pair(splats[..., 2:]),
            *split_pair(sampled[..., 5:]),
            state[..., 6:] / 4,
            jnp.broadcast_to(concatenate_channels(t - 0.5, abs(t - 0.5)), motion_xy.shape),
            *split_pair(map_over_pair(compute_in_bounds_mask, offsets_xy / scale)),
        ]
        if is_finest:
            inputs += _align_luma(encodings.luma, offsets_xy)
        else:
            inputs += self._align_features(encodings.features[scale], offsets_xy / scale, context)

        x = Conv(width, 1, gain=0.7)(concatenate_channels(*(x.astype(self.dtype) for x in inputs)))
        x = apply_activation(x + _project_context(context, x.shape, x.dtype, gain=0.5))
        x = self._apply_residual_layers(x)

        head = Conv(19 if is_finest else 15, 1, gain=0)(x).astype(jnp.float32)
        probabilities = jax.nn.softmax(head[..., :6] + _CANDIDATE_PRIOR, axis=-1)
        delta_xy = sum(probabilities[..., i + 1, None] * delta for i, delta in enumerate(deltas))
        state += concatenate_channels(
            delta_xy + scale / 4 * head[..., 6:8], scale / 8 * head[..., 8:12], head[..., 12:15]
        )
        if not is_finest:
            return state, x, None
        # The gate is zero at t=0 and t=1, where the output must equal a source frame.
        gate = jnp.minimum(4 * abs(t * (1 - t)), 1)
        return state, x, _RESIDUAL_GAIN * gate * depth_to_space(head[..., 15:])

    def _apply_residual_layers(self, x: FeatureMap) -> FeatureMap:
        """The `Conv` modules only own the parameters, so that one kernel can run all the layers."""
        convs = [Conv(x.shape[-1], gain=0.5) for _ in range(self.config.depths[self.index])]
        if self.is_initializing():
            for conv in convs:
                conv(x)
        params = [conv.variables["params"] for conv in convs]
        return apply_residual_convs(apply_activation, x, [(p["kernel"], p["bias"]) for p in params])

    def _align_features(
        self, features: PairMap, offsets_xy: PairMap, context: list[FeatureMap]
    ) -> list[FeatureMap]:
        """Samples each channel group at `offsets_xy` plus a residual predicted from `context`."""
        config, (count, _, *grid_shape, channel_count) = self.config, features.shape
        tap_shape = 2, config.groups, config.taps**2, 3
        shape = count, *grid_shape, int(np.prod(tap_shape))
        taps = _project_context(context, shape, features.dtype, gain=0).astype(jnp.float32)
        taps = jnp.moveaxis(taps.reshape(count, *grid_shape, *tap_shape), 3, 1)
        kernel_shape = config.taps, config.taps, channel_count, channel_count
        kernel = self.param("kernel", nn.initializers.he_normal(), kernel_shape)
        tap_offsets = lax.stop_gradient(offsets_xy)[..., None, None, :] + 2 * jnp.tanh(
            taps[..., :2]
        )
        gates = 2 * nn.sigmoid(taps[..., 2])
        aligned = map_over_pair(partial(deform_conv, kernel=kernel), features, tap_offsets, gates)
        a, b = split_pair(aligned)
        return [a + b, compress_range(4 * (a - b))]


def _compute_offsets(state: FeatureMap, shift_xy: FeatureMap, t: Times) -> PairMap:
    """Returns the offset in pixels into each frame, which is zero at that frame's own time."""
    return (
        stack_pair(
            -t * state[..., :2] + jnp.minimum(2 * abs(t), 1) * state[..., 2:4],
            (1 - t) * state[..., :2] + jnp.minimum(2 * abs(1 - t), 1) * state[..., 4:6],
        )
        - shift_xy[:, None]
    )


def _compute_blend_weights(state: FeatureMap, t: Times) -> PairMap:
    """The prior favours the nearer frame, and excludes the other one at t=0 and t=1."""
    prior = concatenate_channels(abs(1 - t), abs(t), jnp.full_like(t, _STATIC_PRIOR_WEIGHT))
    weights = jax.nn.softmax(state[..., 6:] + jnp.log(prior + 1e-30), axis=-1)
    return stack_pair(weights[..., :1], weights[..., 1:2])


def _align_luma(luma: PairMap, offsets_xy: PairMap) -> list[FeatureMap]:
    """Returns the sum and the difference of the warped lumas, and the offsets' subpixel phases."""

    def warp_luma(luma: FeatureMap, offsets_xy: FeatureMap) -> FeatureMap:
        return space_to_depth(
            warp_features_by_flow(luma, upsample_bilinear(offsets_xy, 2), "cubic")
        )

    offsets_xy = lax.stop_gradient(offsets_xy)
    a, b = split_pair(map_over_pair(warp_luma, luma, offsets_xy))
    phases = split_pair(4 * abs(offsets_xy % 1 - 0.5) - 1)
    return [4 * (a + b - 1), compress_range((a - b) / COLOR_SCALE), *phases]


def _project_context(
    context: list[FeatureMap], shape: tuple[int, ...], dtype: jnp.dtype, gain: float
) -> FeatureMap:
    """Sums 1x1 convolutions of the coarser levels' features, upsampled to `shape`."""
    total = jnp.zeros(shape, dtype)
    for hidden in context:
        projected = Conv(shape[-1], 1, gain=gain)(hidden)
        total += upsample_nearest(projected, shape[1] // hidden.shape[1])
    return total
