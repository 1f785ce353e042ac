"""Limits XLA's fusion on a CPU, where it would recompute a value for each of its consumers."""

from jax import lax

from jaxcam.ops.platforms import dispatch_by_platform


def materialize[Arrays](arrays: Arrays) -> Arrays:
    """Returns the pytree `arrays`, which a CPU writes to memory before any consumer reads it.

    Otherwise XLA recomputes it for each tap of a following filter. On a GPU, recomputing costs
    less than another kernel launch, so there this is the identity.
    """
    return dispatch_by_platform(arrays, cpu=lax.optimization_barrier, default=_get_unchanged)


def _get_unchanged[Arrays](arrays: Arrays) -> Arrays:
    return arrays
