"""Counts on a hand-written module, and on programs compiled for CPU devices instead of a GPU's."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import jaxcam
from jaxcam.benchmarking import catalog
from jaxcam.profiling import saved
from jaxcam.profiling.launches import count_launches
from jaxcam.profiling.static_cost import compute_static_cost
from jaxcam.profiling.targets import TARGETS
from jaxcam.training.config import read_config
from jaxcam.training.devices import AXIS_NAME

pytestmark = pytest.mark.unoptimized

HLO = """HloModule example, is_scheduled=true

%fused (p: f32[8,4]) -> bf16[8,4] {
  %p = f32[8,4]{1,0} parameter(0)
  ROOT %c = bf16[8,4]{1,0} convert(%p), metadata={op_name="jit(f)/Net/Conv_0/convert"}
}

%body (state: f32[8,4]) -> f32[8,4] {
  %state = f32[8,4]{1,0} parameter(0)
  ROOT %square = f32[8,4]{1,0} multiply(%state, %state), metadata={op_name="jit(f)/while/body/mul"}
}

%identity (value: f32[8,4]) -> f32[8,4] {
  ROOT %value = f32[8,4]{1,0} parameter(0)
}

ENTRY %main (x: f32[8,4]) -> f32[16,4] {
  %x = f32[8,4]{1,0} parameter(0)
  %index = s32[] constant(0)
  %fusion = bf16[8,4]{1,0} fusion(%x), kind=kLoop, calls=%fused
  %loop = f32[8,4]{1,0} while(%x), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  %branch = f32[8,4]{1,0} conditional(%index, %x, %x), branch_computations={%body, %identity}
  %start = (f32[8,4]{1,0}, f32[16,4]{1,0}) all-gather-start(%branch), dimensions={0}
  ROOT %done = f32[16,4]{1,0} all-gather-done(%start)
}
"""
H100 = TARGETS["h100"]


def create_cpu_mesh(count):
    return jax.sharding.Mesh(jax.devices()[:count], AXIS_NAME)


def compute_matmul_cost(device_count, batch=64):
    x, weights = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(batch, 32), (32, 16)])
    function = jax.grad(lambda weights, x: jnp.tanh(x @ weights).sum())
    return compute_static_cost(function, (weights, x), H100, create_cpu_mesh(device_count), (0,))


def test_counts_follow_loops_branches_and_async_collectives():
    counts = count_launches(HLO)
    assert counts.launches_by_module == {"f/Net/Conv_0": 1, "f": 5 + 1, "": 1}
    assert counts.traffic_by_module == {"f/Net/Conv_0": 128 + 64, "f": 6 * 256, "": 128 + 256}
    assert counts.bytes_by_collective == {"all-gather": 256}
    assert counts.control_flow == {"conditional": 1}


def test_sharded_gradient_reduces_the_weights_once_and_divides_the_compute_floor():
    single, sharded = compute_matmul_cost(1), compute_matmul_cost(4)
    assert single.collective_bytes == 0
    assert sharded.as_dict()["collectives"] == {"all-reduce": {"launch_count": 1, "bytes": 2048}}
    assert sharded.floors_s["collectives"] == pytest.approx(2 * 0.75 * 2048 / 450e9)
    assert sharded.flop_counts.matrix == {"float32": 2 * 2 * 64 * 32 * 16}
    assert sharded.floors_s["compute"] == pytest.approx(single.floors_s["compute"] / 4)
    assert "compiler counts" in str(sharded)


@pytest.mark.parametrize(("gigabytes", "expected"), [(30, True), (35, False)])
def test_arguments_and_results_must_fit_in_the_default_memory_fraction(gigabytes, expected):
    x = jax.ShapeDtypeStruct((gigabytes, 10**9), jnp.uint8)
    cost = compute_static_cost(jnp.invert, (x,), H100, create_cpu_mesh(1))
    assert cost.peak_bytes == 2 * gigabytes * 10**9
    assert cost.fits is expected


@pytest.mark.slow
def test_training_step_reduces_every_parameter():
    config = read_config("focus_blstm10_ma", ["batch=4", "task.controllers=['peak']"])
    mesh = create_cpu_mesh(2)
    workload = catalog.build_passes(config).build_abstract_workload("step", mesh)
    cost = compute_static_cost(workload.function, workload.arguments, H100, mesh, (0,))
    parameters = jax.tree.leaves(jaxcam.load("focus_blstm10_ma").params)
    metric_count = 3
    assert cost.collective_bytes == 4 * (sum(map(np.size, parameters)) + metric_count)


def test_saved_counts_are_compared_with_counts(tmp_path):
    cost, path = compute_matmul_cost(1), tmp_path / "before.json"
    record = cost.as_dict() | {"traffic_bytes": 4 * cost.traffic_bytes}
    path.write_text(saved.encode_run([record]))
    ratios = saved.build_record(cost, saved.read_run(path))["ratios"]
    assert ratios == {"launch_count": 1, "traffic_bytes": 0.25, "peak_bytes": 1}

    times = dict.fromkeys(["median_s", "low_s", "high_s"], 1.0)
    del record["launch_count"]
    path.write_text(json.dumps({"profiles": [record | {"time": times}]}))
    assert "has no profile" in saved.describe_comparison(cost, saved.read_run(path))


def test_indivisible_batch_raises():
    with pytest.raises(jaxcam.JaxcamError, match="argument 1 has a batch of 6"):
        compute_matmul_cost(4, batch=6)


def test_missing_plugin_and_unknown_target_raise(monkeypatch):
    def raise_unimplemented(**_):
        raise NotImplementedError

    monkeypatch.setattr(topologies, "get_topology_desc", raise_unimplemented)
    with pytest.raises(jaxcam.JaxcamError, match=r"jax\[cuda13\]"):
        jaxcam.profile(jnp.sin, 1.0, target="H100")
    with pytest.raises(jaxcam.JaxcamError, match="did you mean h100"):
        jaxcam.profile(jnp.sin, 1.0, target="h1000")
