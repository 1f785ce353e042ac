"""Figures of lens paths, and of the trade-off between motion and sharpness."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from jaxcam.focus.metrics import Scores, find_pareto_front

_LABEL_BY_SCORE = {
    "sharpness_change": "sharpness change, %",
    "error": "focus error, D",
    "lag_frames": "lag, frames",
}


def plot_lens_paths(
    times_s: Float[np.ndarray, "t"], paths: Mapping[str, Float[np.ndarray, "clips t"]], unit: str
) -> Figure:
    """Draws a panel for each clip. The first of `paths`, the unsmoothed one, is grey."""
    clip_count = len(next(iter(paths.values())))
    height = 1.2 + 1.6 * clip_count
    figure = Figure(figsize=(9, height))
    panels = figure.subplots(clip_count, sharex=True, squeeze=False)[:, 0]
    for clip_index, axes in enumerate(panels):
        for path_index, (name, path) in enumerate(paths.items()):
            style = {} if path_index else {"color": "0.7", "linewidth": 1}
            axes.plot(times_s, path[clip_index], label=name, **style)  # pyrefly: ignore
        axes.set_ylabel(unit)
    panels[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=len(paths), frameon=False)
    panels[-1].set_xlabel("seconds")
    figure.subplots_adjust(0.08, 0.55 / height, 0.98, 1 - 0.4 / height)
    return figure


def plot_tradeoffs(scores_by_title: Mapping[str, Mapping[str, Sequence[Scores]]]) -> Figure:
    """Draws a column for each title, with the Pareto front of each method's settings."""
    figure = Figure(figsize=(3.4 * len(scores_by_title) + 2.5, 8), layout="constrained")
    grid = figure.subplots(3, len(scores_by_title), sharex=True, sharey="row", squeeze=False)
    for column, (title, scores_by_method) in zip(grid.T, scores_by_title.items(), strict=True):
        for method_index, (name, scores_by_setting) in enumerate(scores_by_method.items()):
            front = find_pareto_front(scores_by_setting)
            # The colour cycle repeats after 10 methods.
            marker = "osD^"[method_index // 10] if len(front) == 1 else "."
            for axes, field in zip(column, _LABEL_BY_SCORE, strict=True):
                x, y = [s.reduction for s in front], [getattr(s, field) for s in front]
                axes.plot(x, y, marker=marker, label=name)
        column[0].set_title(title)
        column[-1].set_xlabel("lens motion reduction, %")
    for axes, label in zip(grid[:, 0], _LABEL_BY_SCORE.values(), strict=True):
        axes.set_ylabel(label)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right upper")
    return figure


def render_figure(figure: Figure) -> UInt8[np.ndarray, "h w 3"]:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
