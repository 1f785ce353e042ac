"""Properties of every workload that `jaxcam profile` lists."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcam.benchmarking import catalog
from jaxcam.ops import convolution
from jaxcam.profiling.flops import count_flops
from jaxcam.profiling.workload import Size, add_gradients

pytestmark = pytest.mark.unoptimized

BATCH = 4
COLLECTIVE = r"\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)"
GEOMETRY = [name for name in catalog.BUILDERS if re.match("remap|warp|optical", name)]
LARGE_MODELS = "interpolation", "homography", "stabilization_analysis"


def build_small_workload(name, size=(38, 22), **overrides):
    return catalog.BUILDERS[name](
        **catalog.resolve_settings(name, batch=BATCH, size=Size(*size), **overrides)
    )


def lower_to_text(workload, platform):
    exported = jax.export.export(jax.jit(workload.function), platforms=[platform])
    return exported(*workload.arguments).mlir_module()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in LARGE_MODELS))
        for name in catalog.BUILDERS
    ],
)
def test_gradient_lowers_for_accelerators_and_reads_every_input(name):
    workload = build_small_workload(name, dtype="bfloat16")
    if not name.startswith(("census", "stabilization_analysis")):
        workload = add_gradients(workload)
    function = jax.jit(workload.function)
    # A model's parameters come first, in a dictionary. Some are used only in training.
    leaves = jax.tree.leaves_with_path(workload.arguments)
    input_indices = {index for index, (path, _) in enumerate(leaves) if len(path) == 1}
    for platform in ("cuda", "tpu"):
        exported = jax.export.export(function, platforms=[platform])(*workload.arguments)
        # Unused arguments are pruned, so a gradient that is identically zero keeps none.
        assert input_indices <= set(exported.module_kept_var_idx)
        assert "callback" not in exported.mlir_module()


@pytest.mark.parametrize("name", GEOMETRY)
def test_geometry_matmuls_use_highest_precision(name):
    products = re.findall(
        r"stablehlo\.dot_general.*", lower_to_text(build_small_workload(name), "tpu")
    )
    assert products
    assert all("HIGHEST" in product and "bf16" not in product for product in products)


def test_lowering_selects_the_platform_implementation():
    assert "stablehlo.gather" in lower_to_text(build_small_workload("remap"), "cuda")
    assert "stablehlo.gather" not in lower_to_text(build_small_workload("remap"), "tpu")
    assert lower_to_text(build_small_workload("conv3d"), "cuda").count("stablehlo.convolution") == 1
    assert "stablehlo.while" not in lower_to_text(build_small_workload("deform_conv"), "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("name", catalog.BUILDERS)
def test_sharded_batch_has_no_collectives_and_matches_vmap(name, monkeypatch):
    monkeypatch.setattr(convolution, "_BAND_VALUES", 2**18)
    function, arguments, *_ = build_small_workload(name, (64, 32))
    mesh = Mesh(jax.devices(), "batch")
    axes = [None if isinstance(x, dict) or x.shape[:1] != (BATCH,) else 0 for x in arguments]
    sharded = [
        jax.device_put(x, NamedSharding(mesh, PartitionSpec(*["batch"] * (axis == 0))))
        for x, axis in zip(arguments, axes, strict=True)
    ]
    compiled = jax.jit(function).lower(*sharded).compile()
    assert not re.search(COLLECTIVE, compiled.as_text())
    expected = jax.jit(jax.vmap(function, tuple(axes)))(*arguments)
    leaves = map(jax.tree.leaves, (compiled(*sharded), expected))
    for actual_leaf, expected_leaf in zip(*leaves, strict=True):
        assert len(actual_leaf.sharding.device_set) == 4
        assert np.abs(np.float64(actual_leaf) - np.float64(expected_leaf)).mean() < 1e-4


@pytest.mark.parametrize("name", ["deform_conv", "conv3d", "lstm"])
def test_counted_flops_equal_the_analytic_count(name):
    workload = build_small_workload(name)
    jaxpr = jax.make_jaxpr(workload.function)(*workload.arguments).jaxpr
    assert count_flops(jaxpr, "cuda").matrix == {"float32": workload.analytic_flops}
