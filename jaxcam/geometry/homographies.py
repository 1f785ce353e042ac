"""Homographies as 3 x 3 matrices that map (x, y) points.

Fits are conditioned for `uv` coordinates, which are 0 at the image centre and span -1 to 1 along
the longer side.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

Matrix = Float[Array | np.ndarray, "3 3"]
Points = Float[Array | np.ndarray, "*points 2"]


def compose_homographies(*matrices: Matrix) -> Float[Array, "3 3"]:
    """Returns the product of `matrices`, scaled so that element [2, 2] is 1."""
    product = jnp.asarray(matrices[0], jnp.float32)
    for matrix in matrices[1:]:
        # Accelerators round matmul inputs by default, which costs whole pixels.
        product = jnp.matmul(product, jnp.asarray(matrix, jnp.float32), precision="highest")
    return product / product[2, 2]


def project_points(
    matrix: Matrix, x: Array | np.ndarray, y: Array | np.ndarray
) -> tuple[Array, Array]:
    """Maps points through `matrix`. `x` and `y` are separate so that a sampler can fuse this."""
    u, v, w = (row[0] * x + (row[1] * y + row[2]) for row in jnp.asarray(matrix))
    scale = 1 / jnp.maximum(w, 1e-6)
    return u * scale, v * scale


def build_resize_matrix(
    source_hw: tuple[int, ...], target_hw: tuple[int, ...]
) -> Float[np.ndarray, "3 3"]:
    """Returns the mapping from an image of shape `source_hw` to its copy resized to `target_hw`."""
    return build_scale_matrix(target_hw[1] / source_hw[1], target_hw[0] / source_hw[0])


def build_scale_matrix(scale_x: float, scale_y: float) -> Float[np.ndarray, "3 3"]:
    """Returns a scaling about the image's outer corner, which is at (-0.5, -0.5)."""
    return np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])


def build_pixels_from_uv(height: int, width: int) -> Float[np.ndarray, "3 3"]:
    """Returns the mapping from `uv` to the pixel coordinates of a `height` x `width` image."""
    radius = max(height, width) / 2
    return np.array([[radius, 0, (width - 1) / 2], [0, radius, (height - 1) / 2], [0, 0, 1]])


def add_identity(delta: Float[Array, "8"]) -> Float[Array, "3 3"]:
    """Returns the identity with `delta` added to its first eight elements."""
    return jnp.pad(delta, (0, 1)).reshape(3, 3) + np.eye(3, dtype=np.float32)


def build_dlt_equations(source_uv: Points, target_uv: Points) -> Float[Array, "*points 2 8"]:
    """Returns A such that `A @ delta = target - source` if `add_identity(delta)` maps them."""
    # Constant points stay in NumPy, which keeps their equations out of the compiled program.
    xp = np if isinstance(source_uv, np.ndarray) and isinstance(target_uv, np.ndarray) else jnp
    x, y, u, v = (uv[..., axis] for uv in (source_uv, target_uv) for axis in (0, 1))
    one, zero = np.ones(x.shape, np.float32), np.zeros(x.shape, np.float32)
    x_terms = x, y, one, zero, zero, zero, -u * x, -u * y
    y_terms = zero, zero, zero, x, y, one, -v * x, -v * y
    return xp.stack(x_terms + y_terms, axis=-1).reshape(*x.shape, 2, 8)  # pyrefly: ignore


def fit_homography(source_uv: Points, target_uv: Points) -> Float[Array, "3 3"]:
    """Returns the linear least-squares homography from `source_uv` to `target_uv`."""
    equations = build_dlt_equations(source_uv, target_uv).reshape(-1, 8)
    augmented = jnp.column_stack([equations, jnp.ravel(target_uv - source_uv)])
    normal = jnp.matmul(equations.T, augmented, precision="highest")
    return add_identity(solve_positive_definite(normal[:, :8], normal[:, 8:])[:, 0])


def solve_positive_definite(
    matrix: Float[Array, "*batch n n"], right_hand_sides: Float[Array, "*batch n k"]
) -> Float[Array, "*batch n k"]:
    """Solves small systems by Gauss-Jordan elimination. LAPACK would take one call a system."""
    size = matrix.shape[-1]

    def apply_pivot(index: Array, rows: Array) -> Array:
        def select_index(array: Array, axis: int) -> Array:
            return lax.dynamic_index_in_dim(array, index, axis, allow_negative_indices=False)

        pivot_row = select_index(rows, -2)
        pivot_row /= select_index(pivot_row, -1)
        is_pivot = lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 2) == index
        return jnp.where(is_pivot, pivot_row, rows - select_index(rows, -1) * pivot_row)

    augmented = jnp.concatenate([matrix, right_hand_sides], -1)
    return lax.fori_loop(0, size, apply_pivot, augmented)[..., size:]
