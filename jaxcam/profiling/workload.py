"""A function with example arguments, which is the unit that the profiler measures.

A system's `workloads.py` lists its workloads as `WORKLOADS = {"name": build_x_workload}`. A
builder takes `batch`, `dtype` and optionally `size`, all with defaults, and returns a `Workload`.
`jaxcam profile --list` prints its one-line docstring.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Workload(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    items: int
    """How many of `unit` one call processes."""
    unit: str
    analytic_flops: int | None = None
    """The textbook FLOP count of its matmuls and convolutions."""
    replicated: tuple[int, ...] = ()
    """The indices of the weight arguments. All others have a leading batch axis."""


def is_differentiable(workload: Workload) -> bool:
    """Returns whether `workload` has both a float argument and a float result."""
    results = jax.eval_shape(workload.function, *workload.arguments)
    return bool(_select_float_leaves(results) and _select_float_leaves(workload.arguments))


def add_gradients(workload: Workload) -> Workload:
    """Differentiates half the results' sum of squares with respect to every float argument."""

    def compute_gradients(*arguments: Any) -> list[jax.Array]:  # noqa: ANN401
        def compute_loss(arguments: tuple) -> jax.Array:
            results = _select_float_leaves(workload.function(*arguments))
            return jnp.stack([jnp.square(x.astype(jnp.float32)).sum() for x in results]).sum() / 2

        return _select_float_leaves(jax.grad(compute_loss, allow_int=True)(arguments))

    return workload._replace(function=compute_gradients, analytic_flops=None)


def _select_float_leaves(tree: object) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
