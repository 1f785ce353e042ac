"""Ray-casts textured planes and a skybox, for a rolling-shutter camera with any lens.

Camera axes are x right, y down and z forward. Every row has its own time and pose.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt8, UInt32

from jaxcam.ops.compilation import jit_stage
from jaxcam.ops.pixels import quantize_pixels
from jaxcam.ops.taps import sum_terms
from jaxcam.ops.textures import mirror_coordinates, pack_rgba, sample_rgba_texture
from jaxcam.synthetic.textures import Texture

# In texels. The faces along z, x and y show different parts of the skybox's texture.
_FACE_OFFSETS = 256, 100, 400
# A ground plane is transparent beyond this distance, where its texture would alias.
_FADE_END_M, _FADE_LENGTH_M = 15, 5
_MIN_OCCLUDING_ALPHA = 250


class TexturedPlane(NamedTuple):
    texture: Texture
    texel_from_world: Float[np.ndarray, "3 3"]
    """Maps an offset in metres to texture column, texture row and distance from the plane."""
    centre_m: Float[np.ndarray, "3"]
    """The position of the texture's centre at time 0."""
    velocity_m_s: Float[np.ndarray, "3"]
    is_ground: bool = False
    """Whether the texture repeats by reflection, and fades with distance."""


class Skybox(NamedTuple):
    """A cube at infinity, whose texture repeats by reflection."""

    texture: Texture
    focal_texels: float
    """Texels from the centre of a face to its edge."""


class CameraPoses(NamedTuple):
    world_from_camera: Float[np.ndarray, "rows 3 3"]
    position_m: Float[np.ndarray, "rows 3"]


class Renderer:
    """Holds a scene on the device, and renders frames of it.

    Args:
        rays: The direction of each pixel in camera axes, of any length.
        planes: In back-to-front order. All textures, including the skybox's, have one size.
        skybox: Drawn behind the planes. Without one, the background is black.
    """

    def __init__(
        self,
        rays: Float[np.ndarray, "h w 3"],
        planes: Sequence[TexturedPlane],
        skybox: Skybox | None = None,
    ) -> None:
        textures = [layer.texture for layer in (*planes, skybox) if layer]
        # The device reads textures from one array, so a plane carries only its index in it.
        indexed = [plane._replace(texture=np.int32(i)) for i, plane in enumerate(planes)]  # pyrefly: ignore
        self._frame_shape = rays.shape
        self._scene = jax.device_put(
            (
                np.moveaxis(rays, -1, 0).astype(np.float32),
                pack_rgba(np.stack(textures)),
                jax.tree.map(lambda *fields: np.stack(fields), *indexed) if planes else None,
                skybox and np.float32(skybox.focal_texels),
            )
        )

    def render_frames(
        self,
        row_times_s: Float[np.ndarray, "frames h"],
        compute_poses: Callable[[np.ndarray], CameraPoses],
    ) -> UInt8[np.ndarray, "frames h w 3"]:
        """Renders RGB frames. `compute_poses` maps one frame's row times to its poses."""
        frames = np.empty((len(row_times_s), *self._frame_shape), np.uint8)
        for frame, times_s in zip(frames, row_times_s, strict=True):
            frame[:] = _render_frame(*self._scene, compute_poses(times_s), times_s)
        return frames


@jit_stage
def _render_frame(
    rays: Float[Array, "3 h w"],
    textures: UInt32[Array, "count rows columns"],
    planes: TexturedPlane | None,
    skybox_focal_texels: Array | None,
    poses: CameraPoses,
    times_s: Float[Array, "h"],
) -> UInt8[Array, "h w 3"]:
    """`planes` is stacked on a leading axis. The skybox has the last texture."""
    texture_size = textures.shape[:0:-1]

    def transform_rays(matrices: Array) -> list[Array]:
        return [sum_terms([matrices[:, i, j, None] * rays[j] for j in range(3)]) for i in range(3)]

    def sample_skybox(focal_texels: Array) -> list[Array]:
        x, y, z = transform_rays(jnp.asarray(poses.world_from_camera))
        faces_z, faces_x = (abs(z) >= abs(x)) & (abs(z) >= abs(y)), abs(x) >= abs(y)
        depth, *face_uv, offset = (
            jnp.where(faces_z, z_value, jnp.where(faces_x, x_value, y_value))
            for z_value, x_value, y_value in ((z, x, y), (x, z, x), (y, y, z), _FACE_OFFSETS)
        )
        u, v = (
            mirror_coordinates(focal_texels * coordinate / depth + offset, size)
            for coordinate, size in zip(face_uv, texture_size, strict=True)
        )
        return sample_rgba_texture(textures, len(textures) - 1, u, v)[:3]

    def blend_plane(
        buffers: tuple[list[Array], Array], plane: TexturedPlane
    ) -> tuple[tuple[list[Array], Array], None]:
        rgb, depth_buffer = buffers
        centres_m = plane.centre_m[None] + times_s[:, None] * plane.velocity_m_s[None]
        offsets_m = poses.position_m - centres_m
        origin = jnp.matmul(plane.texel_from_world, offsets_m.T, precision="highest")[..., None]
        direction = transform_rays(
            jnp.einsum(
                "ij,hjk->hik", plane.texel_from_world, poses.world_from_camera, precision="highest"
            )
        )
        distance = jnp.nan_to_num(-origin[2] / direction[2])

        def compute_texel(axis: int) -> Array:
            size = texture_size[axis]
            texel = origin[axis] + distance * direction[axis] + size / 2
            return jnp.where(plane.is_ground, mirror_coordinates(texel, size), texel)

        rgba = sample_rgba_texture(textures, plane.texture, compute_texel(0), compute_texel(1))  # pyrefly: ignore
        fade = jnp.clip((_FADE_END_M - distance) / _FADE_LENGTH_M, 0, 1)
        is_visible = (distance > 0) & (distance < depth_buffer)
        opacity = jnp.where(is_visible, jnp.where(plane.is_ground, fade, 1), 0)
        *foreground, alpha = (channel * opacity for channel in rgba)
        rgb = [
            front + (1 - alpha / 255) * back for front, back in zip(foreground, rgb, strict=True)
        ]
        return (rgb, jnp.where(alpha > _MIN_OCCLUDING_ALPHA, distance, depth_buffer)), None

    black = [jnp.zeros_like(rays[0])] * 3
    rgb = black if skybox_focal_texels is None else sample_skybox(skybox_focal_texels)
    if planes is not None:
        (rgb, _), _ = lax.scan(blend_plane, (rgb, jnp.full_like(rays[0], jnp.inf)), planes)
    return jnp.stack([quantize_pixels(channel, jnp.uint8) for channel in rgb], axis=-1)
