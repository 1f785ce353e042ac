"""Renders image pairs on which the aligner is often wrong, or right on little evidence.

A pair is a function of its index and the photographs. Scenes are grey, from 0 to 1.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from jaxcam.homography.features import warp_to_reference
from jaxcam.homography.greyscale import Grey, resize_image
from jaxcam.homography.result import Matrix

SHAPE_HW = _HEIGHT, _WIDTH = 360, 640
_SCENE_HW = 480, 854
_IDENTITY = np.eye(3)
_CENTRED_FROM_PIXELS = np.array([[1, 0, -_WIDTH / 2], [0, 1, -_HEIGHT / 2], [0, 0, 1]])
_CENTRED_FROM_SCENE = np.array([[1, 0, -_SCENE_HW[1] / 2], [0, 1, -_SCENE_HW[0] / 2], [0, 0, 1]])


class Pair(NamedTuple):
    a: Grey
    b: Grey
    b_from_a: Matrix | None
    """None if the images are unrelated."""


class PairRenderer:
    """Each `render_*` method returns a pair before the sensor's noise."""

    def __init__(self, photos: Sequence[Grey], rng: np.random.Generator) -> None:
        self._photos, self._rng = photos, rng
        self._photo_indices = iter(rng.permutation(len(photos)).tolist())

    def render_small_motion(self) -> Pair:
        return self._render_views(self._sample_scene(), self._sample_motion())

    def render_wide_baseline(self) -> Pair:
        rng = self._rng
        zoom, tilt = self._sample_log(0.35, 3), self._sample_log(0.4, 1)
        first, second = (cv2.getRotationMatrix2D((0, 0), x, 1) for x in rng.uniform(0, 360, 2))
        linear = zoom * first[:, :2] @ np.diag([tilt, 1]) @ second[:, :2]
        perspective = rng.normal(0, 3e-4, 2)
        motion = np.vstack([np.column_stack([linear, rng.normal(0, 60, 2)]), [*perspective, 1]])
        return self._render_views(self._sample_scene(), motion, min(zoom, 1) ** 0.5 / max(zoom, 1))

    def render_narrow_overlap(self) -> Pair:
        """A pan or a tilt that leaves 7% to 35% of the view in common."""
        rng, focal_px = self._rng, self._sample_log(500, 1500)
        axis = int(rng.random() < 0.7)
        field_of_view = 2 * np.arctan(SHAPE_HW[axis] / 2 / focal_px)
        rotation = rng.normal(0, 0.02, 3)
        rotation[axis] = rng.choice([-1, 1]) * field_of_view * (1 - self._sample_log(0.07, 0.35))
        camera = np.diag([focal_px, focal_px, 1])
        half_motion = camera @ cv2.Rodrigues(rotation / 2)[0] @ np.linalg.inv(camera)
        scene = self._sample_scene()
        if rng.random() < 0.4:
            scene[: int(rng.uniform(0.3, 0.6) * len(scene))] = 0.9
        return self._render_views(scene, half_motion @ half_motion, 0.7, half_motion)

    def render_photon_noise(self) -> Pair:
        a, b, matrix = self.render_small_motion()
        white_counts = self._sample_log(10, 1000), self._sample_log(2, 150)
        a, b = (
            (self._rng.poisson(count * image.clip(0) ** 2) / (count + 3 * count**0.5)).astype("f")
            for image, count in zip((a, b), white_counts, strict=True)
        )
        return Pair(a, b, matrix)

    def render_low_contrast(self) -> Pair:
        scene = cv2.GaussianBlur(self._sample_scene(), (0, 0), self._sample_log(0.5, 8))
        return self._render_views(self._sample_log(0.06, 0.6) * scene, self._sample_motion())

    def render_mostly_blank(self) -> Pair:
        """Texture on 2% to 30% of a smooth background."""
        mask = self._sample_mask(self._sample_log(0.02, 0.3), int(self._rng.choice([2, 4, 8, 30])))
        background = self._rng.uniform(0.05, 0.9) + 0.02 * self._sample_field(2, _SCENE_HW)
        scene = background + mask * (self._sample_scene() - background)
        return self._render_views(scene, self._sample_motion())

    def render_foreground(self) -> Pair:
        """One object covers 10% to 40% of the view, or three at different depths cover more."""
        rng, motion = self._rng, self._sample_motion()
        *images, matrix = self._render_views(self._sample_scene(), motion)
        for area in [rng.uniform(0.1, 0.4)] if rng.random() < 0.6 else [0.18] * 3:
            layer_motion = self._sample_motion(3, 25) @ motion
            layers = self._render_views(self._sample_scene(), layer_motion)
            masks = self._render_views(self._sample_mask(area, 4), layer_motion)
            for image, layer, mask in zip(images, layers, masks, strict=False):
                image += mask * (layer - image)
        return Pair(images[0], images[1], matrix)

    def render_parallax(self) -> Pair:
        """Outside a plane of 35% to 70% of the view, the depth varies continuously."""
        a, b, matrix = self.render_small_motion()
        field = self._sample_field(4, SHAPE_HW)
        relief = (field - np.quantile(field[::8, ::8], self._rng.uniform(0.35, 0.7))).clip(0)
        relief = np.sign(relief) * (1 + relief + self._sample_field(8, SHAPE_HW) ** 2)
        angle, length_px = self._rng.uniform(0, 2 * np.pi), self._sample_log(2, 8)
        flow = length_px * np.cos(angle) * relief, length_px * np.sin(angle) * relief
        return Pair(a, _warp_by_flow(b, *flow), matrix)

    def render_repeated_pattern(self) -> Pair:
        """Tiles over a faint photograph, which alone distinguishes the periods."""
        rng, scene = self._rng, self._sample_scene()
        height, width = rng.integers(12, 70, 2).tolist()
        tile = resize_image(self._sample_scene()[140:340, 330:530], (height, width))
        tiles = np.tile(tile, (len(scene) // height + 1, scene.shape[1] // width + 1))
        tiles = tiles[: len(scene), : scene.shape[1]]
        scene = tiles + self._sample_log(0.02, 0.6) * (scene - tiles)
        return self._render_views(scene, self._sample_motion(5, 90))

    def render_stripes(self) -> Pair:
        """Little or nothing determines the motion along the stripes."""
        scene = self._sample_scene()
        stripes = scene[240:241] if self._rng.random() < 0.5 else scene[:, 427:428]
        scene = stripes + self._sample_log(0.003, 0.2) * (scene - stripes)
        return self._render_views(scene, self._sample_motion())

    def render_overlay(self) -> Pair:
        """A caption or a border stays still while the scene moves."""
        return self._add_overlay(
            self._render_views(self._sample_scene(), self._sample_motion(5, 90))
        )

    def render_unrelated(self) -> Pair:
        """Two scenes, which may share a horizon or vignetting."""
        images = [self.render_small_motion().a for _ in range(2)]
        y, x = np.indices(SHAPE_HW, np.float32)
        vignette = 1 - 2 * ((x / _WIDTH - 0.5) ** 2 + (y / _HEIGHT - 0.5) ** 2)
        horizon, variant = self._rng.integers(100, 300), self._rng.integers(3)
        variants = ([x, x * vignette, np.where(y < horizon, np.float32(0.9), x)] for x in images)
        a, b = (x[variant] for x in variants)
        return Pair(a, b, None)

    def render_unrelated_overlay(self) -> Pair:
        a, b = (self.render_small_motion().a for _ in range(2))
        return self._add_overlay(Pair(a, b, None))

    def apply_cameras(self, pair: Pair) -> Pair:
        """Adds differences of lens, focus, lighting and tone, then noise and compression."""
        rng, (a, b, matrix) = self._rng, pair
        if rng.random() < 0.3:
            distortion_px = rng.uniform(0.05, 0.5)
            b = _warp_by_flow(b, *(distortion_px * self._sample_field(6, SHAPE_HW) for _ in "xy"))
        if rng.random() < 0.3:
            b = cv2.GaussianBlur(b, (0, 0), self._sample_log(0.5, 3))
        if rng.random() < 0.4:
            lighting = np.exp(rng.uniform(0, 0.2) * self._sample_field(5, SHAPE_HW))
            b = self._sample_log(0.4, 1.3) * lighting * b.clip(0) ** self._sample_log(0.6, 1.6)
        noise_std, quality = self._sample_log(0.5, 5), int(rng.integers(50, 130))

        def encode_image(image: Grey) -> Grey:
            noisy = 255 * image + noise_std * rng.standard_normal(SHAPE_HW, np.float32)
            pixels = (noisy + 0.5).clip(0, 255).astype(np.uint8)
            if quality < 100:
                jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
                pixels = np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))
            return pixels / np.float32(255)

        a, b = encode_image(a), encode_image(b)
        if matrix is not None and rng.random() < 0.5:
            return Pair(b, a, np.linalg.inv(matrix))
        return Pair(a, b, matrix)

    def _add_overlay(self, pair: Pair) -> Pair:
        rng, mask = self._rng, np.zeros(SHAPE_HW, np.uint8)
        overlay = np.full(SHAPE_HW, rng.choice([0, 30, 255]), np.uint8)
        bar_height, bar_width = rng.integers(8, 50, 2) * (rng.random(2) < (0.6, 0.3))
        mask[:bar_height] = mask[_HEIGHT - bar_height :] = 255
        mask[:, :bar_width] = mask[:, _WIDTH - bar_width :] = 255
        colour, scale = 255 - int(overlay[0, 0]), rng.uniform(0.6, 1.2)
        for y in rng.choice([30, 305, 345], rng.integers(4), replace=False):
            text = "".join(rng.choice([*"abcdefghijklmnopqrstuvwxyzABCDE0123:     "], 44))
            text, origin = text[: rng.integers(8, 44)], (int(rng.integers(10, 100)), int(y))
            cv2.putText(mask, text, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, (255,), 2)
            cv2.putText(overlay, text, origin, cv2.FONT_HERSHEY_SIMPLEX, scale, (colour,), 2)
        a, b = (x + mask / np.float32(255) * (overlay / np.float32(255) - x) for x in pair[:2])
        return Pair(a, b, pair.b_from_a)

    def _render_views(
        self, scene: Grey, motion: Matrix, scale: float = 1, pose: Matrix = _IDENTITY
    ) -> Pair:
        """`motion` maps a to b, in pixels from the centre. `pose` and `scale` map a to `scene`."""
        pose = np.diag([scale, scale, 1]) @ pose
        # A subpixel offset makes both views equally sharp.
        scene_from_a = np.linalg.inv(_CENTRED_FROM_SCENE) @ pose @ _CENTRED_FROM_PIXELS
        scene_from_a = [[1, 0, 0.3], [0, 1, 0.3], [0, 0, 1]] @ scene_from_a
        b_from_a = np.linalg.inv(_CENTRED_FROM_PIXELS) @ motion @ _CENTRED_FROM_PIXELS
        views = scene_from_a, scene_from_a @ np.linalg.inv(b_from_a)
        a, b = (warp_to_reference(scene, view, SHAPE_HW) for view in views)
        return Pair(a, b, b_from_a)

    def _sample_scene(self) -> Grey:
        """Returns a crop of a photograph that this pair has not used yet."""
        photo = self._photos[next(self._photo_indices)]
        scale = min(np.divide(photo.shape, _SCENE_HW)) * self._rng.uniform(0.8, 1)
        height, width = (int(scale * side) for side in _SCENE_HW)
        top, left = self._rng.integers(np.subtract(photo.shape, (height, width)) + 1)
        return resize_image(photo[top : top + height, left : left + width], _SCENE_HW).copy()

    def _sample_motion(self, min_shift_px: float = 2, max_shift_px: float = 40) -> Matrix:
        rng, angle = self._rng, self._rng.uniform(0, 2 * np.pi)
        shift = self._sample_log(min_shift_px, max_shift_px) * np.array(
            [np.cos(angle), np.sin(angle)]
        )
        corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (_WIDTH / 2, _HEIGHT / 2)
        moved = corners + shift + rng.normal(0, self._sample_log(0.3, 4), (4, 2))
        return cv2.getPerspectiveTransform(corners.astype(np.float32), moved.astype(np.float32))

    def _sample_mask(self, area: float, cell_count: int) -> Grey:
        """Returns blobs that cover the fraction `area` of the middle of a scene."""
        field = self._sample_field(cell_count, _SCENE_HW)
        return (field > np.quantile(field[60:-60:4, 107:-107:4], 1 - area)).astype(np.float32)

    def _sample_field(self, cell_count: int, shape_hw: tuple[int, int]) -> Grey:
        values = self._rng.standard_normal((cell_count, cell_count * 3 // 2), np.float32)
        return cv2.resize(values, shape_hw[::-1], interpolation=cv2.INTER_CUBIC)

    def _sample_log(self, low: float, high: float) -> float:
        return float(np.exp(self._rng.uniform(np.log(low), np.log(high))))


KINDS: dict[str, Callable[[PairRenderer], Pair]] = {
    name.removeprefix("render_").replace("_", " "): method
    for name, method in vars(PairRenderer).items()
    if name.startswith("render_")
}


def render_pair(photos: Sequence[Grey], index: int) -> tuple[str, Pair]:
    """Returns a kind and a pair. Consecutive indices cycle through the kinds."""
    kind = list(KINDS)[index % len(KINDS)]
    renderer = PairRenderer(photos, np.random.default_rng(index))
    return kind, renderer.apply_cameras(KINDS[kind](renderer))


def _warp_by_flow(image: Grey, flow_x: Grey, flow_y: Grey) -> Grey:
    y, x = np.indices(SHAPE_HW, np.float32)
    x, y = (x + flow_x).astype(np.float32), (y + flow_y).astype(np.float32)
    return cv2.remap(image, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
