"""A pair of grey images at one level of a Gaussian pyramid."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxcam.ops.fusion import materialize
from jaxcam.ops.sampling import sample_image
from jaxcam.ops.stencils import blur_binomial

Flow = Float[Array, "2 *candidates h w"]


class Level(NamedTuple):
    a: Float[Array, "h w"]
    dense_b: Float[Array, "rows columns"]
    """Blurred like `a` but not yet decimated, so that sampling between pixels does not alias."""
    density: int
    """Pixels of `dense_b` per pixel of `a`, along each axis."""

    @property
    def b(self) -> Float[Array, "h w"]:
        return self.dense_b[:: self.density, :: self.density]

    def build_coarser_level(self, density: int) -> "Level":
        """`density` is 2, or 1 for a level at which `b` is never sampled."""
        dense_b = blur_binomial(self.b, stride=2 // density)
        return Level(blur_binomial(self.a, stride=2), dense_b, density)

    def warp_b(self, flow: Flow) -> Float[Array, "*candidates h w"]:
        """Samples `b` at the destination of each pixel of `a`."""
        x, y = (self.density * position for position in _compute_destinations(flow))
        method = "cubic" if self.density == 1 else "bilinear"
        return materialize(sample_image(self.dense_b[..., None], x, y, method)[..., 0])


def is_in_bounds(flow: Flow) -> Bool[Array, "*candidates h w"]:
    """Returns whether each pixel's destination is inside the frame."""
    height, width = flow.shape[-2:]
    x, y = _compute_destinations(flow)
    return (jnp.minimum(x, y) > -0.5) & (x < width - 0.5) & (y < height - 0.5)


def _compute_destinations(flow: Flow) -> tuple[Array, Array]:
    *_, rows, columns = jnp.indices(flow.shape[1:], jnp.float32, sparse=True)
    return columns + flow[0], rows + flow[1]
