"""Training steps on a device-resident batch."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.accelerator.case import Case, compute_relative_error
from jaxcam.benchmarking.catalog import build_passes
from jaxcam.interpolation.datasets import Examples
from jaxcam.interpolation.task import SYSTEM, InterpolationTask
from jaxcam.profiling.flops import count_flops
from jaxcam.profiling.workload import Workload
from jaxcam.training import devices
from jaxcam.training.config import read_config
from jaxcam.training.profiling import TrainingPasses

# Both frameworks round activations to bfloat16, at different points.
_TWIN_TOLERANCE = 0.03
_CHECKED_METRICS = "loss", "tcl", "gradient_norm"
_TINY_PAPER = "batch=2", "task.crop=32", "model.channels=16", "model.blocks=2", "dtype=float32"


class _SymmetricTask(InterpolationTask):
    """Frames are invariant to the flips of augmentation, so both frameworks see the same batch."""

    def create_sample_batch(self, count: int) -> Examples:
        examples = super().create_sample_batch(count)
        frames = np.roll(examples.frames, 1, axis=0) / 4 + examples.frames * 0.75
        for axis in (2, 3, 4):
            frames = (frames + np.flip(frames, axis)) / 2
        frames = (frames + frames.swapaxes(2, 3)) / 2
        return examples._replace(frames=frames.astype(np.uint8))


def build_paper_cases(tiny: bool) -> Iterator[Case]:
    """Compares the paper-size interpolator's step with its PyTorch port, from the same weights."""
    # The other recipes' processes do not need PyTorch.
    from benchmarks.paper_twin import TwinTrainer

    config = read_config("interpolation_paper", _TINY_PAPER if tiny else ())
    passes = TrainingPasses(SYSTEM._replace(task_factory=_SymmetricTask), config)
    rng = np.random.default_rng(0)
    # Zero-initialized layers would hide the network from the check and keep all offsets at zero.
    variables = jax.tree.map(
        lambda x: x if x.any() else rng.normal(0, 0.01, x.shape).astype(x.dtype),
        passes.init_variables(),
    )
    workload = passes.build_workload("step", variables, 1)
    case = _build_step_case("interpolation_paper", workload)
    frames = np.asarray(workload.arguments[1].examples.frames)[0, 0]
    twin = TwinTrainer(variables["params"], frames, config)

    def compare_first_steps() -> float:
        results = devices.fetch_replica(case.calls["jaxcam"]()), twin.run_step()
        actual, expected = ([metrics[name] for name in _CHECKED_METRICS] for metrics in results)
        return compute_relative_error(actual, expected)

    case.calls["PyTorch"], case.tolerance = twin.run_step, _TWIN_TOLERANCE
    case.deferred_checks["PyTorch"] = compare_first_steps
    yield case


def build_recipe_cases(tiny: bool, *, recipe: str) -> Iterator[Case]:
    """Has no reference check, because these steps take minutes on a CPU."""
    passes = build_passes(read_config(recipe, ["batch=1"] if tiny else ()))
    yield _build_step_case(recipe, passes.build_workload("step", passes.init_variables(), 1))


def _build_step_case(recipe: str, workload: Workload) -> Case:
    step: Any = workload.function
    state, batch = workload.arguments
    jaxpr = jax.jit(step).trace(state, batch).jaxpr.jaxpr
    platform = "cuda" if jax.default_backend() == "gpu" else jax.default_backend()
    flops = count_flops(jaxpr, platform).matrix["bfloat16"]
    hlo = step.lower(state, batch).compile().as_text()

    def run_step() -> object:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics

    name, calls = f"{recipe}, step", {"jaxcam": run_step}
    return Case(name, calls, workload.items, workload.unit, bfloat16_flops=flops, hlo=hlo)
