"""Frame pairs as arrays `[n, 2, ...]`, so that one traced operation serves both frames."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

PairMap = Float[Array, "n 2 h w c"]


def stack_pair[Tree](first: Tree, second: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.stack([a, b], axis=1), first, second)


def split_pair(pair: Array) -> tuple[Array, Array]:
    return pair[:, 0], pair[:, 1]


def map_over_pair(function: Callable[..., Any], *pairs: Any) -> Any:  # noqa: ANN401
    """Applies a batched `function` to both frames of every pair, as one batch of `2 n`."""
    result = function(*jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), pairs))
    return jax.tree.map(lambda x: x.reshape(-1, 2, *x.shape[1:]), result)
