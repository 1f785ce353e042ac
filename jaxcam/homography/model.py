"""The model that `jaxcam.load("homography")` returns: the network, and then the refinement."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Shaped

from jaxcam.homography.config import ModelConfig
from jaxcam.homography.network import HomoGAN
from jaxcam.homography.pyramid import MIN_IMAGE_SIDE
from jaxcam.homography.steps import Estimate, align_frames

__all__ = ["ModelConfig", "build_model"]


class Aligner(HomoGAN):
    def __call__(
        self, a: Shaped[Array, "*batch h w c"], b: Shaped[Array, "*batch h w c"]
    ) -> Estimate:
        """Estimates the homography from `a` to `b`, which have one size and a small motion."""
        if a.ndim < 3 or a.shape[:-1] != b.shape[:-1] or min(a.shape[-3:-1]) < MIN_IMAGE_SIDE:
            raise ValueError(
                f"expected two arrays [..., H, W, C] of one size with H and W at least "
                f"{MIN_IMAGE_SIDE}, got {a.shape} and {b.shape}"
            )
        return align_frames(self.variables, a, b, config=self.config, dtype=self.dtype)


def build_model(config: ModelConfig, dtype: Any = jnp.float32, *, remat: bool = False) -> Aligner:  # noqa: ANN401
    return Aligner(config, dtype, remat)
