"""The lens smoother's part of `jaxcam demo`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from jaxcam.demo.panels import TILE_SIZE, DemoResult, RgbImage
from jaxcam.focus.config import FPS
from jaxcam.focus.inference import smooth_lens
from jaxcam.focus.metrics import compute_travel
from jaxcam.focus.plots import plot_lens_paths, render_figure
from jaxcam.io.figures import save_figure
from jaxcam.synthetic.sines import SineMixture

FILES = ("focus.png",)

_DURATION_S = 8
_HUNTING_RMS_DIOPTRES, _HUNTING_BAND_HZ = 0.2, (2.0, 7.0)


def run_demo(output_directory: Path, *, seed: int, force: bool) -> DemoResult:
    """Plots a lens that hunts around a subject that moves in depth, and its smoothed path."""
    times_s = np.arange(_DURATION_S * FPS) / FPS
    subject = np.interp(times_s, [2.5, 3, 5.5, 6], [1.5, 4, 4, 2.5])
    rms = np.array([_HUNTING_RMS_DIOPTRES])
    requests = subject + SineMixture.sample_random([seed, 5], rms, _HUNTING_BAND_HZ)(times_s)[:, 0]
    paths = {"a hunting lens": requests, "smoothed": np.asarray(smooth_lens(requests))}

    figure = plot_lens_paths(times_s, {name: x[None] for name, x in paths.items()}, "dioptres")
    save_figure(figure, output_directory / FILES[0], force=force)
    tiles = {name: _render_tile(path, subject) for name, path in paths.items()}
    before, after = map(compute_travel, paths.values())
    return DemoResult(tiles, f"lens travel: {before:.1f} dioptres hunting, {after:.1f} smoothed")


def _render_tile(path: np.ndarray, subject: np.ndarray) -> RgbImage:
    figure = Figure(figsize=(TILE_SIZE[0] / 100, TILE_SIZE[1] / 100), dpi=100, facecolor="0.95")
    axes = figure.add_axes((0, 0, 1, 1), ylim=(0, 6))
    axes.plot(subject, "k:", path, "C0-", linewidth=1.2)
    axes.set_axis_off()
    return render_figure(figure)
