"""Image pairs of layers under affine motion, with ground-truth optical flow."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from jaxcam.synthetic.textures import generate_blob_mask, sample_photo_texture

RgbImage = UInt8[np.ndarray, "h w 3"]

_MAX_CUTOUTS = 5
_NOISE_STD = 1.5


class FlowPair(NamedTuple):
    """`a[p]` corresponds to `b[p + flow_xy[p]]`, unless that is occluded or outside the frame."""

    a: RgbImage
    b: RgbImage
    flow_xy: Float[np.ndarray, "h w 2"]


def render_flow_pair(
    seed: int, height: int, width: int, *, max_motion_px: float, photos: Sequence[RgbImage] = ()
) -> FlowPair:
    """Layers move by up to about `max_motion_px`. Without `photos`, textures are procedural."""
    rng = np.random.default_rng(seed)
    margin = int(2 * max_motion_px) + 4
    size = np.array([width, height]) + 2 * margin
    crop = np.s_[margin:-margin, margin:-margin]
    pixels = np.dstack(np.meshgrid(*map(np.arange, size))).astype(np.float32)
    a, b = np.zeros((2, size[1], size[0], 3), np.float32)
    flow = np.zeros_like(pixels)
    for layer in range(1 + rng.integers(2, _MAX_CUTOUTS + 1)):
        centre = margin + rng.random(2) * (width, height) if layer else size / 2
        alpha = (
            generate_blob_mask(rng, pixels - centre, min(height, width))
            if layer
            else np.ones(size[::-1])
        )
        rgba = np.dstack(
            [sample_photo_texture(rng, int(size[1]), int(size[0]), photos), alpha]
        ).astype(np.float32)
        # At the border, the linear part displaces about half as much as the translation.
        linear = rng.uniform(-1, 1, (2, 2)) * max_motion_px / max(height, width)
        translation = rng.uniform(-1, 1, 2) * max_motion_px * rng.random()
        matrix = np.column_stack([np.eye(2) + linear, translation - linear @ centre])
        warped = cv2.warpAffine(
            rgba, matrix, size.tolist(), None, cv2.INTER_LANCZOS4, cv2.BORDER_REPLICATE
        )
        for frame, layer_rgba in ((a, rgba), (b, warped)):
            frame += np.clip(layer_rgba[..., 3:], 0, 1) * (layer_rgba[..., :3] - frame)
        flow[alpha > 0.5] = ((pixels - centre) @ linear.T + translation)[alpha > 0.5]

    def crop_and_add_noise(frame: np.ndarray) -> RgbImage:
        noisy = frame[crop] + rng.normal(0, _NOISE_STD, (height, width, 3))
        return np.clip(noisy.round(), 0, 255).astype(np.uint8)

    return FlowPair(crop_and_add_noise(a), crop_and_add_noise(b), flow[crop].copy())
