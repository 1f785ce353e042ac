"""Evaluation data: simulated controllers' lens paths, with the sharpness at every position."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Key

from jaxcam.focus.controllers import simulate_controller
from jaxcam.focus.optics import render_sharpness_curves
from jaxcam.focus.scenes import sample_scene
from jaxcam.focus.sharpness import OBJECTIVES, WHOLE_FRAME, measure_sharpness, select_region
from jaxcam.io.stacks import find_stacks, read_stack

# Training and validation use other seeds.
_TEST_SEED = 2**20
_RUNS_PER_SCENE = 8
_MAX_STACK_SIDE = 640
# A single stack becomes a clip by panning a crop over it, once around.
_PAN_FRAME_COUNT, _PAN_CROP_FRACTION = 300, 0.4


class Trials(NamedTuple):
    """Runs of one controller with random parameters, for each objective and scene."""

    requests: Float[np.ndarray, "objectives scenes runs t"]
    curves: Float[np.ndarray, "objectives scenes t k"]
    """Normalized by each scene's mean peak, so that scenes have equal weight."""
    dioptres: Float[np.ndarray, "k"]


@partial(jax.jit, static_argnums=1)
def render_test_scene(scene_index: int, frame_count: int) -> Float[Array, "t regions k"]:
    """Returns the sharpness curves of a simulated scene."""
    key = jax.random.fold_in(jax.random.key(_TEST_SEED), scene_index)
    layout_key, texture_key = jax.random.split(key)
    return render_sharpness_curves(texture_key, sample_scene(layout_key, frame_count))


def measure_stack_directory(
    directory: Path, face_box: Sequence[float] | None
) -> tuple[Float[Array, "t regions k"], Float[np.ndarray, "k"]]:
    """Returns the sharpness curves of the focal stacks in `directory`, and their dioptres."""
    dioptres, paths_by_stack = find_stacks(directory)
    box = np.array(WHOLE_FRAME if face_box is None else face_box, np.float32)
    stacks = (read_stack(paths, _MAX_STACK_SIDE) for paths in paths_by_stack)
    if len(paths_by_stack) == 1:
        return _measure_panned_stack(next(stacks), box), dioptres
    measure_stack = jax.jit(measure_sharpness)
    return jnp.stack([measure_stack(stack, box) for stack in stacks]), dioptres


def simulate_trials(scenes: Sequence[Array], dioptres: np.ndarray, controller: str) -> Trials:
    """Runs `controller` on `scenes`, which are sharpness curves of equal length."""
    dioptres = dioptres.astype(np.float32)
    step_size = dioptres[1] - dioptres[0]

    def simulate_objective(
        key: Key[Array, ""], sharpness: Array, objective: Array
    ) -> tuple[Array, Array]:
        regions = select_region(key, sharpness.max(axis=-1), objective)
        curves = sharpness[np.arange(len(sharpness)), regions]
        curves /= curves.max(axis=-1).mean() + 1e-12
        requests = jax.vmap(
            lambda run_key: simulate_controller(controller, run_key, curves, dioptres, step_size)
        )(jax.random.split(key, _RUNS_PER_SCENE))
        return requests, curves

    objectives = np.arange(len(OBJECTIVES))
    keys = jax.random.split(jax.random.key(_TEST_SEED + 1), (len(scenes), len(objectives)))
    simulate_scene = jax.jit(jax.vmap(simulate_objective, (0, None, 0)))
    results = [simulate_scene(*pair, objectives) for pair in zip(keys, scenes, strict=True)]
    requests, curves = (np.stack(parts, axis=1) for parts in zip(*results, strict=True))
    return Trials(requests, curves, dioptres)


@jax.jit
def _measure_panned_stack(stack: Float[Array, "k h w"], face_box: Array) -> Array:
    crop_shape = (_PAN_CROP_FRACTION * np.array(stack.shape[1:])).astype(int)
    angles = 2 * np.pi * np.arange(_PAN_FRAME_COUNT) / _PAN_FRAME_COUNT
    # Clipping makes the crop pause at both ends of each axis.
    offsets = np.clip(1.5 * np.stack([np.sin(angles), np.cos(angles)], axis=1), -1, 1)
    corners = ((1 + offsets) / 2 * (stack.shape[1:] - crop_shape)).astype(np.int32)

    def measure_crop(corner: Array) -> Array:
        crop = lax.dynamic_slice(stack, (0, *corner), (len(stack), *crop_shape))
        return measure_sharpness(crop, face_box)

    return lax.map(measure_crop, corners)
