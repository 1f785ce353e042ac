"""The two figures of SensorFlow's supplement: angular velocity, and space-time slices."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from jaxcam.stabilization.evaluation.scores import ScoredVideo, compute_angular_velocity
from jaxcam.stabilization.metrics import GreyImage

_MAX_SLICED_FRAMES = 1500


def plot_motion(clips: Sequence[ScoredVideo], focal_px: float | None = None) -> Figure:
    """Plots `clips` on one time axis. The first is the source, whose focal length is `focal_px`."""
    source = clips[0].video
    figure = Figure(figsize=(10, 5 + 3 * len(clips)), layout="constrained")
    panels = figure.subplots(3 + 2 * len(clips), sharex=True)
    times_s = np.arange(clips[0].scores.frames) / source.fps
    for index, clip in enumerate(clips):
        # Matplotlib would parse the text between two dollar signs as a formula.
        name = str(clip.video.path).replace("$", r"\$")
        colour = f"C{index - 1}" if index else "0.6"
        rates = compute_angular_velocity(clip, source, focal_px)
        for axes, rate in zip(panels[:3], rates.T, strict=True):
            axes.plot(times_s, rate, color=colour, linewidth=1, label=f" {name}")
        slice_panels, slices = panels[3 + index :: len(clips)], _extract_slices(clip)
        for axes, image, label in zip(slice_panels, slices, ("column", "row"), strict=True):
            extent = 0, len(times_s) / source.fps, 1, 0
            axes.imshow(image, "gray", aspect="auto", extent=extent)
            axes.set(ylabel=f"centre {label}", yticks=[])
            axes.set_title(name, loc="left", fontsize="medium")
    for axes, label in zip(panels[:3], ("pitch", "yaw", "roll"), strict=True):
        axes.set_ylabel(f"{label}, rad/s")
    panels[0].legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False)
    panels[-1].set_xlabel("seconds")
    return figure


def _extract_slices(clip: ScoredVideo) -> tuple[GreyImage, GreyImage]:
    """Returns each frame's centre column and centre row, with time along x."""
    columns, rows = [], []
    for frame in clip.video.read_resized_frames(math.ceil(clip.scores.frames / _MAX_SLICED_FRAMES)):
        # A view would keep its whole frame in memory.
        columns.append(frame[:, frame.shape[1] // 2].copy())
        rows.append(frame[frame.shape[0] // 2].copy())
    return np.column_stack(columns), np.column_stack(rows)
