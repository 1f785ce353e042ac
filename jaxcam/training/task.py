"""The interface between a system and the training loop."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float, Int, Key, UInt8

from jaxcam.config import parse_config
from jaxcam.errors import JaxcamError
from jaxcam.registry import Network
from jaxcam.training.config import Config

Variables = dict[str, Any]
"""Flax collections. "params" is optimized; the others, such as "batch_stats", are model state."""
Examples = Any
"""A pytree of arrays whose first axis indexes examples."""


class LossOutput(NamedTuple):
    """The result of `Task.compute_loss`."""

    loss: Float[Array, ""]
    """The mean over the batch. A GAN sums both losses, each with the other's gradient stopped."""
    metrics: dict[str, Float[Array, ""]]
    updated_collections: Variables
    """New values of collections other than "params"."""


class Task(Protocol):
    """The model, data and loss of one training stage.

    `compute_loss` and `evaluate_batch` receive one device's examples, under the axis name
    `devices.AXIS_NAME`. Each example has its own PRNG key, which depends only on the seed and the
    example's index. A task that generates its data from the keys returns None from `load_batch`.
    """

    validation_size: int
    """The number of validation examples."""

    def init_variables(self, key: Key[Array, ""]) -> Variables:
        """Returns randomly initialized variables."""
        ...

    @abstractmethod
    def load_batch(self, example_indices: Int[np.ndarray, "n"], validation: bool) -> Examples:
        """Loads examples on the host. Training indices increase from 0 over the whole run."""
        ...

    def create_sample_batch(self, count: int) -> Examples:
        """Returns `count` examples for profiling. Only their shapes must match real training."""
        ...

    def run_forward_pass(self, variables: Variables, batch: Examples, keys: Key[Array, "n"]) -> Any:  # noqa: ANN401
        """Applies the network as in inference, without the loss."""
        ...

    @abstractmethod
    def compute_loss(
        self, variables: Variables, batch: Examples, keys: Key[Array, "n"]
    ) -> LossOutput:
        """Returns the training loss, which the loop differentiates with respect to "params"."""
        ...

    @abstractmethod
    def evaluate_batch(
        self, variables: Variables, batch: Examples, keys: Key[Array, "n"]
    ) -> dict[str, Float[Array, "n ..."]]:
        """Returns per-example validation results."""
        ...

    def summarize_results(self, results: dict[str, np.ndarray]) -> dict[str, float]:
        """Reduces `results` to scores. The weights with the lowest "loss" are exported."""
        ...

    def render_images(
        self, results: dict[str, np.ndarray]
    ) -> dict[str, UInt8[np.ndarray, "h w 3"]]:
        """Returns RGB images of `results` for TensorBoard, by tag."""
        ...


class NetworkTask(Task):
    """The base class of a user's task, which has defaults for all but three methods.

    A subclass implements `load_batch`, `compute_loss` and `evaluate_batch`.
    """

    validation_size = 64

    def __init__(self, network: Network, config: Any, run: Config) -> None:  # noqa: ANN401
        """`config` is the `[task]` table of the stage, and `run` is the whole config."""
        self.network, self.config, self.run = network, config, run

    def init_variables(self, key: Key[Array, ""]) -> Variables:
        return self.network.init_variables(key)

    def create_sample_batch(self, count: int) -> Examples:
        return self.load_batch(np.arange(count), False)

    def run_forward_pass(self, variables: Variables, batch: Examples, keys: Key[Array, "n"]) -> Any:  # noqa: ANN401
        return self.evaluate_batch(variables, batch, keys)

    def summarize_results(self, results: dict[str, np.ndarray]) -> dict[str, float]:
        """Returns the mean of each result."""
        if "loss" not in results:
            raise JaxcamError(f'evaluate_batch must return a "loss", got {list(results)}')
        return {name: float(values.mean()) for name, values in results.items()}

    def render_images(
        self, results: dict[str, np.ndarray]
    ) -> dict[str, UInt8[np.ndarray, "h w 3"]]:
        return {}


class System(NamedTuple):
    """The config types of a trainable system, and the constructor of its `Task`."""

    model_config_type: type
    task_config_type: type
    task_factory: Callable[[Any, Any, Config], Task]
    """Takes the model config, the task config, and the run config (`seed`, `dtype`, `remat`)."""

    def parse_model_config(self, config: Config) -> Any:  # noqa: ANN401
        return parse_config(self.model_config_type, config.model, "model.")

    def build_task(self, config: Config, task_table: dict[str, Any]) -> Task:
        model_config = self.parse_model_config(config)
        task_config = parse_config(self.task_config_type, task_table, "task.")
        return self.task_factory(model_config, task_config, config)
