"""Compiles, times and traces a function."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, overload

import jax
import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.ops.platforms import get_platform_name
from jaxcam.profiling.flops import count_flops
from jaxcam.profiling.operations import trace_operations
from jaxcam.profiling.result import Profile, get_peak_bytes
from jaxcam.profiling.roofline import measure_copy_bandwidth, measure_matmul_rate
from jaxcam.profiling.static_cost import StaticCost, compute_static_cost
from jaxcam.profiling.targets import create_mesh, get_target
from jaxcam.profiling.timing import time_call
from jaxcam.profiling.workload import Workload


@overload
def profile(
    function: Callable[..., Any],
    *arguments: Any,  # noqa: ANN401
    items: int = 1,
    unit: str = "calls",
    seconds: float = 1.0,
    trace: str | Path | None = None,
) -> Profile: ...


@overload
def profile(
    function: Callable[..., Any],
    *arguments: Any,  # noqa: ANN401
    target: str,
    devices: int = 1,
    replicated: Sequence[int] = (),
) -> StaticCost: ...


def profile(
    function: Callable[..., Any],
    *arguments: Any,
    items: int = 1,
    unit: str = "calls",
    seconds: float = 1.0,
    trace: str | Path | None = None,
    target: str | None = None,
    devices: int = 1,
    replicated: Sequence[int] = (),
) -> Profile | StaticCost:
    """Times `function(*arguments)` on its devices, or counts its cost on a `target` GPU.

    Args:
        function: Any function that is jittable, jitted or pmapped.
        arguments: Its arguments. They remain valid, even if `function` donates them. With
            `target`, they may be `jax.ShapeDtypeStruct`s.
        items: How many of `unit` one call processes.
        unit: The plural name of an item, for the reported rate.
        seconds: The approximate duration of the timing.
        trace: A directory in which to keep a trace for Perfetto and XProf.
        target: "a100", "h100" or "h200". The function is then compiled for that GPU but not run.
        devices: With `target`, the number of GPUs that each argument's first axis is sharded over.
        replicated: With `target`, the indices of the arguments that are not sharded.
    """
    if target:
        gpu = get_target(target)
        return compute_static_cost(function, arguments, gpu, create_mesh(gpu, devices), replicated)
    if devices != 1 or replicated:
        raise JaxcamError("devices and replicated require a target, such as target='h100'")
    return _measure_function(function, arguments, items, unit, seconds, trace)


def _measure_function(
    function: Callable[..., Any],
    arguments: tuple,
    items: int,
    unit: str,
    seconds: float,
    trace: str | Path | None,
) -> Profile:
    jitted: Any = function if hasattr(function, "lower") else jax.jit(function)
    arguments = jax.block_until_ready(jax.tree.map(_copy_to_device, arguments))
    start = time.perf_counter()
    compiled = jitted.lower(*arguments).compile()
    compile_s = time.perf_counter() - start

    call = _build_repeatable_call(jitted, arguments)
    results = jax.tree.leaves(call())
    if not results:
        raise ValueError("function returns no array, so XLA would remove all of its operations")
    devices = sorted(results[0].devices(), key=lambda device: device.id)
    device = next(device for device in devices if device.process_index == jax.process_index())
    platform = get_platform_name(device)

    timing = time_call(call, seconds)
    hlo = compiled.as_text()
    with TemporaryDirectory() as temporary_directory:
        operations = trace_operations(call, hlo, Path(trace or temporary_directory))
    traced = (jitted if hasattr(jitted, "trace") else jax.jit(jitted)).trace(*arguments)
    flops = count_flops(traced.jaxpr.jaxpr, platform)
    memory = compiled.memory_analysis()
    traffic_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
    # Devices on one CPU share its cores, and each is measured with all of them.
    chip_count = 1 if platform == "cpu" else len(devices)
    return Profile(
        name=getattr(function, "__name__", type(function).__name__),
        device=device.device_kind,
        platform=platform,
        devices=len(devices),
        sharded=isinstance(results[0].sharding, jax.sharding.NamedSharding),
        compile_s=compile_s,
        time=timing,
        items=items,
        unit=unit,
        flops_by_dtype=dict(flops.by_dtype),
        matrix_flops_by_dtype=dict(flops.matrix),
        convolution_flops=flops.convolution,
        uncounted=sorted(flops.uncounted),
        bytes=traffic_bytes * len(devices),
        peak_bytes=get_peak_bytes(memory),
        copy_bytes_per_s=chip_count * measure_copy_bandwidth(traffic_bytes, device),
        matmul_flops_per_s={
            dtype: chip_count * measure_matmul_rate(dtype, device) for dtype in flops.by_dtype
        },
        operations=operations,
        hlo=hlo,
    )


def profile_workload(
    name: str, settings: dict[str, Any], workload: Workload, seconds: float, trace: Path | None
) -> Profile:
    """Times `workload` for `seconds`, and labels the result with `name` and `settings`."""
    function, arguments, items, unit, analytic_flops, _ = workload
    result = profile(function, *arguments, items=items, unit=unit, seconds=seconds, trace=trace)
    return replace(result, name=name, settings=settings, analytic_flops=analytic_flops)


def _copy_to_device(leaf: object) -> object:
    """Transfers are not timed, and donating a copy leaves the caller's array valid."""
    return jax.device_put(leaf.copy()) if isinstance(leaf, np.ndarray | jax.Array) else leaf


def _build_repeatable_call(function: Callable[..., Any], arguments: tuple) -> Callable[[], Any]:
    """As in a training loop, each donated argument is replaced by a result of the same shape."""
    leaves, structure = jax.tree.flatten(arguments)
    unused_results = dict(enumerate(jax.tree.leaves(function(*arguments))))
    result_indices = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array) and leaf.is_deleted():
            matches = (
                i
                for i, x in unused_results.items()
                if (x.shape, x.dtype) == (leaf.shape, leaf.dtype)
            )
            if (result_index := next(matches, None)) is None:
                raise ValueError(f"no result matches the donated argument {leaf.dtype}{leaf.shape}")
            result_indices[index], leaves[index] = result_index, unused_results.pop(result_index)
    if not result_indices:
        return lambda: function(*arguments)

    def call_function() -> list[jax.Array]:
        results = jax.tree.leaves(function(*structure.unflatten(leaves)))
        for index, result_index in result_indices.items():
            leaves[index] = results[result_index]
        return results

    return call_function
