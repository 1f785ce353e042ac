"""Procedural textures: uint8 RGBA, with colour premultiplied by alpha."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float, UInt8

Texture = UInt8[np.ndarray, "h w 4"]


def generate_fractal_noise(
    rng: np.random.Generator, height: int, width: int
) -> Float[np.ndarray, "h w"]:
    """Returns unit-variance noise with octaves from 3 to 96 pixels."""
    noise = np.zeros((height, width), np.float32)
    for scale in (3, 6, 12, 24, 48, 96):
        coarse = rng.standard_normal((height // scale + 2, width // scale + 2), np.float32)
        noise += scale**0.25 * cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
    return noise / noise.std()


def generate_sky(rng: np.random.Generator, height: int, width: int) -> Texture:
    """Returns an opaque blue gradient with thin cloud."""
    row_fraction = np.linspace(0, 1, height)[:, None, None]
    blue = np.array([50, 110, 200]) + row_fraction * np.array([190, 150, 70])
    cloud = np.clip(0.2 + 0.18 * generate_fractal_noise(rng, height, width), 0, 1)[..., None]
    rgb = np.clip(blue + cloud * (255 - blue), 0, 255)
    return np.dstack([rgb, np.full((height, width), 255)]).astype(np.uint8)


def generate_skyline(rng: np.random.Generator, height: int, width: int) -> Texture:
    """Returns buildings with windows, transparent above their roofs."""
    canvas = np.zeros((height, width, 4), np.uint8)
    left = 0
    while left < width:
        right = left + int(rng.uniform(0.06, 0.14) * height)
        roof_row = int(rng.uniform(0.3, 0.48) * height)
        wall_rgb = rng.uniform(90, 190) + rng.uniform(-25, 25, 3)
        canvas[roof_row:, left:right] = (*wall_rgb, 255)
        window_spacing = max(4, int(rng.uniform(0.015, 0.025) * height))
        side = window_spacing // 2
        for y in range(roof_row + side, height, window_spacing):
            for x in range(left + side, right - side, window_spacing):
                canvas[y : y + side, x : x + side, :3] = wall_rgb * rng.uniform(0.2, 1.15)
        left = right
    return _add_grain_and_blur(rng, canvas, 5)


def generate_hedge(rng: np.random.Generator, height: int, width: int) -> Texture:
    """Returns foliage in the lower third, transparent above it."""
    canvas = np.zeros((height, width, 4), np.uint8)
    canvas[int(0.68 * height) :] = (50, 95, 40, 255)
    for _ in range(1200 * width // height):
        centre = int(rng.uniform(0, width)), int(rng.uniform(0.64, 1) * height)
        leaf_rgb = rng.uniform(0.5, 1.5) * np.array([rng.uniform(50, 100), 125, 50])
        radius = max(1, int(rng.uniform(0.004, 0.014) * height))
        cv2.circle(canvas, centre, radius, (*leaf_rgb.tolist(), 255), cv2.FILLED)
    return _add_grain_and_blur(rng, canvas, 9)


def generate_balloon(rng: np.random.Generator, height: int, width: int, radius: int) -> Texture:
    """Returns a centred, striped disc of `radius` pixels on a transparent background."""
    y, x = np.mgrid[:height, :width] - np.array([height, width])[:, None, None] / 2
    longitude = np.arcsin(np.clip(x / np.sqrt(np.maximum(radius**2 - y**2, 1)), -1, 1))
    stripes = np.array([[215, 50, 45], [245, 200, 70]])[np.floor(3 * longitude).astype(int) % 2]
    alpha = 255 * (np.hypot(x, y) < radius)
    return _add_grain_and_blur(rng, np.dstack([stripes, alpha]).astype(np.uint8), 14)


def generate_dead_leaves(rng: np.random.Generator, height: int, width: int) -> Texture:
    """Returns an opaque dead-leaves image, whose statistics resemble a photograph's."""
    base, contrast = rng.uniform(60, 190, 3), rng.uniform(10, 50)
    canvas = np.full((height, width, 4), (*base, 255), np.uint8)
    for _ in range(height * width // 300):
        centre = int(rng.integers(width)), int(rng.integers(height))
        radius = int(min(rng.pareto(1.5) * 5 + 2, height / 3))
        colour = base + contrast * (rng.normal() + 0.3 * rng.normal(size=3))
        cv2.circle(canvas, centre, radius, (*colour.tolist(), 255), cv2.FILLED)
    return _add_grain_and_blur(rng, canvas, rng.uniform(0, 6))


def generate_blob_mask(rng: np.random.Generator, offset_xy: np.ndarray, scale: float) -> np.ndarray:
    """Returns the antialiased alpha, at `offset_xy` from its centre, of a star-shaped region."""
    x, y = np.moveaxis(offset_xy, -1, 0)
    angle = np.arctan2(y, x)
    lobes = sum(rng.normal(0, 0.4 / k) * np.cos(k * angle + rng.uniform(0, 7)) for k in range(2, 7))
    return np.clip(rng.uniform(0.08, 0.3) * scale * np.exp(lobes) - np.hypot(x, y), 0, 1)


def sample_photo_texture(
    rng: np.random.Generator, height: int, width: int, photos: Sequence[np.ndarray]
) -> UInt8[np.ndarray, "h w 3"]:
    """Returns a random crop of one of the RGB `photos`, or dead leaves if there are none."""
    if not photos:
        return generate_dead_leaves(rng, height, width)[..., :3]
    photo = photos[int(rng.integers(len(photos)))]
    zoom = rng.uniform(1.01, 1.3) * max(height / photo.shape[0], width / photo.shape[1])
    photo = cv2.resize(
        photo, None, None, zoom, zoom, cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    )
    top, left = rng.integers(np.subtract(photo.shape[:2], (height, width)) + 1)
    return photo[top : top + height, left : left + width]


def _add_grain_and_blur(rng: np.random.Generator, canvas: Texture, grain: float) -> Texture:
    """Adds noise of standard deviation `grain`, premultiplies, and blurs to prevent aliasing."""
    rgb = canvas[..., :3] + grain * generate_fractal_noise(rng, *canvas.shape[:2])[..., None]
    premultiplied = np.clip(rgb, 0, 255) * (canvas[..., 3:] / 255)
    return cv2.GaussianBlur(np.dstack([premultiplied, canvas[..., 3]]), (0, 0), 0.7).astype(
        np.uint8
    )
