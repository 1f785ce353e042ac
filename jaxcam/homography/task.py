"""Trains HomoGAN without labels, optionally with supervision from synthetic pairs."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, Key, UInt8

from jaxcam.config import make_bounded_field
from jaxcam.geometry.homographies import project_points
from jaxcam.homography import losses
from jaxcam.homography.bases import compute_flow
from jaxcam.homography.config import LEVEL_STRIDES, ModelConfig
from jaxcam.homography.datasets import FrameFormat, open_pair_readers
from jaxcam.homography.losses import compute_weighted_means, swap_directions
from jaxcam.homography.network import HomoGAN, Prediction, standardize_images, warp_features
from jaxcam.homography.scene_rendering import (
    Examples,
    FrameLayout,
    Scenes,
    remove_margin,
    render_examples,
)
from jaxcam.homography.scene_sampling import (
    get_texture_shape,
    sample_real_scene,
    sample_synthetic_scene,
)
from jaxcam.homography.steps import encode_frames, predict_alignment
from jaxcam.ops.grids import FeatureMap, compute_in_bounds_mask
from jaxcam.synthetic.planes import CATEGORIES
from jaxcam.training.config import Config
from jaxcam.training.task import LossOutput, System, Variables

# Scales the critic's reversed gradient on its way to the mask generator.
_GRADIENT_REVERSAL_FACTOR = 0.5
# Scenes with a foreground are the hardest, so they are oversampled.
_TRAINING_CATEGORIES = (*CATEGORIES, *CATEGORIES[-2:], CATEGORIES[-1])

LossTerms = dict[str, tuple[float, Array]]
"""The weight and the value of each loss, by its name in the metrics."""


@dataclass(frozen=True)
class TaskConfig:
    data: str = ""
    """A directory of videos, or CA-Unsupervised's. If empty, every example is synthetic."""
    validation_videos: str = ""
    synthetic_share: float = make_bounded_field(0.0, 0, 1)
    """The fraction of training examples that are synthetic."""
    margin: int = make_bounded_field(16, 0, 256)
    """Pixels around the network's input, which a warp may read."""
    validation_examples: int = make_bounded_field(256, 1)
    pool_gb: float = make_bounded_field(4.0, 0)
    reuse: int = make_bounded_field(64, 1)

    align_cost: float = make_bounded_field(1.0, 0)
    identity_cost: float = make_bounded_field(1.0, 0)
    masks: bool = False
    """Weights the alignment loss by the mask generator. The next five fields require it."""
    auxiliary_cost: float = make_bounded_field(0.2, 0)
    adversarial_cost: float = make_bounded_field(0.001, 0)
    penalty_cost: float = make_bounded_field(10.0, 0)
    displacement_cost: float = make_bounded_field(0.0, 0)
    """Trains the mask, without labels, to detect regions whose warp is deliberately displaced."""
    alternate: bool = False
    """Updates the critic and the other parameters on alternate steps, instead of together."""
    flow_cost: float = make_bounded_field(0.0, 0)
    """Like `plane_cost`, a loss against the ground truth of synthetic examples."""
    plane_cost: float = make_bounded_field(0.0, 0)


class _Activations(NamedTuple):
    """Of every pair from a to b, and then of every pair from b to a."""

    level_weights: list[Float[Array, "2n 8"]]
    flow: FeatureMap
    features: FeatureMap
    warped_other: FeatureMap
    in_bounds: FeatureMap
    identity_error: FeatureMap | None
    mask_logits: FeatureMap | None
    displaced_mask_logits: FeatureMap | None


class HomographyTask:
    def __init__(self, model: ModelConfig, task: TaskConfig, run: Config) -> None:
        self.model, self.task, self.run = model, task, run
        self.network = HomoGAN(model, run.dtype, run.remat)
        self.validation_size = task.validation_examples
        self.layout = FrameLayout(model.shape_hw, task.margin)
        self.readers = open_pair_readers(
            task.data,
            task.validation_videos,
            FrameFormat(get_texture_shape(self.layout), model.rgb_weights),
            run.seed,
            pool_gb=task.pool_gb,
            reuse=task.reuse,
        )

    def init_variables(self, key: Key[Array, ""]) -> Variables:
        return self.network.init_variables(key)

    def load_batch(self, example_indices: Int[np.ndarray, "n"], validation: bool) -> Scenes:
        get_pair = self.readers[validation].get_accessor(example_indices)

        def sample_scene(index: int) -> Scenes:
            rng = np.random.default_rng([0 if validation else self.run.seed + 1, index])
            # Unlabelled pairs cannot rank checkpoints, so validation is always synthetic.
            if not validation and self.task.data and rng.random() >= self.task.synthetic_share:
                return sample_real_scene(get_pair(index, rng), rng, self.layout)
            textures = [get_pair(index, rng)[0] for _ in range(2)]
            category = (
                CATEGORIES[index % len(CATEGORIES)]
                if validation
                else rng.choice(_TRAINING_CATEGORIES)
            )
            return sample_synthetic_scene(textures, rng, str(category), self.layout)

        scenes = map(sample_scene, example_indices.tolist())
        return jax.tree.map(lambda *arrays: np.stack(arrays), *scenes)

    def create_sample_batch(self, count: int) -> Scenes:
        return self.load_batch(np.arange(count), False)

    def run_forward_pass(
        self, variables: Variables, batch: Scenes, keys: Key[Array, "n"]
    ) -> Prediction:
        encode = partial(encode_frames, variables, config=self.model, dtype=self.run.dtype)
        a, b = (
            encode(remove_margin(frames, self.task.margin)[..., 0])
            for frames in jnp.unstack(render_examples(batch, keys, self.layout).frames, axis=1)
        )
        return predict_alignment(variables, a, b, config=self.model)

    def compute_loss(
        self, variables: Variables, batch: Scenes, keys: Key[Array, "n"]
    ) -> LossOutput:
        noise_keys, loss_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        examples = render_examples(batch, noise_keys, self.layout)
        return self.compute_example_loss(variables, examples, loss_keys)

    def compute_example_loss(
        self, variables: Variables, batch: Examples, keys: Key[Array, "n"]
    ) -> LossOutput:
        task, update_count = self.task, variables["turns"]["taken"]
        if task.alternate:
            trains_critic = update_count // self.run.accumulate % 2 == 1
            variables = _select_trainable_params(variables, trains_critic)
        displacement = None
        if task.masks and task.displacement_cost:
            sample = partial(losses.sample_displacement, shape_hw=self.model.shape_hw)
            keys, *view_keys = jax.vmap(partial(jax.random.split, num=3), out_axes=1)(keys)
            displacement = jax.vmap(sample)(jnp.concatenate(view_keys))
        method = partial(
            self._compute_activations, batch=batch, training=True, displacement=displacement
        )
        activations, updated = self.network.apply(variables, method=method, mutable=["batch_stats"])
        assert isinstance(activations, _Activations)
        weights, terms = activations.in_bounds, {}
        if (logits := activations.mask_logits) is not None:
            masks = jax.nn.sigmoid(logits)
            warped_masks = warp_features(swap_directions(masks), activations.flow, self.model)
            weights *= losses.intersect_masks(masks, warped_masks)
            terms["auxiliary"] = task.auxiliary_cost, -jax.nn.log_sigmoid(logits).mean()
            terms |= self._compute_adversarial_terms(variables, activations, masks, keys)
        if displacement is not None and (logits := activations.displaced_mask_logits) is not None:
            loss = losses.compute_displacement_loss(logits, displacement, activations.in_bounds)
            terms["displacement"] = task.displacement_cost, loss
        if task.align_cost:
            features, warped_other = activations.features, activations.warped_other
            triplet = features, swap_directions(features), warped_other
            terms["align"] = task.align_cost, losses.compute_alignment_loss(*triplet, weights)
        if activations.identity_error is not None:
            errors = compute_weighted_means(activations.identity_error, activations.in_bounds)
            terms["identity"] = task.identity_cost, 2 * errors.mean()
        terms |= self._compute_supervised_terms(activations, batch)
        loss = sum((weight * value for weight, value in terms.values()), jnp.zeros(()))
        metrics = {name: value for name, (_, value) in terms.items()}
        return LossOutput(loss, metrics, {**updated, "turns": {"taken": update_count + 1}})

    def evaluate_batch(
        self, variables: Variables, batch: Scenes, keys: Key[Array, "n"]
    ) -> dict[str, Array]:
        examples = render_examples(batch, keys, self.layout)
        method = partial(self._compute_activations, batch=examples, training=False)
        activations: Any = self.network.apply(variables, method=method)
        results = {"error_px": self._compute_flow_errors(activations.level_weights[-1], examples)}
        if activations.mask_logits is not None:
            predicted = activations.mask_logits > 0
            expected = _stack_views(examples.plane_masks) > 0.5
            regions = {"plane": (predicted, expected), "rest": (~predicted, ~expected)}
            for name, (p, q) in regions.items():
                results[f"{name}_intersection"] = compute_weighted_means(
                    p & q, activations.in_bounds
                )
                results[f"{name}_union"] = compute_weighted_means(p | q, activations.in_bounds)
        return {name: values.reshape(2, -1).mean(axis=0) for name, values in results.items()}

    def summarize_results(self, results: dict[str, np.ndarray]) -> dict[str, float]:
        errors = results["error_px"]
        scores = {"loss": errors.mean(), "median_px": np.median(errors)}
        for name in ("plane", "rest") if self.task.masks else ():
            union = max(results[f"{name}_union"].sum(), 1e-6)
            scores[f"{name}_iou"] = results[f"{name}_intersection"].sum() / union
        if self.task.masks and self.task.plane_cost:
            scores |= {"error_px": errors.mean(), "loss": errors.mean() + 1 - scores["rest_iou"]}
        return {name: float(value) for name, value in scores.items()}

    def render_images(
        self, results: dict[str, np.ndarray]
    ) -> dict[str, UInt8[np.ndarray, "h w 3"]]:
        return {}

    def _compute_activations(
        self,
        network: HomoGAN,
        batch: Examples,
        training: bool,
        displacement: FeatureMap | None = None,
    ) -> _Activations:
        def project_images(images: FeatureMap) -> FeatureMap:
            return network.project_images(images, training).astype(jnp.float32)

        margin = self.task.margin
        frames = standardize_images(_stack_views(batch.frames), self.model)
        features = project_images(remove_margin(frames, margin))
        pyramid = network.pyramid(features.astype(network.dtype))
        other_pyramid = list(map(swap_directions, pyramid))
        level_weights = network.transformer(pyramid, other_pyramid, training).level_weights
        flow = compute_flow(level_weights[-1], self.model.shape_hw)

        def pad_flow(flow: FeatureMap) -> FeatureMap:
            return jnp.pad(flow, [(0, 0), (margin, margin), (margin, margin), (0, 0)])

        def warp_other(uncropped: FeatureMap, flow: FeatureMap) -> FeatureMap:
            warped = warp_features(swap_directions(uncropped), pad_flow(flow), self.model)
            return remove_margin(warped, margin)

        def predict_mask_logits(warped: FeatureMap) -> FeatureMap:
            return network.predict_mask_logits(
                *(x.astype(network.dtype) for x in (features, warped))
            )

        uncropped_features = project_images(frames) if margin else features
        warped_other = warp_other(uncropped_features, flow)
        in_bounds = remove_margin(compute_in_bounds_mask(pad_flow(flow), 0), margin)
        identity_error = mask_logits = displaced_logits = None
        if training and self.task.identity_cost:
            identity_error = abs(project_images(warp_other(frames, flow)) - warped_other)
        if self.task.masks:
            mask_logits = predict_mask_logits(warped_other)
        if displacement is not None:
            displaced_logits = predict_mask_logits(
                warp_other(uncropped_features, flow + displacement)
            )
        return _Activations(
            level_weights,
            flow,
            features,
            warped_other,
            lax.stop_gradient(in_bounds),
            identity_error,
            mask_logits,
            displaced_logits,
        )

    def _compute_adversarial_terms(
        self,
        variables: Variables,
        activations: _Activations,
        masks: FeatureMap,
        keys: Key[Array, "n"],
    ) -> LossTerms:
        task, terms = self.task, {}
        critic: Any = partial(self.network.apply, variables, method="score_pairs")
        features, warped = activations.features, swap_directions(activations.warped_other)
        fake, reals = losses.build_critic_inputs(*lax.stop_gradient((features, warped)), masks)
        if task.adversarial_cost:
            reversed_fake = losses.reverse_gradient(fake, _GRADIENT_REVERSAL_FACTOR)
            loss = losses.compute_wasserstein_loss(critic, reversed_fake, reals)
            terms["adversarial"] = task.adversarial_cost, loss
        if task.adversarial_cost and task.penalty_cost:
            fractions = jax.vmap(partial(jax.random.uniform, shape=(2,)), out_axes=1)(keys)
            penalty = losses.compute_gradient_penalty(critic, fake, reals, fractions)
            terms["penalty"] = task.penalty_cost, penalty
        return terms

    def _compute_supervised_terms(self, activations: _Activations, batch: Examples) -> LossTerms:
        task, terms, is_labelled = self.task, {}, jnp.tile(batch.is_synthetic, 2)
        if task.flow_cost:
            # The logarithm keeps outliers from dominating the batch.
            level_losses = [
                jnp.log1p(2 * self._compute_flow_errors(weights, batch)) / stride
                for weights, stride in zip(activations.level_weights, LEVEL_STRIDES, strict=True)
            ]
            terms["flow"] = task.flow_cost, (is_labelled * sum(level_losses)).mean()
        if task.plane_cost and activations.mask_logits is not None:
            labels = _stack_views(batch.plane_masks)
            cross_entropy = optax.sigmoid_binary_cross_entropy(activations.mask_logits, labels)
            example_losses = compute_weighted_means(cross_entropy, activations.in_bounds)
            terms["plane"] = task.plane_cost, (is_labelled * example_losses).mean()
        return terms

    def _compute_flow_errors(self, weights: Float[Array, "2n 8"], batch: Examples) -> Array:
        """Returns the mean endpoint error of each direction of each pair, in pixels."""
        stride, shape_hw = LEVEL_STRIDES[0], self.model.shape_hw
        y, x = np.indices(shape_hw, np.float32)[:, ::stride, ::stride]
        u, v = jax.vmap(lambda matrix: project_points(matrix, x, y))(_stack_views(batch.matrices))
        flow_x, flow_y = jnp.unstack(stride * compute_flow(weights, shape_hw, stride), axis=-1)
        error_x, error_y = x[None] + flow_x - u, y[None] + flow_y - v
        return jnp.sqrt(error_x**2 + error_y**2 + 1e-6).mean(axis=(1, 2))


def _stack_views(pairs: Array | np.ndarray) -> Array:
    """Reorders `[n, 2, ...]` into `[2n, ...]`: every first view, then every second view."""
    return jnp.concatenate([pairs[:, 0], pairs[:, 1]])


def _select_trainable_params(variables: Variables, trains_critic: Array) -> Variables:
    """Returns the same values, with gradients for either the critic or all other submodules."""

    def mask_gradient(name: str, x: Array) -> Array:
        return jnp.where(trains_critic == (name == "critic"), x, lax.stop_gradient(x))

    params = {
        name: jax.tree.map(partial(mask_gradient, name), subtree)
        for name, subtree in variables["params"].items()
    }
    return variables | {"params": params}


SYSTEM = System(ModelConfig, TaskConfig, HomographyTask)
