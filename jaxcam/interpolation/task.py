"""The training task: triplets from videos or Vimeo-90K, mixed with synthetic layered scenes."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, UInt8

from jaxcam.config import make_bounded_field
from jaxcam.data.video_segments import split_videos
from jaxcam.errors import JaxcamError
from jaxcam.interpolation.augmentation import augment_example
from jaxcam.interpolation.benchmark_layouts import find_benchmark
from jaxcam.interpolation.config import SCALES, ModelConfig
from jaxcam.interpolation.datasets import (
    SEGMENT_FRAMES,
    Dataset,
    Examples,
    ImageTripletDataset,
    TextureDataset,
    VideoDataset,
    Windows,
    sample_windows,
)
from jaxcam.interpolation.flow_cache import (
    MARGIN,
    FlowCache,
    FlowExamples,
    create_blank_examples,
    flip_example,
)
from jaxcam.interpolation.flows import build_flow_pyramid
from jaxcam.interpolation.guided import GuidedNetwork, LevelOutput
from jaxcam.interpolation.losses import texture_consistency_loss
from jaxcam.interpolation.model import build_model
from jaxcam.interpolation.pairs import map_over_pair
from jaxcam.interpolation.paths import Curvature
from jaxcam.interpolation.planes import from_planar, get_array_layout, to_planar
from jaxcam.interpolation.synthesis import synthesize_planes
from jaxcam.interpolation.user_network import UserInterpolator
from jaxcam.ops.grids import average_pool
from jaxcam.references import import_function
from jaxcam.training.config import Config
from jaxcam.training.task import LossOutput, System, Task, Variables

# Loss weights of the frames that the guided network's levels synthesize, by scale.
_LEVEL_WEIGHTS = {4: 0.4, 2: 1.0}
_VIMEO_VALIDATION_STRIDE = 100
_TYPICAL_RMS_ERROR = 0.02


@dataclass(frozen=True)
class TaskConfig:
    data: str = ""
    """A directory of videos, or of Vimeo-90K. If it is empty, every example is synthetic."""
    validation_videos: str = ""
    """A directory. By default, every sixth video or every hundredth triplet is held out."""
    crop: int = make_bounded_field(256, 16, 2048)
    synthetic_share: float = make_bounded_field(0.5, 0, 1)
    extrapolation_share: float = make_bounded_field(0.25, 0, 1)
    """For the guided network only. The paper's network follows `model.extrapolates`."""
    validation_examples: int = make_bounded_field(256, 1)
    pool_gb: float = make_bounded_field(4.0, 0)
    """Memory for decoded video."""
    reuse: int = make_bounded_field(64, 1)
    """Examples sampled before a segment of the pool is replaced."""
    flow_reuse: int = make_bounded_field(8, 1)
    """How often an example is used, with one flow. This and the next two are for "guided"."""
    cached_examples: int = make_bounded_field(512, 1)
    """Examples held in memory with their flows, from which each batch is drawn."""
    two_frame_share: float = make_bounded_field(0.3, 0, 1)
    """The probability of withholding the frames before and after an example's pair."""
    squared_share: float = make_bounded_field(0.0, 0, 1)
    """Interpolates the reconstruction loss from L1 at 0 to RMS at 1."""
    evenness: float = make_bounded_field(0.0, 0, 1)
    """At 1, each example's loss is divided by its RMS error, as in a mean of PSNRs."""
    flow_cost: float = make_bounded_field(0.0, 0)
    """Loss weight of the motion error in pixels, on synthetic examples."""
    tcl_alpha: float = make_bounded_field(0.0, 0)
    tcl_matching: Literal["census", "rgb"] = "census"
    tcl_patch: Literal[3, 5, 7, 9] = 3
    tcl_radius: int = make_bounded_field(3, 0, 8)
    extra_loss: str = ""
    """A "package.module:function" of `(prediction, target, [a, b])`, whose mean is added."""
    extra_cost: float = make_bounded_field(1.0, 0)


class _BaseTask:
    """The data and the image losses that all networks share."""

    def __init__(self, model: ModelConfig, task: TaskConfig, run: Config, margin: int = 0) -> None:
        if task.crop % SCALES[0]:
            raise JaxcamError(f"task.crop must be a multiple of {SCALES[0]}, got {task.crop}")
        self.model, self.task, self.seed = model, task, run.seed
        self.network = build_model(model, run.dtype, remat=run.remat)
        self._extra_loss = import_function(task.extra_loss) if task.extra_loss else None
        self.validation_size = task.validation_examples
        self._datasets = _create_datasets(task, task.crop + margin, run.seed)

    def init_variables(self, key: Key[Array, ""]) -> Variables:
        return self.network.init_variables(key)

    def summarize_results(self, results: dict[str, np.ndarray]) -> dict[str, float]:
        """Each of `results` except "t" is a PSNR, whose name follows the job's in its score."""
        psnrs = {name: values for name, values in results.items() if name != "t"}
        jobs = {"interpolation": results["t"] <= 1, "extrapolation": results["t"] > 1}
        means = {
            f"{job}_{name}": float(values[is_job].mean())
            for name, values in psnrs.items()
            for job, is_job in jobs.items()
            if is_job.any()
        }
        return {"loss": float(10 ** (-np.mean([*psnrs.values()]) / 20)), **means}

    def render_images(
        self, results: dict[str, np.ndarray]
    ) -> dict[str, UInt8[np.ndarray, "h w 3"]]:
        return {}

    def _get_seed(self, validation: bool) -> int:
        return 0 if validation else self.seed + 1

    def _get_synthetic_share(self, validation: bool) -> float:
        """Validation uses real video only, if there is any."""
        return (0 if validation else self.task.synthetic_share) if self.task.data else 1

    def _sample_windows(
        self, validation: bool, indices: np.ndarray, synthetic: np.ndarray | bool
    ) -> Windows:
        is_guided = self.model.kind == "guided"
        share = self.task.extrapolation_share if is_guided else self.model.extrapolates
        return sample_windows(
            self._datasets[validation],
            indices,
            synthetic,
            seed=self._get_seed(validation),
            extrapolation_share=share,
            varies_time=is_guided,
        )

    def _compute_image_loss(
        self, outputs: list[tuple[float, Array]], frames: Float[Array, "n 3 h w 3"]
    ) -> tuple[Array, dict[str, Array]]:
        """Returns the loss and the metrics of weighted `outputs`. The last is the prediction."""
        task, (a, b, target) = self.task, jnp.unstack(frames, axis=1)
        loss, metrics, prediction = jnp.zeros(()), {}, outputs[-1][1]
        for weight, output in outputs:
            rms = jnp.sqrt(_compute_mse(output, target))
            l1 = abs(output - target).mean(axis=(1, 2, 3))
            example_weights = (_TYPICAL_RMS_ERROR / jax.lax.stop_gradient(rms)) ** task.evenness
            loss += weight * (example_weights * (l1 + task.squared_share * (rms - l1))).mean()
        if task.tcl_alpha:
            metrics["tcl"] = texture_consistency_loss(
                prediction,
                [a, b],
                matching=task.tcl_matching,
                patch=task.tcl_patch,
                radius=task.tcl_radius,
                alpha=task.tcl_alpha,
            )
            loss += metrics["tcl"]
        if self._extra_loss:
            metrics["extra"] = jnp.mean(self._extra_loss(prediction, target, [a, b]))
            loss += task.extra_cost * metrics["extra"]
        return loss, metrics | {"psnr": _compute_psnr(prediction, target).mean()}


class InterpolationTask(_BaseTask):
    """Trains a network that maps two frames to a third: the paper's, or a user's."""

    def load_batch(self, example_indices: Int[np.ndarray, "n"], validation: bool) -> Examples:
        seed, share = self._get_seed(validation), self._get_synthetic_share(validation)
        draws = [np.random.default_rng([seed, i, 1]).random() for i in example_indices.tolist()]
        synthetic = np.less(draws, share)
        frames, t, _ = self._sample_windows(validation, example_indices, synthetic)
        return Examples(frames[:, :3].copy(), t, synthetic if share else None)

    def create_sample_batch(self, count: int) -> Examples:
        """With `synthetic_share=0`, the step renders no scenes even if `task.data` is empty."""
        examples = self.load_batch(np.arange(count), False)
        return examples if self.task.synthetic_share else examples._replace(synthetic=None)

    def run_forward_pass(
        self, variables: Variables, batch: Examples, keys: Key[Array, "n"]
    ) -> Array:
        a, b, _ = jnp.unstack(jnp.asarray(batch.frames) / 255, axis=1)
        return self.network.apply(variables, a, b)

    def compute_loss(
        self, variables: Variables, batch: Examples, keys: Key[Array, "n"]
    ) -> LossOutput:
        frames, _ = jax.vmap(augment_example)(batch, keys)
        (a, b, _), metrics, collections = jnp.unstack(frames, axis=1), {}, {}
        if isinstance(self.network, UserInterpolator):
            key = jax.random.fold_in(keys[0], 1)
            output, collections = self.network.apply_in_training(variables, a, b, key)
        else:
            output, intermediates = self.network.apply(variables, a, b, mutable="intermediates")
            metrics["offset_px"] = jnp.stack(jax.tree.leaves(intermediates)).mean()
        loss, image_metrics = self._compute_image_loss([(1.0, output)], frames)
        return LossOutput(loss, metrics | image_metrics, collections)

    def evaluate_batch(
        self, variables: Variables, batch: Examples, keys: Key[Array, "n"]
    ) -> dict[str, Array]:
        frames = jnp.asarray(batch.frames) / 255
        if not self.task.data:
            frames = jax.vmap(augment_example)(batch, keys)[0]
        a, b, target = jnp.unstack(frames, axis=1)
        output = jnp.clip(self.network.apply(variables, a, b), 0, 1)
        return {"psnr": _compute_psnr(output, target), "t": jnp.asarray(batch.t)}


class GuidedTask(_BaseTask):
    """Trains the guided network on cached flows."""

    def __init__(self, model: ModelConfig, task: TaskConfig, run: Config) -> None:
        super().__init__(model, task, run, MARGIN)
        self._training_cache, self._validation_cache = (
            FlowCache(
                partial(self._sample_windows, validation),
                synthetic_share=self._get_synthetic_share(validation),
                size=task.validation_examples if validation else task.cached_examples,
                reuse=task.flow_reuse,
                seed=self._get_seed(validation),
                augments=not validation,
            )
            for validation in (False, True)
        )

    def load_batch(self, example_indices: Int[np.ndarray, "n"], validation: bool) -> FlowExamples:
        if validation:
            return self._validation_cache.load_examples(example_indices)
        return self._training_cache.sample_crops(example_indices, self.task.two_frame_share)

    def create_sample_batch(self, count: int) -> FlowExamples:
        return create_blank_examples(count, self.task.crop)

    def run_forward_pass(
        self, variables: Variables, batch: FlowExamples, keys: Key[Array, "n"]
    ) -> Array:
        return self._run_levels(variables, batch)[0][-1][1]

    def compute_loss(
        self, variables: Variables, batch: FlowExamples, keys: Key[Array, "n"]
    ) -> LossOutput:
        batch = jax.vmap(flip_example)(batch, keys)
        outputs, motions = self._run_levels(variables, batch)
        loss, metrics = self._compute_image_loss(outputs, jnp.asarray(batch.frames) / 255)
        true_motion, errors = jnp.asarray(batch.true_motion_xy[:, 0]), []
        for motion in motions[::-1]:
            true_motion = average_pool(true_motion, true_motion.shape[1] // motion.shape[1])
            errors.append(abs(motion - true_motion).mean(axis=(1, 2, 3)))
        metrics["flow_px"] = (jnp.stack(errors).mean(axis=0) * batch.synthetic).mean()
        return LossOutput(loss + self.task.flow_cost * metrics["flow_px"], metrics, {})

    def evaluate_batch(
        self, variables: Variables, batch: FlowExamples, keys: Key[Array, "n"]
    ) -> dict[str, Array]:
        def compute_psnr(gaps: Array) -> Array:
            output = self.run_forward_pass(variables, batch._replace(gaps=gaps), keys)
            return _compute_psnr(jnp.clip(output, 0, 1), jnp.asarray(batch.frames[:, 2]) / 255)

        alone, with_neighbours = jax.lax.map(compute_psnr, jnp.stack([0 * batch.gaps, batch.gaps]))
        return {"psnr": alone, "with_neighbours_psnr": with_neighbours, "t": jnp.asarray(batch.t)}

    def _run_levels(
        self, variables: Variables, batch: FlowExamples
    ) -> tuple[list[tuple[float, Array]], list[Array]]:
        """Returns each of `_LEVEL_WEIGHTS` with its level's frames, and every level's motion."""
        frames, t, gaps = map(jnp.asarray, (batch.frames, batch.t, batch.gaps))
        flows, fields = (jnp.asarray(x, jnp.float32) for x in (batch.flows, batch.curvature))
        pairs, layout = to_planar(frames[:, :2] / 255), get_array_layout(3, jnp.float32)

        def run_network(network: GuidedNetwork) -> list[LevelOutput]:
            encodings = map_over_pair(lambda x: network.encode_frames(x, layout, 1), pairs)
            pyramid = build_flow_pyramid(encodings.color, flows)
            return network.run_levels(encodings, pyramid, Curvature(fields, gaps), t, len(SCALES))

        levels = dict(zip(SCALES, self.network.apply(variables, method=run_network), strict=True))
        synthesize = partial(synthesize_planes, pairs=pairs, t=t, layout=layout, method="cubic")
        outputs = [
            (weight, from_planar(synthesize(levels[scale].parameters, cell=scale)))
            for scale, weight in _LEVEL_WEIGHTS.items()
        ]
        return outputs, [level.motion_xy for level in levels.values()]


def _create_datasets(task: TaskConfig, crop: int, seed: int) -> tuple[Dataset, Dataset]:
    """Returns the training set and the validation set."""
    if not task.data:
        return TextureDataset(crop, seed + 1), TextureDataset(crop, 0)
    if benchmark := find_benchmark(Path(task.data), "train"):
        _, triplets = benchmark
        held_out = triplets[::_VIMEO_VALIDATION_STRIDE]
        del triplets[::_VIMEO_VALIDATION_STRIDE]
        if not triplets:
            raise JaxcamError(f"{task.data} needs a triplet to train on and one to validate on")
        return ImageTripletDataset(triplets, crop, seed), ImageTripletDataset(held_out, crop, 0)
    training, held_out = split_videos(
        task.data, task.validation_videos, segment_frames=SEGMENT_FRAMES, min_frames=6
    )
    return (
        VideoDataset(training, crop, seed, pool_gb=task.pool_gb, reuse=task.reuse),
        VideoDataset(held_out, crop, 0, pool_gb=task.pool_gb / 4, reuse=task.reuse),
    )


def _compute_mse(output: Array, target: Array) -> Float[Array, "n"]:
    """Includes the variance of 8-bit quantization, so that a static crop has a finite PSNR."""
    return ((output - target) ** 2).mean(axis=(1, 2, 3)) + 1 / (12 * 255**2)


def _compute_psnr(output: Array, target: Array) -> Float[Array, "n"]:
    return -10 * jnp.log10(_compute_mse(output, target))


def _create_task(model: ModelConfig, task: TaskConfig, run: Config) -> Task:
    return (GuidedTask if model.kind == "guided" else InterpolationTask)(model, task, run)


SYSTEM = System(ModelConfig, TaskConfig, _create_task)
