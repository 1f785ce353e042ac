import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxcam.profiling.flops import count_flops

SQUARE = np.ones((8, 8), np.float32)
ONE_MATMUL = 2 * 8**3


def trace_and_count(function, *arguments, platform="cpu"):
    return count_flops(jax.make_jaxpr(function)(*arguments).jaxpr, platform)


def test_count_matches_xla_without_loops():
    def apply_layer(x, kernel):
        features = lax.conv_general_dilated(x, kernel, (2, 1), "VALID", feature_group_count=2)
        return (features * features + 1).reshape(-1, 8) @ SQUARE

    arguments = np.ones((2, 6, 9, 10), np.float32), np.ones((4, 3, 3, 3), np.float32)
    expected = jax.jit(apply_layer).lower(*arguments).cost_analysis()["flops"]
    assert trace_and_count(apply_layer, *arguments).by_dtype == {"float32": expected}


def test_nested_loops_count_every_iteration():
    def run_nested_loops(x):
        return lax.fori_loop(0, 5, lambda _, x: lax.map(lambda y: y @ y, x), x)

    assert trace_and_count(run_nested_loops, np.stack([SQUARE] * 3)).matrix == {
        "float32": 15 * ONE_MATMUL
    }


def test_while_loop_is_flagged_as_uncounted():
    flops = trace_and_count(
        lambda x: lax.while_loop(lambda x: x[0, 0] < 99, lambda x: x @ x, x), SQUARE
    )
    assert (flops.matrix.total(), flops.uncounted) == (ONE_MATMUL, {"while"})


@pytest.mark.parametrize(("platform", "matmuls"), [("cpu", 1), ("cuda", 2), ("tpu", 0)])
def test_only_the_selected_platform_branch_is_counted(platform, matmuls):
    def multiply_by_platform(x):
        return lax.platform_dependent(x, cpu=lambda x: x @ x, cuda=lambda x: x @ x @ x, default=abs)

    assert (
        trace_and_count(multiply_by_platform, SQUARE, platform=platform).matrix.total()
        == matmuls * ONE_MATMUL
    )


def test_flops_are_counted_per_float_dtype():
    def multiply_mixed_dtypes(x):
        half, integers = x.astype(jnp.bfloat16), x.astype(jnp.int32)
        return jnp.matmul(half, half, preferred_element_type=jnp.float32) + integers * integers

    assert trace_and_count(multiply_mixed_dtypes, SQUARE).by_dtype == {
        "bfloat16": ONE_MATMUL,
        "float32": 64,
    }
