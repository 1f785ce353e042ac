"""Training clips: simulated on the device, or read from the user's lens logs."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxcam.errors import JaxcamError
from jaxcam.focus import filters
from jaxcam.focus.config import TaskConfig
from jaxcam.focus.controllers import DEFAULT_SLEW_LIMIT, simulate_controller
from jaxcam.focus.logs import open_log
from jaxcam.focus.optics import estimate_sharpness_curves
from jaxcam.focus.sampler import ArraySampler
from jaxcam.focus.scenes import DIOPTRES, add_refocuses, sample_scene
from jaxcam.focus.sharpness import OBJECTIVES, find_best_position
from jaxcam.io.lens_logs import LOG_SUFFIXES

_TEACHERS = {
    "moving_average": filters.apply_moving_average,
    "savitzky_golay": filters.apply_savitzky_golay,
}
_MAX_STEP_DIOPTRES = 0.2
# One log in this many is used for validation.
_VALIDATION_PERIOD = 5


class Clips(NamedTuple):
    requests: Float[Array, "n t"]
    targets: Float[Array, "n t"]
    """The teacher's positions, or the sharpest ones."""
    curves: Float[Array, "n t k"] | None
    """Sharpness at `DIOPTRES`, relative to each frame's maximum. None for logs."""


class LogSplits(NamedTuple):
    """No log contributes to both splits."""

    training: Float[np.ndarray, "clips t"]
    validation: Float[np.ndarray, "clips t"]


def load_log_splits(config: TaskConfig) -> LogSplits:
    """Cuts the logs under `config.logs` into clips of `config.frames` dioptres at 30 fps."""
    directory = Path(config.logs)
    paths = sorted(path for path in directory.rglob("[!.]*") if path.suffix.lower() in LOG_SUFFIXES)
    if len(paths) < 2:
        raise JaxcamError(
            f"{directory} must contain at least 2 lens logs (1 for validation), found {len(paths)}"
        )
    training, validation = [], []
    for index, path in enumerate(paths):
        recording = open_log(path, steps_per_dioptre=config.steps_per_dioptre or None)
        positions = recording.resample_to_ticks().astype(np.float32)
        positions = np.pad(positions, (0, -len(positions) % config.frames), "edge")
        split = training if index % _VALIDATION_PERIOD else validation
        split.append(positions.reshape(-1, config.frames))
    return LogSplits(np.concatenate(training), np.concatenate(validation))


def build_clips(config: TaskConfig, logged_requests: Array | None, keys: Key[Array, "n"]) -> Clips:
    """Adds targets to `logged_requests`, or if that is None, to a clip simulated from each key."""
    requests, curves = logged_requests, None
    if requests is None:
        requests, curves = jax.vmap(lambda key: _simulate_clip(config, key))(keys)
    if config.teacher == "sharpness" and curves is not None:
        targets = find_best_position(curves, DIOPTRES)
    else:
        targets = _TEACHERS[config.teacher](requests)
    frames = slice(config.skipped_frames, config.frames - config.skipped_frames)
    return jax.tree.map(lambda array: array[:, frames], Clips(requests, targets, curves))


def _simulate_clip(config: TaskConfig, key: Key[Array, ""]) -> tuple[Array, Array]:
    """Returns a random controller's requests in a random scene, and its sharpness curves."""
    sampler, slew_limit = ArraySampler(key), DEFAULT_SLEW_LIMIT
    objective = sampler.sample_uniform(0, len(OBJECTIVES)).astype(int)
    controller_index = sampler.sample_uniform(0, len(config.controllers)).astype(int)
    optics_key, scene = sampler.derive_key(), sample_scene(sampler.derive_key(), config.frames)
    if config.refocuses:
        scene = add_refocuses(sampler.derive_key(), scene, config.refocuses)
        slew_limit = jnp.where(sampler.sample_bernoulli(0.5), slew_limit, np.inf)
    curves = estimate_sharpness_curves(optics_key, scene, objective)
    # Only one controller's path is used, so they can share a key.
    controller_key = sampler.derive_key()
    is_coarse = sampler.sample_bernoulli(0.4)
    fine_step_size = sampler.sample_log_uniform(0.01, _MAX_STEP_DIOPTRES)
    step_size = jnp.where(is_coarse, _MAX_STEP_DIOPTRES, fine_step_size)
    paths = [
        simulate_controller(name, controller_key, curves, DIOPTRES, step_size, slew_limit)
        for name in config.controllers
    ]
    return jnp.stack(paths)[controller_index], curves / curves.max(axis=1, keepdims=True)
