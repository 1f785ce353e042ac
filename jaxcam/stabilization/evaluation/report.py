"""Formats scores as Markdown tables and as JSON."""

import math
from collections.abc import Mapping, Sequence

from jaxcam.io.markdown import format_table
from jaxcam.stabilization.evaluation.scores import COUNT_FIELDS, Scores

_TABLES = {
    "SensorFlow's scores (higher is better)": {
        "stability": "Stability",
        "distortion": "Distortion",
        "cropping": "Cropping",
        "frames": "Frames",
        "dropped_frames": "Dropped",
    },
    "Motion (lower is better)": {
        "acceleration_px_s2": "Acceleration, px/s^2",
        "residual_px": "Residual, px",
        "jitter": "Jitter",
        "wobble": "Wobble",
        "sway": "Sway",
        "untracked_frames": "Untracked",
    },
    "Image (1 is unchanged)": {
        "view_kept": "View kept",
        "stretch": "Stretch",
        "sharpness": "Sharpness",
    },
}


def format_score_tables(rows: Sequence[tuple[str, Scores]]) -> str:
    """Formats `rows`, each a clip's name and its scores."""
    parts = []
    for title, columns in _TABLES.items():
        cells = (
            [name, *(_format_cell(scores, field) for field in columns)] for name, scores in rows
        )
        parts += [f"## {title}", format_table(["Clip", *columns.values()], cells)]
    return "\n\n".join(parts)


def to_json_dict(scores: Scores) -> Mapping[str, float | None]:
    """Replaces NaN, which JSON lacks, by None."""
    return {name: None if math.isnan(value) else value for name, value in scores._asdict().items()}


def _format_cell(scores: Scores, field: str) -> str:
    value = getattr(scores, field)
    decimals = 0 if field in (*COUNT_FIELDS, "acceleration_px_s2") else 3
    return "undefined" if math.isnan(value) else f"{value:.{decimals}f}"
