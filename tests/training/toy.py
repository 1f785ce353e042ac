"""A tiny GAN with BatchNorm and two phases. As a script, it runs `jaxcam train`."""

import os
import signal
import sys
import time
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxcam.data.shuffling import shuffle_indices
from jaxcam.registry import SystemSpec, register_system
from jaxcam.training.config import Config, OptimizerConfig, Phase
from jaxcam.training.devices import AXIS_NAME
from jaxcam.training.task import LossOutput, System

INPUTS = np.random.default_rng(0).normal(3, 2, (50, 4)).astype(np.float32)
TRUE_KERNEL = np.float32([[1], [-2], [0.5], [0]]) / 2
CONFIG = Config(
    system="toy",
    steps=12,
    batch=16,
    accumulate=2,
    average=0.5,
    log_every=2,
    evaluate_every=4,
    checkpoint_every=4,
    optimizer=OptimizerConfig(0.05, warmup_share=0.3, final_share=0.1, weight_decay=0.1),
    phases=(Phase(0.5, {"rate_scales": {"critic": 2.0}}, {"adversarial": 0.1}),),
)


@dataclass(frozen=True)
class ModelConfig:
    width: int = 8


@dataclass(frozen=True)
class TaskConfig:
    adversarial: float = 0.0
    nan_example_index: int = -1
    load_delay_s: float = 0.0


class ToyGan(nn.Module):
    config: ModelConfig

    def init_variables(self, key):
        return dict(self.init(key, INPUTS, INPUTS[:, :1], False))

    @nn.compact
    def __call__(self, x, real, training):
        x = nn.BatchNorm(not training, momentum=0.5, axis_name=AXIS_NAME, name="norm")(x)
        fake = nn.Dense(1, name="generator")(x)
        layers = [nn.Dense(self.config.width, parent=None), jnp.tanh, nn.Dense(1, parent=None)]
        critic = nn.Sequential(layers, name="critic")
        # Gradient reversal: the generator maximizes the loss that the critic minimizes.
        reversed_fake = 2 * jax.lax.stop_gradient(fake) - fake
        return fake, (nn.softplus(-critic(real)) + nn.softplus(critic(reversed_fake))).mean()


class ToyTask:
    validation_size = 21

    def __init__(self, model_config, task_config, config):
        self.network, self.task_config, self.seed = ToyGan(model_config), task_config, config.seed

    def init_variables(self, key):
        return self.network.init_variables(key)

    def load_batch(self, example_indices, validation):
        if validation:
            return INPUTS[example_indices]
        time.sleep(self.task_config.load_delay_s)
        is_nan = example_indices == self.task_config.nan_example_index
        inputs = INPUTS[shuffle_indices(example_indices, len(INPUTS), self.seed)]
        return np.where(is_nan[:, None], np.nan, inputs)

    def compute_loss(self, variables, batch, keys):
        real = batch @ TRUE_KERNEL + 0.1 * jax.vmap(lambda key: jax.random.normal(key, (1,)))(keys)
        (fake, critic_loss), updated = self.network.apply(
            variables, batch, real, True, mutable="batch_stats"
        )
        squared_error = jnp.square(fake - real).mean()
        adversarial = self.task_config.adversarial * critic_loss
        return LossOutput(squared_error + adversarial, {"adversarial": adversarial}, updated)

    def evaluate_batch(self, variables, batch, keys):
        fake, _ = self.network.apply(variables, batch, batch @ TRUE_KERNEL, False)
        return {"error": jnp.square(fake - batch @ TRUE_KERNEL)[:, 0], "input": batch[:, 0]}

    def summarize_results(self, results):
        return {"loss": float(results["error"].mean()), "checksum": float(results["input"].sum())}

    def render_images(self, results):
        return {"red": np.full((2, 3, 3), (255, 0, 0), np.uint8)}


SYSTEM = System(ModelConfig, TaskConfig, ToyTask)
SPEC = SystemSpec("toy", lambda: ModelConfig, lambda: ToyGan, lambda: SYSTEM)


def install_kill_during_save(step):
    """Kills this process after it writes the arrays of `step`, before it commits the directory."""
    rename = os.rename

    def rename_unless_commit(source, target, **options):
        if os.path.basename(target) == str(step):  # noqa: PTH119
            os.kill(os.getpid(), signal.SIGKILL)
        rename(source, target, **options)

    os.rename = rename_unless_commit


if __name__ == "__main__":
    from jaxcam.cli.main import main

    if kill_step := os.environ.get("KILL_DURING_SAVE"):
        install_kill_during_save(kill_step)
    register_system(SPEC)
    sys.exit(main(["train", *sys.argv[1:]]))
