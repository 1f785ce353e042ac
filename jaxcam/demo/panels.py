"""Labels and tiles the demo's images."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import UInt8

RgbClip = UInt8[np.ndarray, "t h w 3"]
RgbImage = UInt8[np.ndarray, "h w 3"]

TILE_SIZE = 320, 180


class DemoResult(NamedTuple):
    before_and_after: dict[str, RgbImage]
    """Two images for the overview, by label."""
    summary: str = ""
    """A line for stdout."""


def stack_side_by_side(clips: dict[str, RgbClip]) -> RgbClip:
    """Concatenates `clips` horizontally, each labelled with its key."""
    labelled = [[_draw_label(frame, name, 0.8) for frame in clip] for name, clip in clips.items()]
    return np.concatenate(labelled, axis=2)


def compose_overview(results: Sequence[DemoResult]) -> RgbImage:
    """Returns a grid of tiles with one column for each result."""
    columns = [
        [_build_tile(image, label) for label, image in result.before_and_after.items()]
        for result in results
    ]
    return np.hstack([np.vstack(column) for column in columns])


def _build_tile(image: RgbImage, label: str) -> RgbImage:
    tile = _draw_label(cv2.resize(image, TILE_SIZE, interpolation=cv2.INTER_AREA), label, 0.55)
    return np.pad(tile, ((2, 2), (2, 2), (0, 0)), constant_values=255)


def _draw_label(image: RgbImage, label: str, font_scale: float) -> RgbImage:
    """Returns a copy of `image` with `label` on a darkened box in the top left corner."""
    image, font = image.copy(), cv2.FONT_HERSHEY_SIMPLEX
    (width, height), baseline = cv2.getTextSize(label, font, font_scale, 1)
    image[: height + baseline + 8, : width + 12] //= 3
    cv2.putText(image, label, (6, height + 4), font, font_scale, (255, 255, 255), 1, cv2.LINE_AA)
    return image
