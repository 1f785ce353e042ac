"""A test scene whose ground truth is known at any time."""

from functools import cache

import cv2
import numpy as np

from jaxcam.synthetic.textures import generate_dead_leaves

# With no side above 64, the optical flow has one pyramid level and compiles fastest.
HEIGHT, WIDTH = 45, 62
_SUPERSAMPLING = 4


@cache
def _generate_texture(seed):
    return generate_dead_leaves(np.random.default_rng(seed), 500, 500)[..., :3]


def render_scene(t, caption=False):
    """Renders a square that moves right over a background that moves left."""
    left, shift = round(_SUPERSAMPLING * (14 + 6 * t)), round(_SUPERSAMPLING * 3 * t)
    height, width = _SUPERSAMPLING * HEIGHT, _SUPERSAMPLING * WIDTH
    canvas = _generate_texture(5)[:height, shift : shift + width].copy()
    canvas[30:120, left : left + 90] = _generate_texture(6)[:90, :90]
    frame = cv2.resize(canvas, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
    if caption:
        cv2.putText(frame, "HOLD", (6, 42), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1)
    return frame


def compute_gain_db(output, target, baseline):
    return cv2.PSNR(output, target) - cv2.PSNR(baseline, target)


def render_pan(x, y=0.0):
    """Renders the background alone, with the camera at (`x`, `y`) pixels."""
    left, top = (round(_SUPERSAMPLING * (20 + position)) for position in (x, y))
    canvas = _generate_texture(5)[top:, left:][: _SUPERSAMPLING * HEIGHT, : _SUPERSAMPLING * WIDTH]
    return cv2.resize(canvas, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
