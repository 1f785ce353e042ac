"""Kernel launches and memory traffic of the main programs, compiled for an H100.

It needs the `cuda` extra, but no GPU. These are compiler counts, not times. The exit code is 1 if
a count exceeds its ceiling.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

import jaxcam
from jaxcam.benchmarking.catalog import build_passes
from jaxcam.profiling.static_cost import StaticCost, compute_static_cost
from jaxcam.profiling.targets import TARGETS, create_mesh
from jaxcam.profiling.workload import Workload, add_gradients
from jaxcam.stabilization.config import CHUNK_FRAMES
from jaxcam.stabilization.workloads import (
    build_analysis_workload,
    build_network_workload,
    build_rendering_workload,
)
from jaxcam.training.config import read_config
from jaxcam.training.devices import AXIS_NAME

Shape = jax.ShapeDtypeStruct

_FRAME = Shape((1080, 1920, 3), jnp.uint8)
_MAPS = Shape((16, 1080, 1920, 2), jnp.float32)
_FEATURES_AND_FLOW = Shape((32, 256, 256, 32), jnp.bfloat16), Shape((32, 256, 256, 2), jnp.float32)
_DEFORM_ARGUMENTS = (
    Shape((64, 64, 64, 128), jnp.bfloat16),
    Shape((64, 64, 64, 8, 9, 2), jnp.float32),
    Shape((64, 64, 64, 8, 9), jnp.bfloat16),
    Shape((3, 3, 128, 128), jnp.bfloat16),
)


def compile_function(function: Callable[..., Any], *arguments: object) -> StaticCost:
    return jaxcam.profile(function, *arguments, target="h100")


def compile_gradient(function: Callable[..., Any], *arguments: Shape) -> StaticCost:
    return compile_function(add_gradients(Workload(function, (), 1, "")).function, *arguments)


def compile_step(recipe: str, *overrides: str) -> StaticCost:
    target = TARGETS["h100"]
    mesh = create_mesh(target, 1, AXIS_NAME)
    step = build_passes(read_config(recipe, overrides)).build_abstract_workload("step", mesh)
    return compute_static_cost(step.function, step.arguments, target, mesh, step.replicated)


def compile_stabilizer(clip_count: int) -> StaticCost:
    """All five steps, for one chunk of each of `clip_count` clips."""
    workloads = (
        build_analysis_workload(clip_count),
        build_network_workload(clip_count),
        build_rendering_workload(clip_count * CHUNK_FRAMES),
    )

    def run_steps(*arguments: Any) -> list[Any]:  # noqa: ANN401
        pairs = zip(workloads, arguments, strict=True)
        return [workload.function(*arrays) for workload, arrays in pairs]

    return compile_function(run_steps, *(workload.arguments for workload in workloads))


class Program(NamedTuple):
    compile: Callable[[], StaticCost]
    max_launch_count: int
    max_traffic_gb: float


def compile_interpolator(quality: Literal["fast", "best"]) -> StaticCost:
    return compile_function(partial(jaxcam.interpolate, quality=quality), _FRAME, _FRAME)


# The ceilings are about a tenth above the counts, which change between releases of XLA.
PROGRAMS = {
    "remap, 16 x 1080p RGB float32": Program(
        partial(compile_function, jaxcam.ops.remap, Shape((16, *_FRAME.shape), jnp.float32), _MAPS),
        3,
        1.2,
    ),
    "remap, cubic, 16 x 1080p RGB uint8": Program(
        partial(
            compile_function,
            partial(jaxcam.ops.remap, method="cubic"),
            Shape((16, *_FRAME.shape), jnp.uint8),
            _MAPS,
        ),
        4,
        1.7,
    ),
    "warp_by_flow with gradients, 32 x 256x256 x 32 bfloat16": Program(
        partial(compile_gradient, jaxcam.ops.warp_by_flow, *_FEATURES_AND_FLOW), 10, 2.8
    ),
    "deform_conv, 64 x 64x64 x 128 bfloat16": Program(
        partial(compile_function, jaxcam.ops.deform_conv, *_DEFORM_ARGUMENTS), 5, 2.4
    ),
    "deform_conv with gradients": Program(
        partial(compile_gradient, jaxcam.ops.deform_conv, *_DEFORM_ARGUMENTS), 20, 10
    ),
    "optical_flow, 1080p": Program(
        partial(compile_function, jaxcam.ops.optical_flow, _FRAME, _FRAME), 400, 1.4
    ),
    "stabilize, 16 x 1080p of one clip": Program(partial(compile_stabilizer, 1), 620, 2.7),
    "stabilize, 16 x 1080p of each of 4 clips": Program(partial(compile_stabilizer, 4), 800, 11.3),
    "interpolate, fast, 1080p": Program(partial(compile_interpolator, "fast"), 320, 0.89),
    "interpolate, best, 1080p": Program(partial(compile_interpolator, "best"), 800, 16),
    "interpolation_paper, step": Program(partial(compile_step, "interpolation_paper"), 3150, 300),
    "homography_paper, bfloat16, step": Program(
        partial(compile_step, "homography_paper", "dtype=bfloat16"), 3100, 111
    ),
    "interpolation_gpu, step": Program(partial(compile_step, "interpolation_gpu"), 800, 11.5),
    "stabilization_paper, step": Program(partial(compile_step, "stabilization_paper"), 250, 2.2),
    "focus, step": Program(partial(compile_step, "focus"), 5000, 11),
}


def find_exceeded_ceilings(program: Program, cost: StaticCost) -> list[str]:
    counts = {
        "launches": (cost.launch_count, program.max_launch_count),
        "GB": (cost.traffic_bytes / 1e9, program.max_traffic_gb),
    }
    return [
        f"{count:.4g} {unit} exceed the ceiling of {ceiling}"
        for unit, (count, ceiling) in counts.items()
        if count > ceiling
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", help="substrings of the programs' names")
    filters = parser.parse_args().filters or [""]
    names = [name for name in PROGRAMS if any(part in name for part in filters)]
    if not names:
        parser.error(f"no program's name contains any of {filters}")
    jax.config.update("jax_platforms", "cpu")
    print(
        "| Program | Launches | Traffic, GB | Peak memory, GB | Floor, ms |\n" + "| --- " * 5 + "|"
    )
    failures = []
    for name in names:
        cost = PROGRAMS[name].compile()
        values = cost.traffic_bytes / 1e9, cost.peak_bytes / 1e9, 1e3 * max(cost.floors_s.values())
        cells = " | ".join(f"{value:.3g}" for value in values)
        print(f"| {name} | {cost.launch_count:,} | {cells} |", flush=True)
        failures += [f"{name}: {text}" for text in find_exceeded_ceilings(PROGRAMS[name], cost)]
    if failures:
        raise SystemExit("\n".join(failures))


if __name__ == "__main__":
    main()
