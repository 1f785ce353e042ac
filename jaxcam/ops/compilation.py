"""Options for XLA's CPU compiler."""

from collections.abc import Callable
from typing import Any

import jax

# XLA defaults to 256-bit vectors; AVX-512 makes a warp a third faster.
_OPTIONS: dict[str, int | bool] = {"xla_cpu_prefer_vector_width": 512}


def jit_stage(function: Callable[..., Any], *static_argnames: str) -> Callable[..., Any]:
    """Compiles a function that the host calls directly. It cannot be nested in another jit."""
    return jax.jit(function, static_argnames=static_argnames, compiler_options=_OPTIONS)


def get_step_options(platform: str) -> dict[str, int]:
    """Returns the options with which the executor compiles a lowered step for `platform`."""
    if platform != "cpu" or jax.config.read("jax_disable_most_optimizations"):
        return {}
    # LLVM's -O1 compiles the steps a fifth faster than -O3, and they run equally fast.
    return {"xla_backend_optimization_level": 1}
