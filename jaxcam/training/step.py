"""The training state and one data-parallel update of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Int, Key

from jaxcam.training.batches import Batch
from jaxcam.training.config import Config, Stage
from jaxcam.training.devices import AXIS_NAME, map_over_devices
from jaxcam.training.optimizer import (
    OptimizerState,
    Params,
    build_optimizer,
    build_schedule,
    init_optimizer_state,
)
from jaxcam.training.task import LossOutput, Task, Variables

_INIT_STREAM, _TRAINING_STREAM, VALIDATION_STREAM = range(3)

Metrics = dict[str, Array]


class TrainState(NamedTuple):
    step: Int[Array, ""]
    """The number of completed steps."""
    variables: Variables
    optimizer_state: OptimizerState
    averaged_params: Params
    """The exponential moving average of the "params" collection."""
    diverged_at: Int[Array, ""]
    """The first step with a non-finite loss, gradient or parameter, or 0."""

    @property
    def averaged_variables(self) -> Variables:
        return self.variables | {"params": self.averaged_params}


TrainStep = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]


def derive_stream_key(seed: int, stream: int) -> Key[Array, ""]:
    return jax.random.fold_in(jax.random.key(seed), stream)


def derive_example_keys(key: Key[Array, ""], batch: Batch) -> Key[Array, "n"]:
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.asarray(batch.indices))


def init_variables(task: Task, config: Config) -> Variables:
    """Returns the variables for `config.seed`, on the host."""
    # It runs once, and LLVM takes seconds to optimize a random initializer for each shape.
    init = jax.jit(task.init_variables, compiler_options={"xla_backend_optimization_level": 0})
    return jax.device_get(init(derive_stream_key(config.seed, _INIT_STREAM)))


def init_train_state(variables: Variables) -> TrainState:
    """Returns the state before the first step, on the host."""
    params, zero = variables["params"], np.zeros((), np.int32)
    return TrainState(zero, variables, init_optimizer_state(params), params, zero)  # pyrefly: ignore


def build_step(task: Task, config: Config, stage: Stage) -> TrainStep:
    """Returns the step for a replicated state, which it donates, and a sharded batch."""
    return map_over_devices(build_device_step(task, config, stage), donate_first_argument=True)


def build_device_step(task: Task, config: Config, stage: Stage) -> TrainStep:
    """Returns one device's step, to be mapped over the axis `AXIS_NAME`."""
    optimizer, schedule = build_optimizer(stage), build_schedule(stage)

    def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        key = jax.random.fold_in(derive_stream_key(config.seed, _TRAINING_STREAM), state.step)
        local_results = _accumulate_gradients(task, state.variables, batch, key)
        gradients, metrics, model_state = lax.pmean(local_results, AXIS_NAME)
        # `pmean` converts integer counters to floats.
        model_state = {
            name: optax.tree.cast_like(collection, state.variables[name])
            for name, collection in model_state.items()
        }
        params: Any = state.variables["params"]
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, params)
        params = optax.apply_updates(params, updates)

        step = state.step + 1
        # With the full decay, the initial parameters would dominate the average of early steps.
        decay = jnp.minimum(config.average, step / (step + 9))
        gradient_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(metrics["loss"] + gradient_norm + optax.tree.norm(params))
        next_state = TrainState(
            step,
            model_state | {"params": params},
            optimizer_state,  # pyrefly: ignore
            optax.incremental_update(params, state.averaged_params, 1 - decay),  # pyrefly: ignore
            jnp.where((state.diverged_at == 0) & ~is_finite, step, state.diverged_at),
        )
        metrics |= {"gradient_norm": gradient_norm, "learning_rate": schedule(state.step)}
        return next_state, metrics

    return train_step


def _accumulate_gradients(
    task: Task, variables: Variables, batch: Batch, key: Key[Array, ""]
) -> tuple[Params, Metrics, Variables]:
    """Returns the mean gradients and metrics over the microbatches, and the final model state.

    Optax's accumulators do not fit: `MultiSteps` takes one dispatch per microbatch, and
    `microbatch` cannot pass collections such as "batch_stats" from one to the next.
    """
    microbatch_count = len(batch.indices)

    def add_microbatch(carry: tuple, microbatch: Batch) -> tuple[tuple, Metrics]:
        total, model_state = carry

        def compute_loss(params: Params) -> tuple[Array, LossOutput]:
            keys = derive_example_keys(key, microbatch)
            output = task.compute_loss(model_state | {"params": params}, microbatch.examples, keys)
            return output.loss, output

        gradients, output = jax.grad(compute_loss, has_aux=True)(variables["params"])
        total = optax.tree.add_scale(total, 1 / microbatch_count, gradients)
        metrics = output.metrics | {"loss": output.loss}
        return (total, model_state | output.updated_collections), metrics

    model_state = {name: tree for name, tree in variables.items() if name != "params"}
    initial_carry = optax.tree.zeros_like(variables["params"]), model_state
    (gradients, model_state), metrics = lax.scan(add_microbatch, initial_carry, batch)
    return gradients, jax.tree.map(jnp.mean, metrics), model_state
