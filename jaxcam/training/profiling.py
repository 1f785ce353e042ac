"""A training config's forward pass and training step, as profiler workloads."""

from typing import Any

import jax
import numpy as np

from jaxcam.profiling.workload import Workload
from jaxcam.training import devices
from jaxcam.training.batches import (
    Batch,
    check_batch_size,
    compute_batch_indices,
    reshape_to_batch,
)
from jaxcam.training.config import Config
from jaxcam.training.step import (
    build_device_step,
    build_step,
    derive_example_keys,
    init_train_state,
    init_variables,
)
from jaxcam.training.task import System, Variables

PASS_DESCRIPTIONS = {
    "forward": "The forward pass of the recipe's network.",
    "step": "The recipe's sharded training step.",
}


class TrainingPasses:
    """Builds workloads of `config`'s last stage. `pass_name` is a key of `PASS_DESCRIPTIONS`."""

    def __init__(self, system: System, config: Config) -> None:
        self.config = config
        self._stage = config.build_last_stage()
        self._task = system.build_task(config, self._stage.task)

    def init_variables(self) -> Variables:
        return init_variables(self._task, self.config)

    def get_batch_indices(self, pass_name: str, device_count: int | None) -> np.ndarray:
        """Returns the shards of the first `device_count` devices; one microbatch for "forward"."""
        indices = compute_batch_indices(self.config)[:device_count]
        return indices if pass_name == "step" else indices[:, 0]

    def build_workload(
        self, pass_name: str, variables: Variables, device_count: int | None = None
    ) -> Workload:
        """Returns the pass on the first `device_count` local devices, by default all."""
        indices = self.get_batch_indices(pass_name, device_count)
        if pass_name == "step":
            function = build_step(self._task, self.config, self._stage)
            state = init_train_state(variables)
        else:
            function, state = devices.map_over_devices(self._run_forward_pass), variables
        batch = devices.put_shards(self._create_batch(indices))
        arguments = devices.replicate_tree(state, len(indices)), batch
        return Workload(function, arguments, indices.size, "examples")

    def build_abstract_workload(self, pass_name: str, mesh: jax.sharding.Mesh) -> Workload:
        """Returns the pass on `mesh`, with the axis `AXIS_NAME`, without allocating variables."""
        check_batch_size(self.config, mesh.size)
        indices = np.arange(self.config.batch, dtype=np.int32)
        indices = indices.reshape(mesh.size, self.config.accumulate, -1)
        state = jax.eval_shape(self._task.init_variables, jax.random.key(0))
        replicated, sharded = jax.P(), jax.P(devices.AXIS_NAME)
        if pass_name == "step":
            function = build_device_step(self._task, self.config, self._stage)
            state, out_specs = jax.eval_shape(init_train_state, state), replicated
        else:
            function, indices, out_specs = self._run_forward_pass, indices[:, 0], sharded

        def run_pass(state: Any, batch: Batch) -> Any:  # noqa: ANN401
            return function(state, jax.tree.map(lambda x: x[0], batch))

        mapped = jax.shard_map(
            run_pass,
            mesh=mesh,
            in_specs=(replicated, sharded),
            out_specs=out_specs,
            check_vma=False,
        )
        jitted = jax.jit(mapped, donate_argnums=(0,) if pass_name == "step" else ())
        arguments = state, self._create_batch(indices)
        return Workload(jitted, arguments, indices.size, "examples", replicated=(0,))

    def _create_batch(self, indices: np.ndarray) -> Batch:
        return reshape_to_batch(self._task.create_sample_batch(indices.size), indices)

    def _run_forward_pass(self, variables: Variables, batch: Batch) -> Any:  # noqa: ANN401
        keys = derive_example_keys(jax.random.key(0), batch)
        return self._task.run_forward_pass(variables, batch.examples, keys)


def build_step_workload(system: System, config: Config) -> Workload:
    """Returns the training step on all local devices, from randomly initialized variables."""
    passes = TrainingPasses(system, config)
    return passes.build_workload("step", passes.init_variables())


def describe_settings(config: Config, workload: Workload) -> dict[str, Any]:
    """Returns the settings that a profile of `workload` records."""
    settings = {key: getattr(config, key) for key in ("accumulate", "dtype", "remat")}
    return {"batch": workload.items} | settings
