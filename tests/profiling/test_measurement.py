import time
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcam
from jaxcam.profiling.timing import Timing, time_interleaved

MATRIX = np.ones((384, 384), np.float32)


def apply_layers(x):
    with jax.named_scope("light"):
        corner = jnp.tanh(x[:2, :2])
    with jax.named_scope("heavy"):
        return jax.lax.fori_loop(0, 4, lambda _, y: y @ x / 384, x), corner


@pytest.fixture(scope="module")
def result():
    return jaxcam.profile(apply_layers, MATRIX, items=384, unit="rows", seconds=0)


def test_byte_and_flop_counts_match_the_function(result):
    assert result.matrix_flops == 4 * 2 * 384**3
    assert result.bytes == pytest.approx(2 * MATRIX.nbytes, abs=64)
    assert result.peak_bytes >= result.bytes
    assert result.items_per_s == 384 / result.time.median_s
    assert result.bound == "compute"


def test_slowest_operation_is_labelled_with_its_scope(result):
    assert result.operations[0].module == "apply_layers/heavy"
    assert result.operations[0].name in result.hlo
    assert "while" not in {operation.opcode for operation in result.operations}
    assert f"apply_layers/heavy: {result.operations[0].name}" in str(result)


def test_roofline_uses_the_matmul_rate_of_each_dtype(result):
    synthetic = replace(
        result,
        time=Timing(10.0, 9.0, 11.0, 5),
        flops_by_dtype={"float32": 100, "bfloat16": 800},
        matmul_flops_per_s={"float32": 100.0, "bfloat16": 400.0},
        bytes=1000,
        copy_bytes_per_s=500.0,
    )
    assert (synthetic.bound, synthetic.roofline_share) == ("compute", 0.3)
    synthetic = replace(synthetic, bytes=2500)
    assert (synthetic.bound, synthetic.roofline_share) == ("memory", 0.5)


def test_static_arguments_work_and_donated_arguments_stay_valid():
    @partial(jax.jit, donate_argnums=0, static_argnums=1)
    def run_step(state, power):
        return jnp.zeros(()), {"w": state["w"] ** power}

    state = {"w": jnp.ones((64, 64))}
    result = jaxcam.profile(run_step, state, 2, seconds=0)
    assert result.peak_bytes < 2 * state["w"].nbytes
    assert state["w"].sum() == 64 * 64


def test_pmapped_function_counts_every_device():
    run_step = jax.pmap(lambda x: jax.lax.pmean(x @ x, "devices"), "devices")
    result = jaxcam.profile(run_step, np.ones((4, 16, 16), np.float32), seconds=0)
    assert (result.devices, result.matrix_flops) == (4, 4 * 2 * 16**3)
    assert "all-reduce" in {operation.opcode for operation in result.operations}


def test_interleaved_calls_alternate_and_are_timed_separately(monkeypatch):
    clock, order = [0.0], []

    def advance_clock(seconds):
        order.append(seconds)
        clock[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    timings = time_interleaved({"a": partial(advance_clock, 1), "b": partial(advance_clock, 3)}, 0)
    assert (timings["a"].median_s, timings["b"].median_s) == (1, 3)
    assert order == [1, 3] * 6
