"""Crops, augments and synthesizes training pairs on the device.

The host supplies two cached textures and a few parameters for each pair. A view composites two
warped layers. A synthetic pair has a plane and a foreground. In a real pair, the layers are the two
frames, and the second layer is transparent in the first view and opaque in the second.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key, UInt8

from jaxcam.geometry.homographies import project_points
from jaxcam.homography.config import ShapeHW
from jaxcam.ops.grids import average_pool
from jaxcam.ops.sampling import sample_image

_MIN_RENDER_WIDTH = 320
# Keeps the Gaussian of an unblurred layer finite. Its weights are then exactly one-hot.
_MIN_BLUR_SIGMA = 1e-2


class FrameLayout(NamedTuple):
    """The network's input size, and the pixels around it that a warp may read."""

    crop_hw: ShapeHW
    margin: int

    @property
    def frame_hw(self) -> ShapeHW:
        return self.crop_hw[0] + 2 * self.margin, self.crop_hw[1] + 2 * self.margin

    @property
    def supersampling(self) -> int:
        """Small frames are rendered larger and then downsampled, as real inputs are."""
        return -(-_MIN_RENDER_WIDTH // self.frame_hw[1])

    @property
    def render_hw(self) -> ShapeHW:
        return self.supersampling * self.frame_hw[0], self.supersampling * self.frame_hw[1]


class Scenes(NamedTuple):
    """NumPy arrays on the host, until the training step receives them."""

    textures: UInt8[Array, "*n layers H W"]
    blur_sigmas: Float[Array, "*n layers"]
    texture_from_render: Float[Array, "*n views layers 3 3"]
    opacity_fields: Float[Array, "*n views rows columns"]
    """The second layer's opacity on a coarse grid. It is clipped to [0, 1] after interpolation."""
    field_from_render: Float[Array, "*n views 3 3"]
    gains: Float[Array, "*n views layers"]
    noise_stds: Float[Array, "*n views"]
    matrices: Float[Array, "*n views 3 3"]
    is_synthetic: Bool[Array, "*n"]


class Examples(NamedTuple):
    frames: Float[Array, "*n 2 H W 1"]
    """In [0, 1], with the margin."""
    matrices: Float[Array, "*n 2 3 3"]
    """From each frame's crop to the other's. Like `plane_masks`, valid only if `is_synthetic`."""
    plane_masks: Float[Array, "*n 2 h w 1"]
    is_synthetic: Bool[Array, "*n"]


def render_examples(scenes: Scenes, keys: Key[Array, "n"], layout: FrameLayout) -> Examples:
    """Renders both views of each scene. `keys` seed the noise."""

    def render_pair(scene: Scenes, key: Key[Array, ""]) -> Examples:
        layers = jax.vmap(_blur_texture)(scene.textures, scene.blur_sigmas)
        y, x = jnp.indices(layout.render_hw, jnp.float32)

        def warp_layer(layer: Array, layer_from_render: Array) -> Array:
            u, v = project_points(layer_from_render, x, y)
            return sample_image(layer[..., None], u, v)

        warped = jax.vmap(jax.vmap(warp_layer), (None, 0))(layers, scene.texture_from_render)
        back, front = jnp.unstack(warped * scene.gains[..., None, None, None], axis=1)
        opacity = jax.vmap(warp_layer)(scene.opacity_fields, scene.field_from_render).clip(0, 1)
        noise = scene.noise_stds[:, None, None, None] * jax.random.normal(key, back.shape)
        views = jnp.rint(back + opacity * (front - back) + noise).clip(0, 255) / 255
        frames, planes = (average_pool(z, layout.supersampling) for z in (views, 1 - opacity))
        plane_masks = remove_margin(planes, layout.margin)
        return Examples(frames, scene.matrices, plane_masks, scene.is_synthetic)

    return jax.vmap(render_pair)(scenes, keys)


def remove_margin(images: Float[Array, "n H W c"], margin: int) -> Float[Array, "n h w c"]:
    inner = slice(margin, -margin or None)
    return images[:, inner, inner]


def _blur_texture(texture: UInt8[Array, "H W"], sigma: Float[Array, ""]) -> Float[Array, "H W"]:
    """Applies a Gaussian as two matmuls, whose shapes do not depend on `sigma`."""

    def build_blur_matrix(size: int) -> Array:
        positions = jnp.arange(size, dtype=jnp.float32)
        distances = (positions[:, None] - positions[None]) / jnp.maximum(sigma, _MIN_BLUR_SIGMA)
        return jax.nn.softmax(-(distances**2) / 2)

    blur_y, blur_x = map(build_blur_matrix, texture.shape)
    return blur_y @ texture.astype(jnp.float32) @ blur_x.T
