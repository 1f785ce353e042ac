"""Two views of a plane under a known homography, with an independently moving foreground."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from jaxcam.synthetic.textures import sample_photo_texture


class _CategorySettings(NamedTuple):
    foreground_fractions: tuple[float, float] = 0, 0
    blur_fraction: float = 0
    """The Gaussian's maximum sigma, as a fraction of the width."""
    gain: float = 1
    noise_std: float = 1.5


# The categories of the CA-Unsupervised benchmark.
_SETTINGS_BY_CATEGORY = {
    "regular": _CategorySettings(),
    "low texture": _CategorySettings(blur_fraction=0.008, gain=0.6, noise_std=2),
    "low light": _CategorySettings(gain=0.2, noise_std=3),
    "small foreground": _CategorySettings(foreground_fractions=(0.05, 0.2)),
    "large foreground": _CategorySettings(foreground_fractions=(0.25, 0.42)),
}
CATEGORIES = tuple(_SETTINGS_BY_CATEGORY)

TEXTURE_BLUR_SIGMA = 0.6

_MARGIN_FRACTION = 0.125
_RESAMPLING_FRACTIONS = 0.002, 0.004
_SHIFT_FRACTIONS = 0.004, 0.07
_PARALLAX_FRACTIONS = 0.004, 0.04


class PlanePair(NamedTuple):
    a: UInt8[np.ndarray, "h w 1"]
    b: UInt8[np.ndarray, "h w 1"]
    b_from_a: Float[np.ndarray, "3 3"]
    planes: Float[np.ndarray, "2 h w"]
    """The fraction of each pixel of `a`, and of `b`, that shows the plane."""


def get_canvas_margin(width: int) -> int:
    """Returns the pixels of texture on each side of a view that is `width` pixels wide."""
    return round(_MARGIN_FRACTION * width)


class PlaneSceneSampler:
    """Draws the random parameters of one scene of `category`, for any renderer."""

    def __init__(self, rng: np.random.Generator, height: int, width: int, category: str) -> None:
        self._rng, self._settings = rng, _SETTINGS_BY_CATEGORY[category]
        self.height, self.width = height, width
        self.has_foreground = self._settings.foreground_fractions[1] > 0

    def sample_plane_blur(self) -> float:
        """Returns a Gaussian's sigma in pixels, or 0."""
        max_sigma = self._settings.blur_fraction * self.width
        return max_sigma and max_sigma * self._rng.uniform(0.5, 1)

    def sample_plane_motion(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns `a_from_plane` and `b_from_a`. Both views are resampled, to be equally sharp."""
        a_from_plane = self._sample_homography(_RESAMPLING_FRACTIONS)
        return a_from_plane, self._sample_homography(_SHIFT_FRACTIONS)

    def sample_parallax(self) -> np.ndarray:
        """Returns the foreground's motion relative to the plane, in the second view."""
        return self._sample_homography(_PARALLAX_FRACTIONS)

    def sample_coarse_field(self) -> np.ndarray:
        """Returns a few values, whose highest region after interpolation is the foreground."""
        return self._rng.normal(size=self._rng.integers(3, 7, 2))

    def sample_coverage(self) -> float:
        return self._rng.uniform(*self._settings.foreground_fractions)

    def sample_foreground_gain(self) -> float:
        return self._rng.uniform(0.6, 1.2)

    def sample_gain(self) -> float:
        return self._settings.gain * self._rng.uniform(0.85, 1.15)

    def sample_noise_std(self) -> float:
        return self._settings.noise_std * self._rng.uniform(0.5, 1.3)

    def _sample_homography(self, fractions: tuple[float, float]) -> np.ndarray:
        rng, height, width = self._rng, self.height, self.width
        shift_px = width * np.exp(rng.uniform(np.log(fractions[0]), np.log(fractions[1])))
        corners = np.array([[0, 0], [width, 0], [0, height], [width, height]], np.float32)
        rotation = rng.normal(0, 0.4) * (corners - corners[3] / 2) @ [[0, 1], [-1, 0]] / width
        offsets = shift_px * (rng.normal(0, 0.6, 2) + rotation + rng.normal(0, 0.15, (4, 2)))
        return cv2.getPerspectiveTransform(corners, (corners + offsets).astype(np.float32))


def plane_pair(
    rng: np.random.Generator,
    height: int,
    width: int,
    category: str,
    photos: Sequence[np.ndarray] = (),
) -> PlanePair:
    """Renders two grey views of a plane, with the homography between them.

    Args:
        rng: The source of the textures, the motion and the noise.
        height: Image height in pixels.
        width: Image width in pixels.
        category: "regular", "low texture", "low light", "small foreground" or "large foreground".
        photos: RGB images to crop the textures from. Without any, textures are procedural.
    """
    sampler, margin = PlaneSceneSampler(rng, height, width, category), get_canvas_margin(width)
    canvas_shape = height + 2 * margin, width + 2 * margin

    def sample_texture() -> np.ndarray:
        grey = cv2.cvtColor(sample_photo_texture(rng, *canvas_shape, photos), cv2.COLOR_RGB2GRAY)
        flipped = grey[:: rng.choice((1, -1)), :: rng.choice((1, -1))].astype(np.float32)
        return cv2.GaussianBlur(flipped, (0, 0), TEXTURE_BLUR_SIGMA)

    def warp_layer(layer: np.ndarray, view: np.ndarray) -> np.ndarray:
        from_canvas = view @ [[1, 0, -margin], [0, 1, -margin], [0, 0, 1]]
        flags = {"flags": cv2.INTER_LINEAR, "borderMode": cv2.BORDER_REFLECT}
        return cv2.warpPerspective(layer, from_canvas, (width, height), **flags)

    plane = sample_texture()
    if sigma := sampler.sample_plane_blur():
        plane = cv2.GaussianBlur(plane, (0, 0), sigma)
    a_from_plane, b_from_a = sampler.sample_plane_motion()
    views = [warp_layer(plane, a_from_plane), warp_layer(plane, b_from_a @ a_from_plane)]
    planes = np.ones((2, height, width), np.float32)
    if sampler.has_foreground:
        foreground = sample_texture() * sampler.sample_foreground_gain()
        coarse_field = sampler.sample_coarse_field()
        field = cv2.resize(coarse_field, canvas_shape[::-1], interpolation=cv2.INTER_CUBIC)
        visible = field[margin:-margin:4, margin:-margin:4]
        threshold = np.quantile(visible, 1 - sampler.sample_coverage())
        mask = (field > threshold).astype(np.float32)
        b_from_foreground = sampler.sample_parallax() @ b_from_a @ a_from_plane
        for index, view in enumerate((a_from_plane, b_from_foreground)):
            planes[index] -= warp_layer(mask, view)
            views[index] += (1 - planes[index]) * (warp_layer(foreground, view) - views[index])

    def apply_gain_and_noise(view: np.ndarray) -> np.ndarray:
        noise = sampler.sample_noise_std() * rng.standard_normal(view.shape, np.float32)
        values = sampler.sample_gain() * view + noise
        return np.clip(values + 0.5, 0, 255).astype(np.uint8)[..., None]

    return PlanePair(
        apply_gain_and_noise(views[0]), apply_gain_and_noise(views[1]), b_from_a, planes
    )
