"""Trains the stabilizer's network on synthetic scenes and unlabelled videos."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, UInt8

from jaxcam.data.example_pool import ExamplePool
from jaxcam.data.video_segments import Segment, split_videos
from jaxcam.errors import JaxcamError
from jaxcam.stabilization.config import DEFAULT_CELL_COUNT, TEMPORAL_RADIUS, ModelConfig, TaskConfig
from jaxcam.stabilization.datasets import (
    CLIP_FRAMES,
    Example,
    load_video_example,
    render_synthetic_example,
)
from jaxcam.stabilization.losses import compute_motion_loss, compute_shape_loss, compute_size_loss
from jaxcam.stabilization.model import build_model
from jaxcam.training.config import Config
from jaxcam.training.task import LossOutput, System, Variables

_WINDOW_FRAMES = 2 * TEMPORAL_RADIUS + 10
_WINDOW_CELLS = 16, 24
_FIRST_VALIDATION_SEED = 2**30
# Keeps a clip with almost no shake from dominating the relative loss.
_MOTION_EPSILON_PX = 0.03


class StabilizationTask:
    def __init__(self, model: ModelConfig, task: TaskConfig, run: Config) -> None:
        if not (task.videos or task.scenes):
            raise JaxcamError("there is no training data: set task.videos or task.scenes")
        self.model, self.task, self.seed = model, task, run.seed
        self.network = build_model(model, run.dtype, remat=run.remat)
        self.validation_size = task.validation_windows
        multiple = 2 * 2**model.halvings
        scale = math.sqrt(model.cells / DEFAULT_CELL_COUNT) / multiple
        self.window_shape = tuple(multiple * round(side * scale) for side in _WINDOW_CELLS)

        training, validation = [], []
        if task.videos:
            training, validation = split_videos(
                task.videos,
                task.validation_videos,
                segment_frames=CLIP_FRAMES,
                min_frames=CLIP_FRAMES,
            )
        seeds = range(_FIRST_VALIDATION_SEED, _FIRST_VALIDATION_SEED + math.ceil(task.scenes / 8))
        self.training_pool = self._create_pool(training, range(task.scenes), run.seed)
        self.validation_pool = self._create_pool(validation, seeds, 0)

    def init_variables(self, key: Key[Array, ""]) -> Variables:
        return self.network.init_variables(key)

    def load_batch(self, example_indices: Int[np.ndarray, "n"], validation: bool) -> Example:
        pool = self.validation_pool if validation else self.training_pool
        draw_clip, windows = pool.get_accessor(example_indices), []
        for index in example_indices.tolist():
            rng = np.random.default_rng([0 if validation else self.seed + 1, index])
            windows.append(self._sample_window(draw_clip(index, rng), rng))
        return Example(*map(np.stack, zip(*windows, strict=True)))

    def create_sample_batch(self, count: int) -> Example:
        """Returns noise, because rendering and analyzing a large clip takes minutes."""
        rng, (rows, columns) = np.random.default_rng(0), self.window_shape
        shapes = [(CLIP_FRAMES, scale * rows, scale * columns, 6) for scale in (1, 2)]
        clip = Example(*(rng.random(shape, np.float32) for shape in shapes))
        windows = [self._sample_window(clip, rng) for _ in range(count)]
        return Example(*map(np.stack, zip(*windows, strict=True)))

    def run_forward_pass(
        self, variables: Variables, batch: Example, keys: Key[Array, "n"]
    ) -> Array:
        return jnp.asarray(self.network.apply(variables, batch.features))

    def compute_loss(
        self, variables: Variables, batch: Example, keys: Key[Array, "n"]
    ) -> LossOutput:
        metrics = self._compute_metrics(variables, batch, masked=self.model.masked)
        means = {name: values.mean() for name, values in metrics.items()}
        return LossOutput(means.pop("loss"), means, {})

    def evaluate_batch(
        self, variables: Variables, batch: Example, keys: Key[Array, "n"]
    ) -> dict[str, Float[Array, "n"]]:
        return self._compute_metrics(variables, batch, masked=True)

    def summarize_results(self, results: dict[str, np.ndarray]) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in results.items()}

    def render_images(
        self, results: dict[str, np.ndarray]
    ) -> dict[str, UInt8[np.ndarray, "h w 3"]]:
        return {}

    def _compute_metrics(
        self, variables: Variables, batch: Example, *, masked: bool
    ) -> dict[str, Array]:
        warps = jnp.asarray(self.network.apply(variables, batch.features))
        fine_features = jnp.asarray(batch.fine_features, jnp.float32)
        motion = compute_motion_loss(warps, fine_features, masked=masked)
        baseline = compute_motion_loss(jnp.zeros_like(warps), fine_features, masked=masked)
        ratio = (motion + _MOTION_EPSILON_PX) / (baseline + _MOTION_EPSILON_PX)
        strain, size = compute_shape_loss(warps, 2**self.model.halvings), compute_size_loss(warps)
        return {
            "loss": ratio + self.task.shape_cost * strain + self.task.size_cost * size,
            "motion_px": motion,
            "closed_form_px": baseline,
            "strain": strain,
        }

    def _create_pool(
        self, segments: list[Segment], scene_seeds: Sequence[int], seed: int
    ) -> ExamplePool[Example]:
        cell_count = self.model.cells
        loaders: list[Callable[[], Example]] = [
            *(partial(load_video_example, segment, cell_count) for segment in segments),
            *(partial(render_synthetic_example, s, cell_count, segments) for s in scene_seeds),
        ]
        return ExamplePool(loaders, size=self.task.pool, reuse=self.task.reuse, seed=seed)

    def _sample_window(self, clip: Example, rng: np.random.Generator) -> Example:
        """Returns a random crop with random flips. The loss needs only its middle frames."""
        if clip.features.shape[1] > clip.features.shape[2]:
            clip = Example(*(array.swapaxes(1, 2)[..., [1, 0, 3, 2, 5, 4]] for array in clip))
        shape = np.array([_WINDOW_FRAMES, *self.window_shape])
        start, top, left = rng.integers(np.maximum(clip.features.shape[:3] - shape, 0) + 1)
        flip_x, flip_y = rng.choice([-1, 1], 2)
        signs = np.array([flip_x, flip_y, flip_x, flip_y, 1, 1], np.float32)
        windows = []
        for array, scale, trim in zip(clip, (1, 2), (0, TEMPORAL_RADIUS + 1), strict=True):
            window = np.zeros((shape[0] - 2 * trim, *scale * shape[1:], 6), np.float32)
            crop = array[start + trim :, scale * top :, scale * left :][*map(slice, window.shape)]
            window[:, : crop.shape[1], : crop.shape[2]] = crop
            windows.append(window[:, ::flip_y, ::flip_x] * signs)
        return Example(*windows)


SYSTEM = System(ModelConfig, TaskConfig, StabilizationTask)
