"""A user's Linen module in the role of the paper's network: it maps two RGB frames to a third."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxcam.errors import JaxcamError
from jaxcam.ops.grids import FeatureMap, pad_to_multiple
from jaxcam.user_networks import UserModelConfig, UserNetwork

_SAMPLE_SIDE = 64


@dataclass(frozen=True)
class UserInterpolatorConfig(UserModelConfig):
    kind: ClassVar[str] = "user"
    size_multiple: ClassVar[int]
    extrapolates: bool = False

    def build_network(self, dtype: Any, *, remat: bool) -> "UserInterpolator":  # noqa: ANN401
        side = _SAMPLE_SIDE + -_SAMPLE_SIDE % self.size_multiple
        frames = np.zeros((1, side, side, 3), np.float32)
        network = UserNetwork(self.create_module(dtype, remat=remat), (frames, frames))
        return UserInterpolator(network, self.size_multiple)


@dataclass(frozen=True)
class UserInterpolator:
    """Gives `network` one batch axis, and sides that are a multiple of `size_multiple`."""

    network: UserNetwork
    size_multiple: int

    def init_variables(self, key: Key[Array, ""]) -> dict[str, Any]:
        return self.network.init_variables(key)

    def apply(
        self,
        variables: dict[str, Any],
        a: Float[Array, "*batch h w 3"],
        b: Float[Array, "*batch h w 3"],
    ) -> Float[Array, "*batch h w 3"]:
        return self._run_padded(variables, a, b, mutable=[])[0]

    def apply_in_training(
        self, variables: dict[str, Any], a: FeatureMap, b: FeatureMap, key: Key[Array, ""]
    ) -> tuple[FeatureMap, dict[str, Any]]:
        """Returns the frames, and the new values of collections such as "batch_stats"."""
        mutable = [name for name in variables if name != "params"]
        mode = self.network.get_mode_options(train=True)
        return self._run_padded(variables, a, b, mutable=mutable, rngs=key, **mode)

    def _run_padded(
        self, variables: dict[str, Any], a: Array, b: Array, **options: object
    ) -> tuple[Array, dict[str, Any]]:
        shape = a.shape
        a, b = (
            pad_to_multiple(
                jnp.asarray(x, jnp.float32).reshape(-1, *shape[-3:]), self.size_multiple
            )
            for x in (a, b)
        )
        frames, collections = self.network.apply(variables, a, b, **options)
        if (actual := getattr(frames, "shape", type(frames).__name__)) != a.shape:
            name = type(self.network.module).__name__
            raise JaxcamError(f"{name} must return an array of shape {a.shape}, got {actual}")
        return frames[:, : shape[-3], : shape[-2]].astype(jnp.float32).reshape(shape), collections
