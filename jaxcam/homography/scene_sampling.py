"""Draws the parameters of training pairs on the host. `scene_rendering` makes their pixels."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from jaxcam.geometry.homographies import build_resize_matrix
from jaxcam.homography.config import ShapeHW
from jaxcam.homography.scene_rendering import FrameLayout, Scenes
from jaxcam.synthetic.planes import TEXTURE_BLUR_SIGMA, PlaneSceneSampler, get_canvas_margin

Textures = Sequence[UInt8[np.ndarray, "H W"]]

_FIELD_HW = 32, 32
_CROP_FRACTIONS = 0.75, 1
_TEXTURE_ZOOMS = 1.01, 1.3


def get_texture_shape(layout: FrameLayout) -> ShapeHW:
    """Returns the size at which frames are cached. It leaves room for the views to move."""
    height, width = layout.render_hw
    return height + 2 * get_canvas_margin(width), width + 2 * get_canvas_margin(width)


def sample_real_scene(pair: Textures, rng: np.random.Generator, layout: FrameLayout) -> Scenes:
    """Applies one random crop and horizontal flip to both frames of `pair`."""
    fraction, directions = rng.uniform(*_CROP_FRACTIONS), (rng.choice((1, -1)), 1)
    crop = _sample_crop(rng, pair[0].shape, layout.render_hw, fraction, directions)
    identities = np.stack([np.eye(3)] * 2)
    return _build_scene(
        textures=np.stack(pair),
        blur_sigmas=np.zeros(2),
        texture_from_render=np.broadcast_to(crop, (2, 2, 3, 3)),
        opacity_fields=np.stack([np.zeros(_FIELD_HW), np.ones(_FIELD_HW)]),
        field_from_render=identities,
        gains=np.ones((2, 2)),
        noise_stds=np.zeros(2),
        matrices=identities,
        is_synthetic=np.array(False),
    )


def sample_synthetic_scene(
    textures: Textures, rng: np.random.Generator, category: str, layout: FrameLayout
) -> Scenes:
    """Draws a scene as `plane_pair` does. `textures` are the plane's and the foreground's."""
    render_hw, texture_hw = layout.render_hw, textures[0].shape
    sampler = PlaneSceneSampler(rng, *render_hw, category)
    a_from_plane, b_from_a = sampler.sample_plane_motion()
    b_from_a_by_layer = b_from_a, sampler.sample_parallax() @ b_from_a
    plane_from_view = np.linalg.inv(np.array([[np.eye(3)] * 2, b_from_a_by_layer]) @ a_from_plane)
    canvas_from_plane = _build_translation(get_canvas_margin(render_hw[1]))
    texture_from_canvas = [
        _sample_crop(rng, texture_hw, texture_hw, 1 / zoom, rng.choice((1, -1), 2))
        for zoom in rng.uniform(*_TEXTURE_ZOOMS, 2)
    ]
    crop_from_render = _build_translation(-layout.margin) @ build_resize_matrix(
        render_hw, layout.frame_hw
    )
    matrix = crop_from_render @ b_from_a @ np.linalg.inv(crop_from_render)
    layer_gains = 1, sampler.sample_foreground_gain()
    return _build_scene(
        textures=np.stack(textures),
        blur_sigmas=np.hypot(TEXTURE_BLUR_SIGMA, [sampler.sample_plane_blur(), 0]),
        texture_from_render=texture_from_canvas @ canvas_from_plane @ plane_from_view,
        opacity_fields=np.stack([_sample_opacity_field(sampler)] * 2),
        field_from_render=build_resize_matrix(render_hw, _FIELD_HW) @ plane_from_view[:, 1],
        gains=np.outer([sampler.sample_gain() for _ in range(2)], layer_gains),
        noise_stds=np.array([sampler.sample_noise_std() for _ in range(2)]),
        matrices=np.array([matrix, np.linalg.inv(matrix)]),
        is_synthetic=np.array(True),
    )


def _sample_opacity_field(sampler: PlaneSceneSampler) -> Float[np.ndarray, "rows columns"]:
    """Returns a field that spans the view, and crosses from 0 to 1 in about one of its pixels."""
    if not sampler.has_foreground:
        return np.zeros(_FIELD_HW)
    field = cv2.resize(sampler.sample_coarse_field(), _FIELD_HW, interpolation=cv2.INTER_CUBIC)
    threshold = np.quantile(field, 1 - sampler.sample_coverage())
    slope_per_pixel = abs(np.diff(field)).mean() * _FIELD_HW[1] / sampler.width
    return 0.5 + (field - threshold) / slope_per_pixel


def _sample_crop(
    rng: np.random.Generator,
    texture_hw: tuple[int, ...],
    target_hw: tuple[int, ...],
    fraction: float,
    directions_xy: Sequence[int] | np.ndarray,
) -> Float[np.ndarray, "3 3"]:
    """Maps a target to `fraction` of each side of the texture. A direction of -1 flips an axis."""
    texture_wh, target_wh = np.array(texture_hw[::-1]), np.array(target_hw[::-1])
    centre = (texture_wh - 1) / 2 + (1 - fraction) * texture_wh * rng.uniform(-0.5, 0.5, 2)
    scales = fraction * texture_wh / target_wh * directions_xy
    matrix = np.diag([*scales, 1])
    matrix[:2, 2] = centre - scales * (target_wh - 1) / 2
    return matrix


def _build_translation(offset: int) -> Float[np.ndarray, "3 3"]:
    return np.array([[1.0, 0, offset], [0, 1, offset], [0, 0, 1]])


def _build_scene(**arrays: np.ndarray) -> Scenes:
    """Casts the float64 `arrays` to float32."""
    fields: dict[str, Any] = {
        name: x.astype(np.float32) if x.dtype == np.float64 else x for name, x in arrays.items()
    }
    return Scenes(**fields)
