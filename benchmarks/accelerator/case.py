"""One row of the benchmark: compiled calls to time, and the errors of their results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from jaxcam.profiling.operations import trace_operations
from jaxcam.profiling.roofline import measure_copy_bandwidth, measure_matmul_rate
from jaxcam.profiling.timing import time_interleaved
from jaxcam.profiling.workload import Workload

Calls = dict[str, Callable[[], object]]

_OPERATION_COUNT = 60


@dataclass
class Case:
    name: str
    calls: Calls
    """By implementation: "jaxcam" and its peers."""
    item_count: int
    unit: str
    errors: dict[str, float] = field(default_factory=dict)
    """Relative RMS error of jaxcam's result, by reference."""
    tolerance: float = 0.0
    deferred_checks: dict[str, Callable[[], float]] = field(default_factory=dict)
    """More errors, whose computation needs device memory that other processes hold at first."""
    moved_bytes: int = 0
    """Arguments plus results, for a memory-bound program."""
    bfloat16_flops: int = 0
    """In matmuls and convolutions, for a compute-bound program."""
    hlo: str = ""


def compute_relative_error(actual: object, expected: object) -> float:
    """The largest ratio of RMS difference to RMS value over the arrays of two pytrees."""
    errors = []
    for left, right in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if np.shape(left) != np.shape(right):
            return np.inf
        left, right = np.asarray(left, np.float32), np.asarray(right, np.float32)
        errors.append(np.linalg.norm(left - right) / max(np.linalg.norm(right), 1e-30))
    return float(np.max(errors))


def build_device_case(
    name: str,
    workload: Workload,
    tolerance: float,
    select_compared: Callable[[Any], object] = lambda result: result,
) -> Case:
    """Compiles `workload` with device-resident arguments, and compares it with the CPU's result."""
    function, arguments = jax.jit(workload.function), jax.device_put(workload.arguments)
    hlo = function.lower(*arguments).compile().as_text()
    expected = function(*jax.device_put(workload.arguments, jax.devices("cpu")[0]))
    error = compute_relative_error(select_compared(function(*arguments)), select_compared(expected))
    calls: Calls = {"jaxcam": lambda: function(*arguments)}
    return Case(
        name, calls, workload.items, workload.unit, {"CPU": error}, tolerance, hlo=hlo or ""
    )


def measure_case(case: Case, seconds: float, *, trace: bool) -> dict[str, Any]:
    """Times `case`. With `trace`, the row also lists the costliest operations of its program."""
    errors = case.errors | {name: check() for name, check in case.deferred_checks.items()}
    timings, device = time_interleaved(case.calls, seconds), jax.devices()[0]
    timing = timings.pop("jaxcam")
    row: dict[str, Any] = {
        "name": case.name,
        "median_ms": 1e3 * timing.median_s,
        "p10_ms": 1e3 * timing.low_s,
        "p90_ms": 1e3 * timing.high_s,
        "items_per_s": case.item_count / timing.median_s,
        "unit": case.unit,
        "speedups": {peer: other.median_s / timing.median_s for peer, other in timings.items()},
        "errors": errors,
        "passed": all(error <= case.tolerance for error in errors.values()),
    }
    if case.moved_bytes:
        bandwidth = measure_copy_bandwidth(case.moved_bytes, device)
        row["copy_bandwidth_fraction"] = case.moved_bytes / timing.median_s / bandwidth
    if case.bfloat16_flops:
        rate = measure_matmul_rate("bfloat16", device)
        row["matmul_rate_fraction"] = case.bfloat16_flops / timing.median_s / rate
    if trace and case.hlo:
        with TemporaryDirectory() as directory:
            operations = trace_operations(case.calls["jaxcam"], case.hlo, Path(directory))
        row["operations"] = [vars(operation) for operation in operations[:_OPERATION_COUNT]]
    return row
