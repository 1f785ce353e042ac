"""The paper's network, reconstructed from its slides and its first author's related work."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxcam.interpolation.config import ModelConfig
from jaxcam.interpolation.pairs import stack_pair
from jaxcam.layers import Conv, apply_activation, concatenate_channels
from jaxcam.ops.deformable import deform_conv
from jaxcam.ops.grids import FeatureMap, depth_to_space, pad_to_multiple, upsample_bilinear

SIZE_MULTIPLE = 8

Pyramid = tuple[FeatureMap, FeatureMap, FeatureMap]
"""Features at 1/2, 1/4 and 1/8 resolution."""


class PaperNetwork(nn.Module):
    """Predicts the middle frame or, with `config.extrapolates`, the next. It has no time input.

    Parameter paths contain the class names `Blocks`, `Deform` and `Unit`.
    """

    config: ModelConfig
    dtype: Any = jnp.float32
    remat: bool = False

    def init_variables(self, key: Key[Array, ""]) -> dict[str, Any]:
        frames = jnp.zeros((1, SIZE_MULTIPLE, SIZE_MULTIPLE, 3))
        variables: dict[str, Any] = dict(self.init(key, frames, frames))
        # This bias maps mid-grey to zero, so that brightness does not dominate the features.
        first = variables["params"]["encoder"]["Conv_0"]
        first["bias"] = -first["kernel"].sum(axis=(0, 1, 2)) / 2
        return variables

    @nn.compact
    def __call__(
        self, a: Float[Array, "*batch h w 3"], b: Float[Array, "*batch h w 3"]
    ) -> Float[Array, "*batch h w 3"]:
        config, shape = self.config, a.shape
        channels, maybe_remat = config.channels, nn.remat if self.remat else lambda module: module
        a, b = (frame.reshape(-1, *shape[-3:]).astype(jnp.float32) for frame in (a, b))
        # Both directions are one batch of 2 n, which halves the kernels to compile and launch.
        frames = pad_to_multiple(stack_pair(a, b).reshape(-1, *shape[-3:]), SIZE_MULTIPLE)
        pyramid = maybe_remat(Encoder)(channels, name="encoder")(frames.astype(self.dtype))
        aligner = CrossScaleAlignment if config.alignment == "gcspa" else SequentialAlignment
        align = maybe_remat(aligner)(config.groups, name="alignment")
        aligned, offsets = align(pyramid, jax.tree.map(_swap_frames, pyramid))
        realign = maybe_remat(SecondAlignment)(config.groups, name="second_alignment")
        aligned = realign(aligned, _swap_frames(aligned), offsets)
        from_a, from_b = jnp.unstack(aligned.reshape(-1, 2, *aligned.shape[1:]), axis=1)

        attention = nn.sigmoid(Conv(channels, name="fusion")(concatenate_channels(from_a, from_b)))
        x = from_b + attention * (from_a - from_b)
        x = maybe_remat(Blocks)(config.blocks, name="reconstruction")(x)
        x = apply_activation(
            Conv(channels // 2)(apply_activation(depth_to_space(Conv(channels // 2 * 4)(x))))
        )
        # Without a zero initialization, the first updates drive all activations to zero.
        residual = Conv(3, 1, gain=0)(x)[:, : shape[-3], : shape[-2]].astype(jnp.float32)
        return ((b if config.extrapolates else (a + b) / 2) + residual).reshape(shape)


def _swap_frames(x: FeatureMap) -> FeatureMap:
    """Exchanges rows 2 i and 2 i + 1, which are the two frames of a pair."""
    return x.reshape(-1, 2, *x.shape[1:])[:, ::-1].reshape(x.shape)


class Blocks(nn.Module):
    count: int

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        for _ in range(self.count):
            x += Conv(x.shape[-1], gain=0.1)(apply_activation(Conv(x.shape[-1], gain=0.1)(x), 0.0))
        return x


class Encoder(nn.Module):
    channels: int

    @nn.compact
    def __call__(self, x: FeatureMap) -> Pyramid:
        # The first gain scales a typical image's contrast to about 1.
        for stride, gain in ((1, 4), (2, 1), (1, 1), (1, 1)):
            x = apply_activation(Conv(self.channels, stride=stride, gain=gain)(x))
        half = apply_activation(Blocks(2)(x))
        quarter = Blocks(2)(apply_activation(Conv(self.channels, stride=2)(half)))
        return half, quarter, Blocks(8)(apply_activation(Conv(self.channels, stride=2)(quarter)))


class Deform(nn.Module):
    groups: int

    @nn.compact
    def __call__(self, value: FeatureMap, offset_features: FeatureMap) -> FeatureMap:
        channels = value.shape[-1]
        taps = Conv(27 * self.groups, gain=0)(offset_features).astype(jnp.float32)
        taps = taps.reshape(*value.shape[:3], self.groups, 9, 3)
        # A sample suffices to detect divergence, and saves a float32 copy of all the offsets.
        self.sow("intermediates", "offset_px", abs(taps[:, ::4, ::4, ..., :2]).mean())
        # Twice He's standard deviation, which compensates for gates that start at 0.5.
        initializer = nn.initializers.variance_scaling(8, "fan_in", "normal")
        kernel = self.param("kernel", initializer, (3, 3, channels, channels))
        bias = self.param("bias", nn.initializers.zeros, (channels,)).astype(value.dtype)
        result = deform_conv(value, taps[..., :2], nn.sigmoid(taps[..., 2]), kernel)
        return result + bias[None, None, None]


class Unit(nn.Module):
    """Predicts offsets from `inputs` and the coarser `guides`, and deforms `value` by them."""

    groups: int

    @nn.compact
    def __call__(
        self, value: FeatureMap, inputs: list[FeatureMap], guides: list[FeatureMap]
    ) -> tuple[FeatureMap, FeatureMap]:
        channels = value.shape[-1]
        offsets = apply_activation(
            Conv(channels)(
                concatenate_channels(
                    apply_activation(Conv(channels)(concatenate_channels(*inputs))), *guides
                )
            )
        )
        if guides:
            offsets = apply_activation(Conv(channels)(offsets))
        return Deform(self.groups)(value, offsets), offsets


class CrossScaleAlignment(nn.Module):
    """GCSPA: every unit reads the aligned features and offsets of the coarser units."""

    groups: int

    @nn.compact
    def __call__(self, source: Pyramid, reference: Pyramid) -> tuple[FeatureMap, FeatureMap]:
        def apply_unit(
            value: FeatureMap, inputs: list[FeatureMap], guides: list[FeatureMap]
        ) -> tuple[FeatureMap, FeatureMap]:
            return Unit(self.groups)(value, inputs, guides)

        a, offsets_a = apply_unit(source[2], [source[2], reference[2]], [])
        a, offsets_a = (
            upsample_bilinear(apply_activation(a), 2),
            2 * upsample_bilinear(offsets_a, 2),
        )
        b, offsets_b = apply_unit(a, [a, reference[1]], [offsets_a])
        c, offsets_c = apply_unit(source[1], [source[1], b, reference[1]], [offsets_b, offsets_a])
        b, c, offsets_c = (
            upsample_bilinear(b, 2),
            upsample_bilinear(c, 2),
            2 * upsample_bilinear(offsets_c, 2),
        )
        d, offsets_d = apply_unit(b, [b, reference[0]], [offsets_c])
        e, offsets_e = apply_unit(c, [c, d, reference[0]], [offsets_d, offsets_c])
        f, _ = apply_unit(
            source[0], [source[0], d, e, reference[0]], [offsets_e, offsets_d, offsets_c]
        )
        g, offsets = apply_unit(
            Conv(f.shape[-1])(concatenate_channels(f, d, e)), [f, d, e, reference[0]], []
        )
        return apply_activation(g), offsets


class SequentialAlignment(nn.Module):
    """EDVR's PCD, in which each scale reads only the next coarser one."""

    groups: int

    @nn.compact
    def __call__(self, source: Pyramid, reference: Pyramid) -> tuple[FeatureMap, FeatureMap]:
        aligned, offsets = Unit(self.groups)(source[2], [source[2], reference[2]], [])
        for level in (1, 0):
            inputs, guides = [source[level], reference[level]], [2 * upsample_bilinear(offsets, 2)]
            deformed, offsets = Unit(self.groups)(source[level], inputs, guides)
            aligned = Conv(deformed.shape[-1])(
                concatenate_channels(deformed, upsample_bilinear(apply_activation(aligned), 2))
            )
        aligned, offsets = Unit(self.groups)(aligned, [aligned, reference[0]], [])
        return apply_activation(aligned), offsets


class SecondAlignment(nn.Module):
    groups: int

    @nn.compact
    def __call__(
        self, source: FeatureMap, reference: FeatureMap, offsets: FeatureMap
    ) -> FeatureMap:
        channels = source.shape[-1]
        inputs = apply_activation(
            Conv(channels)(
                apply_activation(Conv(channels)(concatenate_channels(source, reference)))
            )
        )
        guides = offsets / 2 * nn.sigmoid(Conv(channels)(concatenate_channels(inputs, offsets / 2)))
        return apply_activation(
            Deform(self.groups)(
                source, Blocks(5)(Conv(channels)(concatenate_channels(inputs, guides)))
            )
        )
