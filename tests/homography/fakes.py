"""Scenes with known motion, and a fake estimator that needs no network."""

import cv2
import numpy as np
from PIL import Image

from jaxcam.homography.result import Alignment

PERSPECTIVE = np.array([[1.02, 0.03, -4.3], [-0.02, 0.99, 3.6], [2e-4, -1e-4, 1]])


def build_translation(x, y):
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def render_scene(from_reference=None, shape_hw=(64, 96), channels=3, dtype=np.uint8):
    """Evaluates smooth waves at each pixel, so that the expected image involves no resampler."""
    matrix = np.eye(3) if from_reference is None else np.linalg.inv(from_reference)
    pixels = np.dstack(np.indices(shape_hw, np.float64)[::-1])
    x, y = np.split(cv2.perspectiveTransform(pixels, matrix), 2, axis=-1)
    phase = np.arange(channels)
    waves = 0.5 + 0.2 * np.sin(x / 6 + phase) + 0.2 * np.cos(y / 5 + x / 17 + 2 * phase)
    return np.rint(waves * np.iinfo(dtype).max).astype(dtype)


def make_alignment(reference, matrix, confidence=0.9):
    mask, attention = np.ones(reference.shape[:2], np.float32), np.ones((8, 3, 4), np.float32)
    return Alignment(matrix, mask, np.float32(confidence), "network", attention)


def make_fake_estimator(*matrices):
    """Returns an `estimate_pairs` that yields `matrices` in order. None has a low confidence."""
    remaining = iter(matrices)

    def estimate_pairs(pairs, **_):
        for context, reference, _image in pairs:
            if (matrix := next(remaining)) is None:
                yield context, make_alignment(reference, build_translation(40, 40), 0.1)
            else:
                yield context, make_alignment(reference, matrix)

    return estimate_pairs


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    assert cv2.imwrite(str(path), image)
    return path


def load_image(path):
    image = np.atleast_3d(cv2.imread(str(path), cv2.IMREAD_UNCHANGED))
    if image.shape[2] == 4 and image.dtype == np.uint8:
        # OpenCV premultiplies the colours of such a TIFF by its alpha.
        with Image.open(path) as file:
            return np.array(file)[..., [2, 1, 0, 3]]
    return image
