"""HomoGAN (Hong et al., CVPR 2022): projector, pyramid, transformer, mask generator and critic.

The attribute names in `HomoGAN.setup`, and the class names of inner layers, are parameter paths.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag
from jaxtyping import Array, Float, Key

from jaxcam.homography.attention import (
    Decoder,
    SwinBlock,
    apply_dense,
    apply_gelu,
    apply_layer_norm,
    init_embedding,
)
from jaxcam.homography.bases import compute_flow, fit_matrices
from jaxcam.homography.config import AUTHORS_RGB_MEANS, AUTHORS_RGB_STDS, LEVEL_STRIDES, ModelConfig
from jaxcam.homography.token_motion import (
    compute_motion_features,
    fit_basis_weights,
    match_globally,
    match_locally,
)
from jaxcam.layers import Conv, concatenate_channels
from jaxcam.ops.convolution import conv2d
from jaxcam.ops.grids import (
    FeatureMap,
    average_pool,
    compute_in_bounds_mask,
    sample_at_offsets,
    upsample_bilinear,
)


class ImageFeatures(NamedTuple):
    projection: FeatureMap
    pyramid: list[FeatureMap]
    """Coarsest level first."""


class TransformerOutput(NamedTuple):
    level_weights: list[Float[Array, "n 8"]]
    """The basis weights after each level. The last entry is the prediction."""
    attention: Float[Array, "n 8 rows columns"]


class Prediction(NamedTuple):
    matrix: Float[Array, "n 3 3"]
    """From the first image to the second, in the network's pixels."""
    mask: Float[Array, "n h w"]
    attention: Float[Array, "n 8 rows columns"]


class HomoGAN(nn.Module):
    config: ModelConfig
    dtype: Any = jnp.float32
    remat: bool = False

    def setup(self) -> None:
        self.projector, self.pyramid = Projector(self.config), FeaturePyramid(self.config)
        transformer = nn.remat(Transformer, static_argnums=(3,)) if self.remat else Transformer
        self.transformer = transformer(self.config)
        self.masker, self.critic = MaskGenerator(self.config), Critic(self.config)

    def init_variables(self, key: Key[Array, ""]) -> dict[str, Any]:
        def call_submodules(network: HomoGAN) -> Array:
            features = network.encode_images(jnp.zeros((1, *self.config.shape_hw)))
            network.transformer(features.pyramid, features.pyramid, False)
            logits = network.masker(features.projection, features.projection)
            return network.score_pairs(logits.repeat(2, axis=-1))

        # The update count, by which the generator and the critic alternate.
        counters = {"turns": {"taken": jnp.zeros((), int)}}
        return dict(self.init(key, method=call_submodules)) | counters

    def encode_images(self, luma: Float[Array, "n h w"]) -> ImageFeatures:
        """Returns the features of images that have the network's input size."""
        projection = self.project_images(standardize_images(luma[..., None], self.config))
        return ImageFeatures(projection, self.pyramid(projection))

    def predict_homography(self, a: ImageFeatures, b: ImageFeatures) -> Prediction:
        """Returns the homography from `a` to `b`, and the mask of its plane in `a`."""
        level_weights, attention = self.transformer(a.pyramid, b.pyramid, False)
        flow = compute_flow(level_weights[-1], self.config.shape_hw)
        warped_b = warp_features(b.projection, flow, self.config)
        logits = self.predict_mask_logits(a.projection, warped_b)
        mask = (nn.sigmoid(logits) * compute_in_bounds_mask(flow))[..., 0]
        return Prediction(fit_matrices(level_weights[-1], self.config.shape_hw), mask, attention)

    def project_images(self, images: FeatureMap, training: bool = False) -> FeatureMap:
        return self.projector(images.astype(self.dtype), training)

    def predict_mask_logits(self, features: FeatureMap, warped_other: FeatureMap) -> FeatureMap:
        return self.masker(lax.stop_gradient(features), lax.stop_gradient(warped_other))

    def score_pairs(self, pairs: FeatureMap) -> Float[Array, "n"]:
        return self.critic(pairs.astype(self.dtype))


def standardize_images(images: FeatureMap, config: ModelConfig) -> FeatureMap:
    """Scales each image to zero mean and unit variance, which removes differences in exposure.

    `config.authors_conventions` uses the fixed statistics of their training data instead.
    """
    if config.authors_conventions:
        gains = 1 / np.array(AUTHORS_RGB_STDS)
        return images * float(255 * gains.mean()) - float((gains * AUTHORS_RGB_MEANS).mean())
    centred = images - images.mean(axis=(1, 2, 3), keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axis=(1, 2, 3), keepdims=True) + 1e-8)


def warp_features(x: FeatureMap, flow: FeatureMap, config: ModelConfig) -> FeatureMap:
    """Samples `x` at `flow`, with edge padding.

    With `config.authors_conventions`, the result is 0 unless 0 <= position < size - 1 on both axes.
    """
    warped = sample_at_offsets(x, flow)
    if not config.authors_conventions:
        return warped
    height, width = x.shape[1:3]
    rows, columns = jnp.indices((height, width), jnp.float32)[:, None, ..., None]
    u, v = columns + flow[..., :1], rows + flow[..., 1:]
    return jnp.where((u >= 0) & (u < width - 1) & (v >= 0) & (v < height - 1), warped, 0)


class Projector(nn.Module):
    """Maps a standardized greyscale image to one feature channel."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: FeatureMap, training: bool) -> FeatureMap:
        for channels in (4, 8):
            x = nn.relu(_apply_batch_norm(Conv(channels, use_bias=False)(x), training))
        # With a zero bias, the last ReLU would erase half of the features that are matched.
        initial_bias = 2.0 * self.config.matching
        return nn.relu(_apply_batch_norm(Conv(1, use_bias=False)(x), training, initial_bias))


class FeaturePyramid(nn.Module):
    """Returns a feature map for each of `LEVEL_STRIDES`."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: FeatureMap) -> list[FeatureMap]:
        levels = []
        for stride in LEVEL_STRIDES[::-1]:
            channels = self.config.channels * stride // (2 * LEVEL_STRIDES[0])
            x = apply_gelu(Conv(channels)(apply_gelu(Conv(channels, stride=2)(x))))
            levels.append(x)
        return levels[::-1]


class Transformer(nn.Module):
    """Predicts the basis weights from two feature pyramids, coarse to fine."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self, pyramid_a: list[FeatureMap], pyramid_b: list[FeatureMap], training: bool
    ) -> TransformerOutput:
        config, dtype = self.config, pyramid_a[0].dtype
        batch_size, row_count, column_count, _ = pyramid_a[0].shape
        tokens = self.param("tokens", init_embedding, (1, 8, config.channels))
        tokens = jnp.broadcast_to(tokens.astype(dtype), (batch_size, 8, config.channels))
        shared_norm, head = nn.LayerNorm(epsilon=1e-5, dtype=dtype), _Head(config)
        weights, level_weights = jnp.zeros((batch_size, 8), jnp.float32), []
        for level, stride in enumerate(LEVEL_STRIDES):
            a, b = pyramid_a[level], pyramid_b[level]
            motion = motion_features = None
            if level:
                flow = compute_flow(
                    weights, config.shape_hw, stride, align_corners=config.authors_conventions
                )
                b = warp_features(b, flow, config)
                if config.matching:
                    # Zero padding makes the borders of any two images look alike.
                    in_bounds = compute_in_bounds_mask(flow, 0)
                    in_bounds *= compute_in_bounds_mask(jnp.zeros_like(flow), 0)
                    motion = match_locally(*_to_float32(a, b), in_bounds, stride)
            elif config.matching:
                motion = match_globally(*_to_float32(a, b))
            if motion:
                motion_features = compute_motion_features(motion, stride).astype(dtype)
            grid = _Encoder(config, level)(concatenate_channels(a, b), motion_features, training)
            tokens, logits = Decoder(config.decoder_heads[level])(tokens, grid)
            tokens = shared_norm(tokens)
            weights += head(tokens) * (stride * np.array([config.basis_scales], np.float32))
            if motion:
                token_weights = nn.softmax(logits.mean(axis=(1, 2)))
                weights += fit_basis_weights(motion, token_weights, config.shape_hw)
            level_weights.append(weights)
        attention = nn.softmax(logits).mean(axis=1)  # pyrefly: ignore
        return TransformerOutput(level_weights, attention.reshape(-1, 8, row_count, column_count))


class _Encoder(nn.Module):
    config: ModelConfig
    level: int

    @nn.compact
    def __call__(
        self, x: FeatureMap, motion_features: FeatureMap | None, training: bool
    ) -> FeatureMap:
        config = self.config
        for stage, depth in enumerate(config.depths[self.level]):
            if stage:
                for stride in (2, 1):
                    x = Conv(x.shape[-1] * stride, stride=stride, use_bias=False)(x)
                    x = nn.leaky_relu(_apply_batch_norm(x, training))
            if motion_features is not None and stage == self.level:
                x = apply_layer_norm(x) / 2 + apply_dense(motion_features, x.shape[-1])
            allows_shift = not config.authors_conventions or min(x.shape[1:3]) > config.window
            for index in range(depth):
                is_shifted = allows_shift and index % 2 == 1
                x = SwinBlock(config.heads[self.level], config.window, is_shifted)(x)
        return x


class _Head(nn.Module):
    config: ModelConfig

    @nn.compact
    def __call__(self, tokens: Float[Array, "n 8 c"]) -> Float[Array, "n 8"]:
        hidden = apply_gelu(apply_dense(tokens, tokens.shape[-1]))
        # With `matching`, the head only corrects the least-squares fit, so it starts at zero.
        if self.config.matching:
            return apply_dense(hidden, 1, gain=0)[..., 0] / 20
        return apply_dense(hidden, 1)[..., 0]


class MaskGenerator(nn.Module):
    """Predicts the plane's logits from an image's features and the other's warped features."""

    config: ModelConfig

    @nn.compact
    def __call__(self, features: FeatureMap, warped_other: FeatureMap) -> FeatureMap:
        channels, factor = self.config.mask_channels, self.config.mask_cell
        if self.config.matching:
            warped_other = jnp.log(abs(features - warped_other) + 0.02) + 2
        x = concatenate_channels(*(average_pool(x, factor) for x in (features, warped_other)))
        # The first layer is linear, so its kernel is folded into each branch's. They then read 18
        # channels of 3 x 3 patches, and no gradient is needed for that layer's wider output.
        first_layers = [Conv(channels // 2, use_bias=False, gain=0.4) for _ in range(2)]
        kernels = [_get_parameters(layer, 1)["kernel"].reshape(9, -1) for layer in first_layers]
        first_kernel, patches = block_diag(*kernels), _extract_patches(x)

        def apply_branch(inputs: FeatureMap, kernel_size: int, dilation: int) -> FeatureMap:
            parameters = _get_parameters(Conv(channels // 8, kernel_size), channels)
            kernel = jnp.einsum("pc,yxco->yxpo", first_kernel, parameters["kernel"])
            y = conv2d(inputs, kernel.astype(x.dtype), 1, dilation)
            return nn.relu(y + parameters["bias"].astype(x.dtype)[None, None, None])

        branches = [apply_branch(patches, *window) for window in ((1, 1), (3, 2), (3, 5))]
        pooled = apply_branch(patches.mean(axis=(1, 2), keepdims=True), 1, 1)
        x = concatenate_channels(*branches, jnp.broadcast_to(pooled, branches[0].shape))
        x = nn.relu(Conv(channels // 2, use_bias=False, gain=0.4)(x))
        return upsample_bilinear(Conv(1, use_bias=False, gain=0.4)(x).astype(jnp.float32), factor)


class Critic(nn.Module):
    """Scores pairs of feature maps. It runs only in training, so it has no running statistics."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: FeatureMap) -> Float[Array, "n"]:
        x = average_pool(x, self.config.mask_cell)
        for layer in range(5):
            x = Conv(self.config.critic_channels * 2**layer, stride=2, use_bias=False)(x)
            batch_norm = nn.LayerNorm(epsilon=1e-5, dtype=x.dtype, reduction_axes=(0, 1, 2))
            x = jax.nn.relu(batch_norm(x))
        return Conv(1, 1, use_bias=False)(x).astype(jnp.float32).mean(axis=(1, 2, 3))


def _get_parameters(layer: Conv, input_channels: int) -> Mapping[str, Array]:
    """Linen creates parameters in a call. The compiler removes this one, whose result is unused."""
    layer(jnp.zeros((1, 1, 1, input_channels)))
    return layer.variables["params"]


def _extract_patches(x: FeatureMap) -> FeatureMap:
    """Returns each channel's zero-padded 3 x 3 neighbourhood, as 9 consecutive channels."""
    (height, width), padded = x.shape[1:3], jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    indices = np.ndindex(x.shape[-1], 3, 3)
    return jnp.stack([padded[:, i : i + height, j : j + width, c] for c, i, j in indices], axis=-1)


def _apply_batch_norm(x: FeatureMap, training: bool, initial_bias: float = 0) -> FeatureMap:
    bias_init = nn.initializers.constant(initial_bias)
    norm = nn.BatchNorm(
        not training, momentum=0.9, epsilon=1e-5, dtype=x.dtype, bias_init=bias_init
    )
    return norm(x)


def _to_float32(a: Array, b: Array) -> tuple[Array, Array]:
    return a.astype(jnp.float32), b.astype(jnp.float32)
