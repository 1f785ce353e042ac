import jax
import numpy as np
import pytest

from jaxcam.ops.platforms import dispatch_by_platform, repeat_step, scan_steps, specialize_tracing


@jax.jit
def get_branch_index():
    return dispatch_by_platform(cpu=lambda: 0, cuda=lambda: 1, default=lambda: 2)


@pytest.mark.parametrize(("platform", "expected"), [("cuda", 1), ("tpu", 2), ("cpu", 0)])
def test_specialized_trace_has_one_branch_and_is_cached_separately(platform, expected):
    assert get_branch_index() == 0
    with specialize_tracing(platform):
        assert get_branch_index() == expected
        assert "cond" not in str(get_branch_index.trace().jaxpr)
    assert get_branch_index() == 0
    assert "cond" in str(get_branch_index.trace().jaxpr)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_repeat_step_applies_the_step_count_times(select_platform, platform):
    select_platform(platform)
    assert repeat_step(lambda pair: (pair[1], pair[0] + pair[1]), (0, 1), 10) == (55, 89)


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_scan_is_unrolled_only_on_accelerators(select_platform, platform):
    select_platform(platform)

    @jax.jit
    def compute_cumulative_sum(values):
        return scan_steps(lambda total, x: (total + x,) * 2, np.float32(0), values, unroll=8)[1]

    # 19 is not a multiple of the unroll factor.
    values = np.arange(19, dtype=np.float32)
    np.testing.assert_array_equal(compute_cumulative_sum(values), values.cumsum())
    assert ("tensor<8xf32>" in compute_cumulative_sum.lower(values).as_text()) == (
        platform != "cpu"
    )
