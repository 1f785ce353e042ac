"""Selects among implementations of a kernel by the platform that the program is compiled for."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.backend import backends

# Part of the key of JAX's tracing caches, so that no trace is reused for another platform.
_traced_platform = jax.make_user_context(default_value=None)


def get_platform_name(device: jax.Device) -> str:
    """Returns "cpu", "cuda", "rocm" or "tpu". `device.platform` is "gpu" for any GPU."""
    return next(name for name, client in backends().items() if client is device.client)


def specialize_tracing(platform: str) -> AbstractContextManager:
    """Returns a context in which kernels trace only their implementation for `platform`.

    That saves tracing time. The result is correct on any platform, but may be slow on others.
    """
    return _traced_platform(platform)


def dispatch_by_platform[Result](
    *arguments: Any,  # noqa: ANN401
    default: Callable[..., Result],
    **implementations: Callable[..., Result],
) -> Result:
    """`lax.platform_dependent`, which under `specialize_tracing` traces only one branch."""
    if (platform := _traced_platform.value) is None:
        return lax.platform_dependent(*arguments, default=default, **implementations)
    return implementations.get(platform, default)(*arguments)


def scan_steps[State, Output](
    step: Callable[[State, Any], tuple[State, Output]],
    state: State,
    inputs: Any = None,  # noqa: ANN401
    *,
    length: int | None = None,
    unroll: int | bool = True,
) -> tuple[State, Output]:
    """`lax.scan`, with `unroll` applied only on accelerators, and only to a concrete length.

    A GPU's loop costs kernel launches for its counter, its state and every output that it stores,
    and makes the host wait for any branch on constant `inputs`. On a CPU, unrolling would only add
    compile time.
    """
    scan = partial(lax.scan, jax.jit(step), xs=inputs, length=length)
    if any(jax.export.is_symbolic_dim(leaf.shape[0]) for leaf in jax.tree.leaves(inputs)):
        return scan(state)
    return dispatch_by_platform(state, cpu=scan, default=partial(scan, unroll=unroll))


def repeat_step[State](step: Callable[[State], State], state: State, count: int) -> State:
    """`scan_steps` for a `step` without inputs or outputs."""
    return scan_steps(lambda state, _: (step(state), None), state, length=count)[0]
