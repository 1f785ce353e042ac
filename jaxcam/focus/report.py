"""Formats comparisons as Markdown tables or as JSON values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxcam.focus.evaluation import (
    DEAD_BAND,
    FIXED_FILTERS,
    MODEL,
    ONE_EURO,
    PAPER_MODELS,
    Comparison,
)
from jaxcam.focus.metrics import Scores, interpolate_error
from jaxcam.io.markdown import format_table

_CELL_LEGEND = "lens motion reduction % / sharpness change %"


def format_summary_table(comparisons: Mapping[str, Comparison], error_heading: str) -> str:
    """Lists the model's scores, and each tuned baseline's error at the model's reduction."""
    rows = []
    for name, (scores, intervals) in comparisons.items():
        (model_scores,) = scores[MODEL]
        reduction_interval, sharpness_interval = (
            ["", ""]
            if intervals is None
            else [f" ({low:.1f} to {high:.1f})" for low, high in intervals]
        )
        baseline_errors = (
            interpolate_error(scores[baseline], model_scores.reduction)
            for baseline in (ONE_EURO, DEAD_BAND)
        )
        rows.append(
            [
                name,
                _format_number(model_scores.reduction, ".1f") + reduction_interval,
                _format_number(model_scores.move_reduction, ".1f"),
                _format_number(model_scores.sharpness_change, "+.1f") + sharpness_interval,
                _format_number(model_scores.lag_frames, ".0f"),
                *(_format_number(error, ".3f") for error in (model_scores.error, *baseline_errors)),
            ]
        )
    header = "", "Less travel, %", "Fewer moves, %", "Sharpness, %", "Lag, frames", error_heading
    return format_table([*header, "One Euro's", "Dead band's"], rows)


def format_ablation_tables(comparisons: Mapping[str, Comparison]) -> str:
    """Lists the paper's two ablations, and then the fixed filters."""
    methods_by_title = {
        "One direction or two": [name for name in PAPER_MODELS if name.endswith("-20")],
        "Window length": sorted(name for name in PAPER_MODELS if "BLSTM" in name),
        "Without weights": FIXED_FILTERS,
    }
    tables = []
    for title, names in methods_by_title.items():
        rows = [
            [name, *(_format_cell(scores[name][0]) for scores, _ in comparisons.values())]
            for name in names
        ]
        tables.append(f"{title}: {_CELL_LEGEND}\n\n{format_table(['', *comparisons], rows)}")
    return "\n\n".join(tables)


def convert_to_json(comparisons: Mapping[str, Comparison]) -> dict[str, Any]:
    """Returns every score by comparison, method and setting, with None for NaN."""

    def convert_scores(scores: Scores) -> dict[str, float | None]:
        return {key: None if np.isnan(value) else value for key, value in scores._asdict().items()}

    return {
        name: {method: list(map(convert_scores, scores[method])) for method in scores}
        for name, (scores, _) in comparisons.items()
    }


def _format_cell(scores: Scores) -> str:
    reduction = _format_number(scores.reduction, ".1f")
    return f"{reduction} / {_format_number(scores.sharpness_change, '+.1f')}"


def _format_number(value: float, format_spec: str) -> str:
    return "n/a" if np.isnan(value) else format(value, format_spec)
