"""Scores the model and the baselines, at each of their settings, on the same data."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxcam.focus import filters
from jaxcam.focus.inference import Weights, smooth_lens
from jaxcam.focus.logs import Recording
from jaxcam.focus.metrics import Scores, compute_scores, compute_travel
from jaxcam.focus.sharpness import OBJECTIVES, find_best_position, interpolate_sharpness
from jaxcam.focus.trials import simulate_trials
from jaxcam.registry import resolve_model

# Method names are JSON keys.
MODEL, STRENGTH_SWEEP = "jaxcam", "jaxcam, by strength"
ONE_EURO, DEAD_BAND = "One Euro", "dead band"
FIXED_FILTERS = {
    "WMA": filters.apply_weighted_moving_average,
    "MA (offline)": filters.apply_moving_average,
    "SG (offline)": filters.apply_savitzky_golay,
}
PAPER_MODELS = {
    f"{teacher.upper()}, {network.upper()}-{window}": f"focus_{network}{window}_{teacher}"
    for teacher in ("ma", "sg")
    for network, window in (("blstm", 20), ("ulstm", 20), ("blstm", 10), ("blstm", 40))
}
_BOOTSTRAP_SAMPLE_COUNT = 1000

Methods = dict[str, list[Callable[[Any], Array]]]
"""For each method's name, a smoothing function for each of its settings."""


class Comparison(NamedTuple):
    scores: dict[str, list[Scores]]
    """For each method's name, the scores of each of its settings."""
    intervals: Float[np.ndarray, "2 2"] | None = None
    """95% bootstrap intervals over scenes, of the model's reduction and sharpness change."""


def build_methods(weights: Weights) -> Methods:
    """Returns the model that `weights` names, the tunable and fixed filters, and the paper's."""
    model = resolve_model("focus", weights)
    one_euro, dead_band = jax.jit(filters.apply_one_euro), jax.jit(filters.apply_dead_band)
    cutoffs_and_betas = product(np.geomspace(0.01, 5, 16), [0, *np.geomspace(0.003, 1, 8)])
    bands_and_gains = product(np.linspace(0.1, 1.5, 8), (0.03, 0.1, 0.3, 1.0))
    methods: Methods = {
        MODEL: [partial(smooth_lens, weights=model)],
        ONE_EURO: [partial(one_euro, min_cutoff_hz=c, beta=float(b)) for c, b in cutoffs_and_betas],
        DEAD_BAND: [partial(dead_band, band=band, gain=gain) for band, gain in bands_and_gains],
        **{name: [function] for name, function in FIXED_FILTERS.items()},
        **{name: [partial(smooth_lens, weights=file)] for name, file in PAPER_MODELS.items()},
    }
    if model.config.kind == "tracker":
        methods[STRENGTH_SWEEP] = [
            partial(smooth_lens, weights=model, strength=strength)
            for strength in np.linspace(0, 1, 9)
        ]
    return methods


def compare_on_scenes(
    scenes: Sequence[Array], dioptres: np.ndarray, controller: str, methods: Methods
) -> dict[str, Comparison]:
    """Returns a comparison for each objective, on the paths of `controller` in `scenes`.

    `scenes` are sharpness curves at `dioptres`, to which every method's output is quantized.
    """
    requests, curves, dioptres = simulate_trials(scenes, dioptres, controller)
    quantize = jax.jit(partial(filters.quantize_path, step_size=dioptres[1] - dioptres[0]))
    interpolate_runs = jax.vmap(
        lambda curves, lens: interpolate_sharpness(curves, dioptres, lens), (None, 2), 2
    )
    get_sharpness = partial(jax.jit(interpolate_runs), jax.device_put(curves))
    best_positions = np.asarray(find_best_position(curves, dioptres))[:, :, None]  # pyrefly: ignore
    raw_sharpness = np.asarray(get_sharpness(requests))

    scores_by_objective = [{name: [] for name in methods} for _ in OBJECTIVES]
    intervals = []
    for name, smoothers in methods.items():
        for smoother in smoothers:
            lens = np.asarray(quantize(smoother(requests)))
            sharpness = np.asarray(get_sharpness(lens))
            for i, scores in enumerate(scores_by_objective):
                sharpness_pair = raw_sharpness[i], sharpness[i]
                scores[name].append(
                    compute_scores(requests[i], lens[i], best_positions[i], sharpness_pair)
                )
            if name == MODEL:
                intervals = list(map(_compute_intervals, requests, lens, raw_sharpness, sharpness))
    return dict(zip(OBJECTIVES, map(Comparison, scores_by_objective, intervals), strict=True))


def compare_on_log(recording: Recording, methods: Methods) -> Comparison:
    """A log has no sharpness curves, so the error is the distance from its own positions."""
    requests = recording.resample_to_ticks()[None].astype(np.float32)
    quantize = np.asarray
    if recording.motor_step and recording.steps_per_dioptre:
        step_size = recording.motor_step / recording.steps_per_dioptre
        quantize = jax.jit(partial(filters.quantize_path, step_size=step_size))

    def score_smoother(smoother: Callable[[Any], Array]) -> Scores:
        return compute_scores(requests, np.asarray(quantize(smoother(requests))))

    return Comparison({name: list(map(score_smoother, methods[name])) for name in methods})


def _compute_intervals(
    requests: np.ndarray, lens: np.ndarray, raw_sharpness: np.ndarray, sharpness: np.ndarray
) -> np.ndarray | None:
    scene_count = len(requests)
    if scene_count < 2:
        return None
    rng = np.random.default_rng(0)
    indices = rng.integers(scene_count, size=(_BOOTSTRAP_SAMPLE_COUNT, scene_count))
    raw_travel, travel, raw_total, total = (
        values.reshape(scene_count, -1).sum(axis=1)[indices].sum(axis=1)
        for values in (compute_travel(requests), compute_travel(lens), raw_sharpness, sharpness)
    )
    changes = 100 * np.array([1 - travel / np.maximum(raw_travel, 1e-9), total / raw_total - 1])
    return np.percentile(changes, [2.5, 97.5], axis=1).T
