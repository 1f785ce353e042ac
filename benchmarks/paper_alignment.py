"""Trains a narrow paper network on scenes with known motion, and tests whether it aligns.

The loss sees only the target frame. The true motion is used to score the offsets afterwards.
"""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, path_aware_map
from jax.flatten_util import ravel_pytree

from jaxcam.interpolation.config import EXTRAPOLATION_TIME, ModelConfig
from jaxcam.interpolation.paper import PaperNetwork

_SIDE, _BATCH, _TEST_BATCHES = 32, 4, 64
_MAX_MOTION_PX = 5
_TEXTURE_CELLS_PX = 5, 10
_LEARNING_RATE, _WARMUP_STEPS = 2e-3, 100
# The deformable convolutions between a frame's finest features and the fusion, in series.
_FINEST_PATH = ("alignment", "Unit_5"), ("alignment", "Unit_6"), ("second_alignment",)


class Scenes(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    target: np.ndarray
    motion_xy: np.ndarray
    """From `a` to `b`, at the pixels of `target`."""


def render_scene(rng: np.random.Generator, t: float) -> Sequence[np.ndarray]:
    """Renders a disc and its background, each with its own texture and constant velocity."""

    def generate_texture() -> np.ndarray:
        shapes = [(2 * _SIDE // cell,) * 2 for cell in _TEXTURE_CELLS_PX]
        octaves = [rng.normal(size=(*x, 1)) + 0.3 * rng.normal(size=(*x, 3)) for x in shapes]
        size = (2 * _SIDE,) * 2
        noise = np.sum([cv2.resize(x, size, interpolation=cv2.INTER_CUBIC) for x in octaves], 0)
        return (0.5 + 0.18 * noise / noise.std()).astype(np.float32)

    textures = generate_texture(), generate_texture()
    velocities_xy = rng.uniform(-_MAX_MOTION_PX, _MAX_MOTION_PX, (2, 2))
    centre_xy, radius = rng.uniform(0, _SIDE, 2), rng.uniform(6, 14)

    def render_frame(time: float) -> tuple[np.ndarray, np.ndarray]:
        pixels_xy = np.moveaxis(np.indices((_SIDE, _SIDE))[::-1], 0, -1)
        layers_xy = (pixels_xy - time * velocities_xy[:, None, None]).astype(np.float32)
        background, disc = (
            cv2.remap(texture, xy + _SIDE // 2, None, cv2.INTER_CUBIC)  # pyrefly: ignore
            for texture, xy in zip(textures, layers_xy, strict=True)
        )
        inset = radius - np.linalg.norm(layers_xy[1] - centre_xy, axis=-1, keepdims=True)
        alpha = np.clip(0.5 + inset / 2, 0, 1)
        return np.clip(background + alpha * (disc - background), 0, 1), alpha[..., 0] > 0.5

    target, is_disc = render_frame(t)
    return render_frame(0)[0], render_frame(1)[0], target, velocities_xy[is_disc.astype(int)]


def sample_scenes(rng: np.random.Generator, t: float) -> Scenes:
    scenes = [render_scene(rng, t) for _ in range(_BATCH)]
    return Scenes(*(np.array(arrays, np.float32) for arrays in zip(*scenes, strict=True)))


def compute_mse(output: Any, target: Any) -> Any:  # noqa: ANN401
    return ((output - target) ** 2).mean(axis=(1, 2, 3))


def train_network(network: PaperNetwork, t: float, step_count: int) -> dict[str, Any]:
    """Minimizes the RMS error with Adam. Every step has new scenes."""
    # LLVM takes seconds to optimize a random initializer for each shape.
    init = jax.jit(network.init_variables, compiler_options={"xla_backend_optimization_level": 0})
    # With one parameter vector, the optimizer compiles to a few kernels instead of hundreds.
    vector, unravel = ravel_pytree(init(jax.random.key(0)))
    schedule = optax.warmup_cosine_decay_schedule(0, _LEARNING_RATE, _WARMUP_STEPS, step_count)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule, b2=0.99))

    def compute_loss(vector: jax.Array, scenes: Scenes) -> jax.Array:
        output = network.apply(unravel(vector), scenes.a, scenes.b)
        return jnp.sqrt(compute_mse(output, scenes.target)).mean()

    @jax.jit
    def run_step(vector: Any, state: Any, scenes: Scenes) -> tuple[Any, Any, jax.Array]:  # noqa: ANN401
        loss, gradient = jax.value_and_grad(compute_loss)(vector, scenes)
        update, state = optimizer.update(gradient, state)
        return vector + update, state, loss

    rng, state, losses = np.random.default_rng(1), optimizer.init(vector), []
    for step in range(1, step_count + 1):
        vector, state, loss = run_step(vector, state, sample_scenes(rng, t))
        losses.append(float(loss))
        if step % 200 == 0:
            print(f"step {step}: RMS error {np.mean(losses[-200:]):.4f}", flush=True)
    return unravel(vector)


def clear_offsets(variables: dict[str, Any]) -> dict[str, Any]:
    """Returns `variables` with the same gates, and with every offset 0."""

    def mask_channels(path: tuple[str, ...], array: jax.Array) -> np.ndarray | jax.Array:
        is_gate = np.arange(array.shape[-1]) % 3 == 2
        return np.asarray(array) * is_gate if path[-3].startswith("Deform") else array

    return path_aware_map(mask_channels, variables)  # pyrefly: ignore


def evaluate_network(network: PaperNetwork, variables: dict[str, Any], t: float) -> None:
    @jax.jit
    def predict_frames(variables: dict[str, Any], scenes: Scenes) -> tuple[jax.Array, jax.Array]:
        """Also returns both frames' displacements in pixels, summed along `_FINEST_PATH`."""
        output, state = network.apply(variables, scenes.a, scenes.b, capture_intermediates=True)
        outputs, displacement_xy = flatten_dict(state["intermediates"]), jnp.zeros(())
        for path in _FINEST_PATH:
            (taps,) = outputs[*path, "Deform_0", "Conv_0", "__call__"]  # pyrefly: ignore
            taps = taps.reshape(_BATCH, 2, *taps.shape[1:3], -1, 3)
            gates = jax.nn.sigmoid(taps[..., 2:])
            displacement_xy += 2 * (taps[..., :2] * gates).sum(axis=-2) / gates.sum(axis=-2)
        return output, displacement_xy  # pyrefly: ignore

    rng, unaligned = np.random.default_rng(0), clear_offsets(variables)
    errors, displacements_xy, motions_xy = [], [], []
    for _ in range(_TEST_BATCHES):
        scenes = sample_scenes(rng, t)
        output, displacement_xy = predict_frames(variables, scenes)
        outputs = output, predict_frames(unaligned, scenes)[0], (scenes.a + scenes.b) / 2, scenes.b
        errors.append([compute_mse(np.clip(x, 0, 1), scenes.target) for x in outputs])
        displacements_xy.append(displacement_xy)
        motions_xy.append(scenes.motion_xy[:, ::2, ::2])
    names = "network", "network with zero offsets", "blend of both frames", "second frame"
    for name, psnr in zip(names, -10 * np.log10(errors).mean(axis=(0, 2)), strict=True):
        print(f"{name}: {psnr:.2f} dB")
    motion = np.ravel(motions_xy)
    for index, displacement in enumerate(np.moveaxis(np.array(displacements_xy), 2, 0)):
        slope = np.polyfit(motion, displacement.ravel(), 1)[0]
        correlation = np.corrcoef(motion, displacement.ravel())[0, 1]
        print(
            f"offsets into frame {index}: {slope:.2f} times the motion (exactly aligned: "
            f"{index - t:g}), correlation {correlation:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("interpolation", "extrapolation"))
    parser.add_argument("--steps", type=int, default=1800, help=f"more than {_WARMUP_STEPS}")
    parser.add_argument("--channels", type=int, default=16)
    options = parser.parse_args()
    extrapolates = options.task == "extrapolation"
    config = ModelConfig(
        kind="paper", channels=options.channels, groups=1, blocks=1, extrapolates=extrapolates
    )
    network, t = PaperNetwork(config), EXTRAPOLATION_TIME if extrapolates else 0.5
    evaluate_network(network, train_network(network, t, options.steps), t)


if __name__ == "__main__":
    main()
