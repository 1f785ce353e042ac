"""The 2 x 2 information matrix of each cell's motion."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

Scalar = Array | np.ndarray | float


class Information(NamedTuple):
    """The inverse of the motion's covariance: a symmetric matrix, as one array an element."""

    xx: Array
    xy: Array
    yy: Array

    def multiply_vector(self, x: Array, y: Array) -> tuple[Array, Array]:
        return self.xx * x + self.xy * y, self.xy * x + self.yy * y

    def compute_chi_square(self, x: Array, y: Array) -> Array:
        """Returns the squared Mahalanobis length of the motion (x, y)."""
        return self.xx * x * x + 2 * self.xy * x * y + self.yy * y * y

    def solve_damped(self, x: Array, y: Array, damping: Scalar) -> tuple[Array, Array]:
        """Solves `(self + damping * I) @ result = (x, y)`."""
        xx, yy = self.xx + damping, self.yy + damping
        determinant = jnp.maximum(xx * yy - self.xy**2, 1e-5 * xx * yy)
        return (yy * x - self.xy * y) / determinant, (xx * y - self.xy * x) / determinant

    def add_noise(self, sigma: Scalar) -> "Information":
        """Adds `sigma**2` to the covariance, for motion that no homography explains."""
        precision = sigma**-2
        xx, xy = self.solve_damped(self.xx, self.xy, precision)
        _, yy = self.solve_damped(self.xy, self.yy, precision)
        return Information(xx * precision, xy * precision, yy * precision)

    def reduce_eigenvalues(self, amount: Scalar) -> "Information":
        """Subtracts `amount` from both eigenvalues, and clamps them at 0."""
        mean, half_difference = (self.xx + self.yy) / 2 - amount, (self.xx - self.yy) / 2
        radius = jnp.sqrt(half_difference**2 + self.xy**2 + 1e-12)
        largest, smallest = jnp.maximum(mean + radius, 0), jnp.maximum(mean - radius, 0)
        mean, scale = (largest + smallest) / 2, (largest - smallest) / (2 * radius)
        half_difference *= scale
        return Information(mean + half_difference, scale * self.xy, mean - half_difference)

    def flatten_cells(self) -> "Information":
        """Returns the elements as `[1, cells]`, to broadcast with `[k, cells]`."""
        return Information(*(element.reshape(1, -1) for element in self))
