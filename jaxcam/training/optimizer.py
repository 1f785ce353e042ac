"""The Optax chain and learning rate schedule of a stage."""

from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcam.config import suggest_name
from jaxcam.errors import JaxcamError
from jaxcam.training.config import OptimizerConfig, Stage

Params = dict[str, Any]
"""The "params" collection, by top-level module."""
OptimizerState = OrderedDict[str, Any]
"""The state of each transformation in the chain, by name."""


def build_optimizer(stage: Stage) -> optax.GradientTransformation:
    """Returns AdamW with clipping and per-module rates. All stages have one state structure."""
    config = stage.optimizer
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()

    def scale_modules(updates: Any, _params: object) -> Params:  # noqa: ANN401
        check_rate_scales(config, updates)
        scales = config.rate_scales.items()
        return updates | {name: optax.tree.scale(scale, updates[name]) for name, scale in scales}

    return optax.named_chain(
        ("clip", clip),
        ("adam", optax.scale_by_adam(config.beta1, config.beta2)),
        ("weight_decay", optax.add_decayed_weights(config.weight_decay)),
        ("schedule", optax.scale_by_learning_rate(build_schedule(stage))),
        ("rate_scales", optax.stateless(scale_modules)),
    )


def build_schedule(stage: Stage) -> optax.Schedule:
    """Returns the learning rate by the run's step index: linear warmup times cosine decay."""
    config, step_count = stage.optimizer, len(stage.steps)
    warmup_steps = max(config.warmup_share * step_count, config.warmup_steps)
    decay = optax.cosine_decay_schedule(config.learning_rate, step_count, config.final_share)

    def compute_learning_rate(step: Any) -> jax.Array:  # noqa: ANN401
        stage_step = step - stage.steps.start
        return jnp.minimum((stage_step + 1) / (warmup_steps + 1.0), 1) * decay(stage_step)

    return compute_learning_rate


def check_rate_scales(config: OptimizerConfig, params: Params) -> None:
    for name in config.rate_scales:
        if name not in params:
            raise JaxcamError(
                f"optimizer.rate_scales names an unknown module {name}; "
                f"{suggest_name(name, params)}"
            )


def init_optimizer_state(params: Params) -> OptimizerState:
    """Returns the all-zero initial state on the host, without compiling a program per shape."""
    optimizer = build_optimizer(Stage(range(1), OptimizerConfig(), {}))
    shapes = jax.eval_shape(optimizer.init, params)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def get_adam_state(state: OptimizerState) -> optax.ScaleByAdamState:
    """Returns the part of `state` that determines the rest."""
    return state["adam"]


def restore_optimizer_state(adam_state: optax.ScaleByAdamState) -> OptimizerState:
    """The inverse of `get_adam_state`."""
    state = init_optimizer_state(adam_state.mu)  # pyrefly: ignore
    state.update(adam=adam_state, schedule=optax.ScaleByScheduleState(adam_state.count))
    return state
