"""The training task of the lens smoothers."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jaxcam.data.shuffling import shuffle_indices
from jaxcam.focus.config import DEFAULT_STRENGTH, FPS, ModelConfig, TaskConfig
from jaxcam.focus.datasets import Clips, build_clips, load_log_splits
from jaxcam.focus.losses import compute_motion_loss, compute_position_loss
from jaxcam.focus.metrics import compute_travel
from jaxcam.focus.model import build_model
from jaxcam.focus.plots import plot_lens_paths, render_figure
from jaxcam.focus.sampler import ArraySampler
from jaxcam.focus.scenes import DIOPTRES
from jaxcam.focus.sharpness import interpolate_sharpness
from jaxcam.training.config import Config
from jaxcam.training.task import LossOutput, System, Variables

_PLOTTED_CLIP_COUNT = 4


class FocusTask:
    """A batch is logged requests, or None if the clips are simulated from the keys."""

    def __init__(self, model: ModelConfig, config: TaskConfig, run: Config) -> None:
        self._config, self._seed = config, run.seed
        self._module = build_model(model, run.dtype, run.remat)
        self._logs = load_log_splits(config) if config.logs else None
        self.validation_size = len(self._logs.validation) if self._logs else config.validation_clips

    def init_variables(self, key: Key[Array, ""]) -> Variables:
        return self._module.init_variables(key)

    def load_batch(self, example_indices: np.ndarray, validation: bool) -> np.ndarray | None:
        if self._logs is None:
            return None
        if validation:
            return self._logs.validation[example_indices]
        clips = self._logs.training
        return clips[shuffle_indices(example_indices, len(clips), self._seed)]

    def create_sample_batch(self, count: int) -> np.ndarray | None:
        return self.load_batch(np.arange(count), False)

    def run_forward_pass(
        self, variables: Variables, batch: Array | None, keys: Key[Array, "n"]
    ) -> Array:
        """Runs on noise, because simulating a scene costs more than the network."""
        frame_count = self._config.frames - 2 * self._config.skipped_frames
        requests = jax.vmap(lambda key: jax.random.normal(key, (frame_count,)))(keys)
        return jnp.asarray(self._module.apply(variables, requests))

    def compute_loss(
        self, variables: Variables, batch: Array | None, keys: Key[Array, "n"]
    ) -> LossOutput:
        clips = build_clips(self._config, batch, keys)
        strength, scale = jax.vmap(_sample_strength_and_scale)(keys)
        lens = self._module.apply(variables, scale * clips.requests, strength) / scale  # pyrefly: ignore
        position_loss, motion_loss = self._compute_loss_terms(clips, lens, strength)
        metrics = {"miss": position_loss.mean(), "travel": motion_loss.mean()}
        return LossOutput((position_loss + motion_loss).mean(), metrics, {})

    def evaluate_batch(
        self, variables: Variables, batch: Array | None, keys: Key[Array, "n"]
    ) -> dict[str, Array]:
        clips = build_clips(self._config, batch, keys)
        lens: Array = self._module.apply(variables, clips.requests)  # pyrefly: ignore
        results = {"requests": clips.requests, "targets": clips.targets, "lens": lens}
        results["loss"] = jnp.add(*self._compute_loss_terms(clips, lens, DEFAULT_STRENGTH))
        if clips.curves is not None:
            for name, path in (("sharpness", lens), ("raw_sharpness", clips.requests)):
                results[name] = interpolate_sharpness(clips.curves, DIOPTRES, path).mean(axis=1)
        return results

    def summarize_results(self, results: dict[str, np.ndarray]) -> dict[str, float]:
        raw_travel = max(compute_travel(results["requests"]).sum(), 1e-9)
        scores = {
            "loss": results["loss"].mean(),
            "reduction_percent": 100 * (1 - compute_travel(results["lens"]).sum() / raw_travel),
            "error_dioptres": np.abs(results["lens"] - results["targets"]).mean(),
        }
        if "sharpness" in results:
            ratio = results["sharpness"].sum() / results["raw_sharpness"].sum()
            scores["sharpness_change_percent"] = 100 * (ratio - 1)
        return {name: float(value) for name, value in scores.items()}

    def render_images(self, results: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        names = "requests", "targets", "lens"
        paths = {name: results[name][:_PLOTTED_CLIP_COUNT] for name in names}
        times_s = np.arange(results["lens"].shape[1]) / FPS
        return {"clips": render_figure(plot_lens_paths(times_s, paths, "dioptres"))}

    def _compute_loss_terms(
        self, clips: Clips, lens: Array, strength: Array | float
    ) -> tuple[Array, Array]:
        position_loss = compute_position_loss(self._config, lens, clips.targets, clips.curves)
        return position_loss, compute_motion_loss(self._config, lens, strength)


def _sample_strength_and_scale(key: Key[Array, ""]) -> tuple[Array, Array]:
    """The scale is an augmentation: it swaps near and far, and varies the lens's sensitivity."""
    sampler = ArraySampler(jax.random.fold_in(key, 0))
    strength, sign = sampler.sample_uniform(0, 1), jnp.sign(sampler.sample_uniform(-1, 1, 1))
    return strength, sign * sampler.sample_log_uniform(0.4, 1.6)


SYSTEM = System(ModelConfig, TaskConfig, FocusTask)
