"""Overfits a paper-size interpolator to a few triplets with its recipe's training step."""

import argparse
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Array, Key

from jaxcam.interpolation.datasets import Examples
from jaxcam.interpolation.task import SYSTEM, InterpolationTask
from jaxcam.synthetic.textures import generate_dead_leaves
from jaxcam.training import devices
from jaxcam.training.config import Config, read_config
from jaxcam.training.profiling import build_step_workload
from jaxcam.training.task import LossOutput, Variables

# Per frame. The two inputs are two frames apart.
_SHIFTS_YX = (0, 3), (2, -2), (-3, 1), (1, 2)


class FixedTripletTask(InterpolationTask):
    def create_sample_batch(self, count: int) -> Examples:
        side, times = self.task.crop, (0, 2, 4) if self.model.extrapolates else (0, 2, 1)
        frames = []
        for index in range(count):
            texture = generate_dead_leaves(np.random.default_rng(index), 2 * side, 2 * side)[
                ..., :3
            ]
            shift = np.array(_SHIFTS_YX[index % len(_SHIFTS_YX)])
            frames.append([np.roll(texture, t * shift, (0, 1))[:side, :side] for t in times])
        return Examples(np.array(frames), np.full(count, times[2] / 2, np.float32), None)

    def compute_loss(
        self, variables: Variables, batch: Examples, keys: Key[Array, "n"]
    ) -> LossOutput:
        """Uses fixed keys, so that augmentation is identical at every step."""
        return super().compute_loss(
            variables, batch, jax.random.split(jax.random.key(0), len(keys))
        )


def run_overfitting(config: Config) -> Iterator[dict[str, float]]:
    """Yields each step's metrics, which are computed before its update."""
    step, (state, batch), *_ = build_step_workload(
        SYSTEM._replace(task_factory=FixedTripletTask), config
    )
    for _ in range(config.steps):
        state, metrics = step(state, batch)
        yield {name: float(value) for name, value in devices.fetch_replica(metrics).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=("interpolation_paper", "extrapolation_paper"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    schedule = "steps=100", "optimizer.warmup_steps=20", "optimizer.learning_rate=2e-4"
    sizes = "batch=3", "task.crop=32", "dtype=float32"
    config = read_config(options.recipe, [*schedule, *sizes, *options.set])
    for step, metrics in enumerate(run_overfitting(config)):
        if step % 10 == 0 or step == config.steps - 1:
            psnr, offset = metrics["psnr"], metrics["offset_px"]
            print(f"after {step} steps: {psnr:.2f} dB, mean offset {offset:.2f} px", flush=True)


if __name__ == "__main__":
    main()
