"""Automatic derivatives against finite differences."""

from functools import partial

import jax
import numpy as np

compute_jvp = jax.jit(jax.jvp, static_argnums=0)


@partial(jax.jit, static_argnums=0)
def compute_value(function, arguments):
    return function(*arguments)


@partial(jax.jit, static_argnums=0)
def compute_vjp(function, arguments, cotangent):
    return jax.vjp(function, *arguments)[1](cotangent)


def assert_gradients_match(function, arguments, *, step=1e-2, rtol=2e-2, one_sided=False):
    """Checks forward and reverse mode along a random direction of each argument.

    `one_sided` uses forward differences, for points where `function` is not differentiable. Three
    programs are compiled, and reused by later calls with the same `function` and shapes.
    """
    rng, arguments = np.random.default_rng(0), tuple(arguments)
    cotangent = rng.standard_normal(compute_value(function, arguments).shape).astype(np.float32)
    gradients = compute_vjp(function, arguments, cotangent)
    backward_step = 0 if one_sided else step
    for index, argument in enumerate(arguments):
        direction = rng.uniform(0.2 if one_sided else -1, 1, argument.shape).astype(np.float32)
        tangents = tuple(
            direction if other == index else np.zeros_like(x) for other, x in enumerate(arguments)
        )
        upper, lower = (
            compute_value(function, (*arguments[:index], x, *arguments[index + 1 :]))
            for x in (argument + step * direction, argument - backward_step * direction)
        )
        expected = (np.asarray(upper) - np.asarray(lower)) / (step + backward_step)
        tangent = np.asarray(compute_jvp(function, arguments, tangents)[1])
        assert np.linalg.norm(expected) > 0
        assert np.linalg.norm(tangent - expected) < rtol * np.linalg.norm(expected)
        np.testing.assert_allclose(
            np.vdot(gradients[index], direction),
            np.vdot(tangent, cotangent),
            atol=1e-4 * np.linalg.norm(tangent * cotangent),
            rtol=1e-4,
            equal_nan=False,
        )
