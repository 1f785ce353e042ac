"""Builds the network that a `ModelConfig` selects."""

from typing import Any

import jax.numpy as jnp

from jaxcam.interpolation.config import ModelConfig
from jaxcam.interpolation.guided import GuidedNetwork
from jaxcam.interpolation.paper import PaperNetwork
from jaxcam.interpolation.user_network import UserInterpolatorConfig

__all__ = ["ModelConfig", "build_model"]


def build_model(
    config: ModelConfig | UserInterpolatorConfig,
    dtype: Any = jnp.float32,  # noqa: ANN401
    *,
    remat: bool = False,
) -> Any:  # noqa: ANN401
    """`dtype` is that of the activations. With `remat`, the backward pass recomputes them."""
    if isinstance(config, UserInterpolatorConfig):
        return config.build_network(dtype, remat=remat)
    return (GuidedNetwork if config.kind == "guided" else PaperNetwork)(config, dtype, remat)
