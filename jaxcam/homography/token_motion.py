"""Measures the motion of each token, and fits the basis weights to it.

The paper's transformer learns both tasks, which takes millions of pairs. With them built in, it
only has to learn the features and the weight of each token.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxcam.geometry.homographies import solve_positive_definite
from jaxcam.homography.bases import evaluate_bases
from jaxcam.homography.config import LEVEL_STRIDES, ShapeHW
from jaxcam.layers import concatenate_channels
from jaxcam.ops.grids import FeatureMap, average_pool

_TOKEN_STRIDE = LEVEL_STRIDES[0]
_INVERSE_TEMPERATURE = 20.0
_PRIOR_SIGMA_TOKENS = 2.5
_DAMPING = 1e-3


class TokenMotion(NamedTuple):
    """Each token's normal equations, `[[xx, xy], [xy, yy]] @ motion = [x, y]`, in pixels."""

    xx: FeatureMap
    xy: FeatureMap
    yy: FeatureMap
    x: FeatureMap
    y: FeatureMap
    mismatch: FeatureMap


def match_globally(a: FeatureMap, b: FeatureMap) -> TokenMotion:
    """Correlates every token of `a` with every token of `b`, under a Gaussian motion prior."""
    batch_size, row_count, column_count, _ = a.shape
    a, b = (_normalize_features(x).reshape(batch_size, -1, x.shape[-1]) for x in (a, b))
    y, x = np.indices((row_count, column_count), np.float32).reshape(2, 1, 1, -1)
    offset_x, offset_y = jnp.subtract(x, x.mT), jnp.subtract(y, y.mT)
    squared_distance = offset_x**2 + offset_y**2
    similarity = a @ b.mT
    log_prior = -squared_distance / (2 * _PRIOR_SIGMA_TOKENS**2)
    probabilities = jax.nn.softmax(_INVERSE_TEMPERATURE * similarity + log_prior, axis=-1)
    mean_x, mean_y, mean_square, mean_similarity = (
        (probabilities * values).sum(-1).reshape(batch_size, row_count, column_count, 1)
        for values in (offset_x, offset_y, squared_distance, similarity)
    )
    precision = 1 / (0.3 + jnp.maximum(mean_square - mean_x**2 - mean_y**2, 0))
    x, y = (_TOKEN_STRIDE * precision * mean for mean in (mean_x, mean_y))
    return TokenMotion(precision, 0 * precision, precision, x, y, 1.01 - mean_similarity)


def match_locally(a: FeatureMap, b: FeatureMap, in_bounds: FeatureMap, stride: int) -> TokenMotion:
    """Applies Lucas-Kanade to features that are within about `stride` pixels of each other."""
    padded = jnp.pad(a + b, [(0, 0), (1, 1), (1, 1), (0, 0)]) / 4
    dx = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    dy = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    error = a - b
    factors = (dx, dx), (dx, dy), (dy, dy), (dx, error), (dy, error), (error, error)
    products = concatenate_channels(*((p * q).mean(-1, keepdims=True) for p, q in factors))
    pooled = average_pool(products * in_bounds, _TOKEN_STRIDE // stride)
    xx, xy, yy, x, y, mismatch = jnp.split(pooled, len(factors), axis=-1)
    # Normalized, so that a strongly textured token has no more weight than another.
    norm = xx + yy + mismatch
    norm += 0.05 * norm.mean((1, 2), keepdims=True) + 1e-9
    return TokenMotion(*(term / norm for term in (xx, xy, yy, stride * x, stride * y, mismatch)))


def compute_motion_features(motion: TokenMotion, stride: int) -> FeatureMap:
    """Returns the transformer's input channels: motion, texture, mismatch and position."""
    trace = motion.xx + motion.yy + 1e-6
    x, y = (2 * term / (stride * trace) for term in (motion.x, motion.y))
    bounded = [jnp.tanh(term) for term in (x, y, 3 * (x**2 + y**2))]
    logarithms = jnp.log(concatenate_channels(trace, motion.mismatch) + 1e-4) / 2
    grid_hw = trace.shape[1:3]
    positions = 3 * (np.dstack(list(np.indices(grid_hw, np.float32))) / max(grid_hw) - 0.4)
    return concatenate_channels(
        *bounded,
        logarithms - logarithms.mean((1, 2), keepdims=True),
        jnp.broadcast_to(positions, (*trace.shape[:3], 2)),
    )


@partial(jax.jit, static_argnames="shape_hw")
def fit_basis_weights(
    motion: TokenMotion, token_weights: Float[Array, "n tokens"], shape_hw: ShapeHW
) -> Float[Array, "n 8"]:
    """Solves the weighted least-squares problem of all tokens of an image of `shape_hw`."""
    grid_xy = np.indices(motion.xx.shape[1:3])[::-1].reshape(2, -1).T
    u, v = evaluate_bases(_TOKEN_STRIDE * (grid_xy + 0.25), shape_hw).swapaxes(0, 1)
    uu, uv, vv = (np.einsum("ti,tj->tij", p, q) for p, q in ((u, u), (u, v), (v, v)))

    def sum_tokens(terms: tuple[FeatureMap, ...], tables: list[np.ndarray]) -> Array:
        values = jnp.stack([term.reshape(token_weights.shape) for term in terms], axis=1)
        return jnp.tensordot(values * token_weights[:, None], np.stack(tables), precision="highest")

    normal = sum_tokens(motion[:3], [uu, uv + uv.mT, vv])
    identity = np.eye(8, dtype=np.float32)[None]
    damping = _DAMPING * (normal * identity).sum(axis=(1, 2), keepdims=True) + 1e-9
    right_hand_side = sum_tokens(motion[3:5], [u, v])[..., None]
    return solve_positive_definite(normal + damping * identity, right_hand_side)[..., 0]


def _normalize_features(x: FeatureMap) -> FeatureMap:
    x -= x.mean((1, 2), keepdims=True)
    return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) + 1e-6)
