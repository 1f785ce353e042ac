"""The interpolation part of `jaxcam demo`."""

from pathlib import Path

import numpy as np

from jaxcam.demo.panels import DemoResult, stack_side_by_side
from jaxcam.interpolation.inference import interpolate
from jaxcam.io.video.writer import write_rgb_video
from jaxcam.synthetic.handheld import HandheldScene

FILES = ("slow_motion.mp4",)

_SOURCE_FPS, _SOURCE_FRAMES, _FACTOR = 5, 10, 8


def run_demo(directory: Path, *, seed: int, force: bool) -> DemoResult:
    """Writes a low-frame-rate clip beside its interpolated version."""
    scene = HandheldScene(seed, 384, 216, shake_rad=0, pan_rad_s=0.08)
    frames = scene.render(np.arange(_SOURCE_FRAMES) / _SOURCE_FPS)
    previous, following = (x.repeat(_FACTOR, axis=0) for x in (frames[:-1], frames[1:]))
    times = np.arange(len(previous)) % _FACTOR / _FACTOR
    interpolated = interpolate(previous, following, times, "fast")
    clips = {"as shot": previous, "interpolated": interpolated}
    write_rgb_video(directory / FILES[0], stack_side_by_side(clips), fps=24, force=force)
    blended = frames[:2].mean(axis=0).astype(np.uint8)
    return DemoResult({"two frames, blended": blended, "interpolated": interpolated[_FACTOR // 2]})
