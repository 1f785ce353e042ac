"""The stabilizer's part of `jaxcam demo`."""

import math
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from matplotlib.figure import Figure

from jaxcam.demo.panels import DemoResult, stack_side_by_side
from jaxcam.io.figures import save_figure
from jaxcam.io.video.writer import write_rgb_video
from jaxcam.runtime.prefetch import map_in_threads
from jaxcam.stabilization.inference import stabilize
from jaxcam.stabilization.metrics import measure_motion
from jaxcam.synthetic.gyro_scene import GyroScene
from jaxcam.synthetic.handheld import HandheldScene
from jaxcam.synthetic.sines import SineMixture

FILES = "stabilization.mp4", "stabilization_path.png", "stabilization_gyro.mp4"

_FPS = 30
_FRAMES = 90
_SELFIE_FRAMES, _SELFIE_CROP = 75, 0.88


def run_demo(output_directory: Path, *, seed: int, force: bool) -> DemoResult:
    """Writes a shaky scene beside its stabilized version, their paths, and a selfie with a gyro."""
    video, plot, selfie = (output_directory / name for name in FILES)
    # The gyro needs two more programs, which would otherwise compile last, on one core.
    with map_in_threads(_stabilize_selfie, [seed], thread_count=1, depth=1) as selfie_clips:
        result = _write_handheld_demo(video, plot, seed, force)
        write_rgb_video(selfie, stack_side_by_side(next(selfie_clips)), fps=_FPS, force=force)
    return result


def _write_handheld_demo(video: Path, plot: Path, seed: int, force: bool) -> DemoResult:

    scene = HandheldScene(seed)
    times_s = np.arange(_FRAMES) / _FPS
    shaky = scene.render(times_s)
    clips = {
        "shaky": shaky,
        "stabilized": stabilize(shaky, _FPS),
        "without shake": replace(scene, shake_rad=0).render(times_s),
    }
    scores = {
        name: measure_motion([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames], _FPS)
        for name, frames in clips.items()
    }
    unit_px = math.hypot(scene.width, scene.height) / 1000

    compared = {name: clips[name] for name in ("shaky", "stabilized")}
    write_rgb_video(video, stack_side_by_side(compared), fps=_FPS, force=force)
    figure = _plot_paths(times_s, {name: s.path * unit_px for name, s in scores.items()})
    save_figure(figure, plot, force=force)
    middle_rows = {
        f"{name}: one row over time": frames[:, scene.height // 2, : scene.width // 2]
        for name, frames in compared.items()
    }
    jitters = ", ".join(f"{s.jitter * unit_px:.2f} px {name}" for name, s in scores.items())
    return DemoResult(middle_rows, f"jitter: {jitters}")


def _stabilize_selfie(seed: int) -> dict[str, np.ndarray]:
    """Flow alone mistakes this large subject for the background. The log has its own clock."""
    times_s, log_times_s = np.arange(_SELFIE_FRAMES) / _FPS, np.arange(-1, 4, 0.005)
    shake = SineMixture.sample_random([seed, 4], np.full(3, 0.012), (1.5, 9.0))
    rates = shake.compute_derivative()(log_times_s)
    shaky = GyroScene(log_times_s, rates, seed, 426, 240, subject_fraction=0.55).render(times_s)
    gyro = np.column_stack([log_times_s + 12.345, -rates[:, [1, 0, 2]]])
    return {
        "shaky": shaky,
        "flow alone": stabilize(shaky, _FPS, crop=_SELFIE_CROP),
        "gyro and flow": stabilize(shaky, _FPS, gyro, _SELFIE_CROP),
    }


def _plot_paths(times_s: np.ndarray, paths: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(8, 6), layout="constrained")
    panels = figure.subplots(3, sharex=True)
    for axis, (panel, label) in enumerate(zip(panels, ("x", "y", "roll"), strict=True)):
        for (name, path), style in zip(paths.items(), ("C1-", "C0-", "k:"), strict=True):
            panel.plot(times_s, path[:, axis] - path[:, axis].mean(), style, label=name)
        panel.set_ylabel(f"{label} (px)")
    panels[0].set_title("The image's path, tracked in each clip")
    panels[0].legend()
    panels[-1].set_xlabel("time (s)")
    return figure
