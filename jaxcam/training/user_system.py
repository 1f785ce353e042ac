"""A user's own network and task as a system."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.typing import ArrayLike

from jaxcam.config import check_network_dtype
from jaxcam.registry import Model, Network, SystemSpec, register_system
from jaxcam.serving import ServingFunction
from jaxcam.training.config import Config
from jaxcam.training.task import System, Task
from jaxcam.user_networks import UserModelConfig, UserNetwork, derive_config_type


@dataclass(frozen=True)
class _EmptyTaskConfig:
    pass


def define_system(
    name: str,
    network: type[nn.Module],
    task: Callable[[Network, Any, Config], Task],
    *,
    sample_inputs: Sequence[ArrayLike],
    task_config: type = _EmptyTaskConfig,
) -> SystemSpec:
    """Registers and returns a system that trains `network` on `task`.

    Args:
        name: Identifies the system in weights files.
        network: A module whose fields are the `[model]` table. A `dtype` or `remat` field is set
            from the run's config, and a `train` parameter of `__call__` defaults to False.
        task: A subclass of `NetworkTask`. It is called with the network, the `[task]` table and
            the run's config.
        sample_inputs: Arguments of the module's `__call__`, each with a leading batch axis. They
            give the shapes for initializing, exporting and profiling.
        task_config: The dataclass of the `[task]` table.
    """
    config_type = derive_config_type(network, UserModelConfig)
    inputs = tuple(np.asarray(array)[:1] for array in sample_inputs)
    inputs = tuple(array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) for array in inputs)

    def build_network(
        config: UserModelConfig, dtype: str = "float32", remat: bool = False
    ) -> Network:
        return UserNetwork(config.create_module(dtype, remat=remat), inputs)

    def build_task(model: UserModelConfig, config: object, run: Config) -> Task:
        return task(build_network(model, run.dtype, run.remat), config, run)

    def build_serving_function(model: Model, *, dtype: str = "float32") -> ServingFunction:
        check_network_dtype(dtype)
        return ServingFunction(build_network(model.config, dtype).apply, inputs)

    spec = SystemSpec(
        name,
        import_model_config_type=lambda: config_type,
        import_model_builder=lambda: build_network,
        import_training_system=lambda: System(config_type, task_config, build_task),
        import_serving_builder=lambda: build_serving_function,
    )
    register_system(spec)
    return spec
