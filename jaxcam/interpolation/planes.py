"""The planar frame representation that arrays and video frames share, and its colour conversions.

A frame is a tuple of plane groups. A group holds the planes of one resolution: 4:2:0 video has
the groups "y" and "uv", and an RGB array has the single group "rgb".
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped

from jaxcam.ops.grids import FeatureMap, average_pool
from jaxcam.ops.pixels import get_white_level, quantize_pixels

PlanarFrames = tuple[Shaped[Array, "n _channels _h _w"], ...]

# BT.709, with chroma in [-0.5, 0.5]. A round trip is the identity whatever the video's matrix.
_YUV_FROM_RGB = (0.2126, 0.7152, 0.0722), (-0.1146, -0.3854, 0.5), (0.5, -0.4542, -0.0458)
_RGB_FROM_YUV = (1, 0, 1.5748), (1, -0.1873, -0.4681), (1, 1.8556, 0)
_ARRAY_CHANNELS = {1: "y", 2: "ya", 3: "rgb", 4: "rgba"}
_TRANSPARENT_LUMA = -0.25


class PlaneGroup(NamedTuple):
    channels: str
    """One letter of "rgbyuva" for each plane. "a" is alpha."""
    spacing_xy: tuple[int, int] = (1, 1)
    """The distance between samples, in pixels."""


class FrameLayout(NamedTuple):
    groups: tuple[PlaneGroup, ...]
    white_level: float


def get_array_layout(channel_count: int, dtype: DTypeLike) -> FrameLayout:
    return FrameLayout((PlaneGroup(_ARRAY_CHANNELS[channel_count]),), get_white_level(dtype))


def to_planar[Frames: (np.ndarray, Array)](frames: Frames) -> tuple[Frames]:
    """Converts `[..., H, W, C]` to a single group `[..., C, H, W]`."""
    return (frames.swapaxes(-1, -2).swapaxes(-2, -3),)


def from_planar(frames: tuple[Shaped[Array, "*batch c h w"], ...]) -> Shaped[Array, "*batch h w c"]:
    [group] = frames
    return group.swapaxes(-3, -2).swapaxes(-2, -1)


def convert_to_yuv(frames: PlanarFrames, layout: FrameLayout, factor: int = 1) -> FeatureMap:
    """Returns luma in [0, 1] and chroma in [-0.5, 0.5], downscaled by `factor`.

    Frames with alpha are composited over a negative luma, so that every outline has contrast.
    """
    channels = _resample_channels(frames, layout, factor)
    if "r" in channels:
        y, u, v = _transform_colors(_YUV_FROM_RGB, [channels[c] for c in "rgb"])
    else:
        y, u, v = _get_centered_yuv(channels)
    if (alpha := channels.get("a")) is not None:
        y, u, v = alpha * y + (1 - alpha) * _TRANSPARENT_LUMA, alpha * u, alpha * v
    return jnp.stack([y, u, v], axis=-1)


def convert_to_rgb(frames: PlanarFrames, layout: FrameLayout) -> FeatureMap:
    """Returns RGB in [0, 1] at full resolution."""
    channels = _resample_channels(frames, layout, 1)
    if "r" in channels:
        return jnp.stack([channels[name] for name in "rgb"], axis=-1)
    return jnp.stack(_transform_colors(_RGB_FROM_YUV, _get_centered_yuv(channels)), axis=-1)


def replace_colors(
    frames: PlanarFrames, rgb: FeatureMap, layout: FrameLayout, dtype: DTypeLike
) -> PlanarFrames:
    """Returns `rgb` in `layout` and `dtype`, with the alpha plane of `frames` if it has one."""
    channels: dict[str, Array] = dict(zip("rgb", jnp.unstack(rgb, axis=-1), strict=True))
    y, u, v = _transform_colors(_YUV_FROM_RGB, list(channels.values()))
    channels |= {"y": y, "u": u + 0.5, "v": v + 0.5}

    def downsample_channel(name: str, plane: Array, spacing_xy: tuple[int, int]) -> Array:
        if name == "a":
            return plane
        (_, rows, columns), (step_x, step_y) = plane.shape, spacing_xy
        padding = (0, 0), (0, rows * step_y - rgb.shape[1]), (0, columns * step_x - rgb.shape[2])
        blocks = jnp.pad(channels[name], padding, "edge").reshape(-1, rows, step_y, columns, step_x)
        return layout.white_level * blocks.mean(axis=(2, 4))

    groups = (
        [downsample_channel(name, planes[:, i], spacing_xy) for i, name in enumerate(names)]
        for planes, (names, spacing_xy) in zip(frames, layout.groups, strict=True)
    )
    return tuple(quantize_planes(jnp.stack(group, axis=1), layout, dtype) for group in groups)


def quantize_planes(values: Float[Array, "*shape"], layout: FrameLayout, dtype: DTypeLike) -> Array:
    """Casts to `dtype`, and saturates at 0 and at the layout's white level."""
    if jnp.issubdtype(dtype, jnp.floating):
        values = jnp.clip(values, 0, layout.white_level)
    return quantize_pixels(values, dtype, white=layout.white_level)


def _resample_channels(
    frames: PlanarFrames, layout: FrameLayout, factor: int
) -> dict[str, Float[Array, "n h w"]]:
    """Returns every channel in [0, 1], at the frame's resolution divided by `factor`."""
    height, width = (-(-side // factor) for side in frames[0].shape[2:])
    channels = {}
    for planes, (names, (step_x, step_y)) in zip(frames, layout.groups, strict=True):
        divisor = math.gcd(factor, step_x, step_y)
        x = planes.reshape(-1, *planes.shape[2:], 1).astype(jnp.float32) / layout.white_level
        x = x.repeat(step_y // divisor, axis=1).repeat(step_x // divisor, axis=2)
        x = average_pool(x, factor // divisor)[:, :height, :width]
        x = x.reshape(-1, len(names), height, width)
        channels.update(zip(names, jnp.unstack(x, axis=1), strict=True))
    return channels


def _get_centered_yuv(channels: dict[str, Array]) -> list[Array]:
    luma = channels["y"]
    if "u" not in channels:
        return [luma, jnp.zeros_like(luma), jnp.zeros_like(luma)]
    return [luma, channels["u"] - 0.5, channels["v"] - 0.5]


def _transform_colors(matrix: tuple[tuple[float, ...], ...], colors: list[Array]) -> list[Array]:
    """Written out, because accelerators round the inputs of a matmul."""
    return [i * colors[0] + j * colors[1] + k * colors[2] for i, j, k in matrix]
