"""Profiles a selection of workloads, and writes the requested files."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import jax

from jaxcam.benchmarking import catalog
from jaxcam.benchmarking.catalog import Settings
from jaxcam.errors import JaxcamError
from jaxcam.io.figures import check_figure_target, save_figure
from jaxcam.io.outputs import check_target, write_atomically
from jaxcam.profiling.measurement import profile_workload
from jaxcam.profiling.result import Profile
from jaxcam.profiling.static_cost import StaticCost, compute_static_cost
from jaxcam.profiling.targets import create_mesh, get_target
from jaxcam.profiling.workload import Size, Workload
from jaxcam.registry import load
from jaxcam.training.devices import AXIS_NAME
from jaxcam.training.runs import resolve_run

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Selection:
    """Without `names`, `config` or `weights`, all kernels and models.

    None keeps a workload's default.
    """

    names: Sequence[str] = ()
    config: str | None = None
    """A recipe or a config file, whose training step is selected."""
    overrides: Sequence[str] = ()
    """`KEY=VALUE` assignments for every selected config."""
    batch: int | None = None
    size: Size | None = None
    dtype: str | None = None
    grad: bool = False
    weights: str | None = None
    """A shipped name or a path, whose serving function is selected."""


@dataclass(frozen=True)
class OutputFiles:
    hlo_directory: Path | None = None
    trace_directory: Path | None = None
    plot: Path | None = None
    force: bool = False
    inputs: Sequence[Path] = ()
    """Files that are never overwritten, even with `force`."""


def profile_selection(
    selection: Selection,
    files: OutputFiles,
    seconds: float,
    target_name: str | None = None,
    device_count: int = 1,
) -> Iterator[Profile | StaticCost]:
    """Yields each workload's result. Settings and output paths are checked before any is run.

    Each is timed for `seconds`, or with `target_name` compiled for `device_count` such GPUs.
    """
    target = get_target(target_name) if target_name else None
    mesh = create_mesh(target, device_count, AXIS_NAME) if target else None
    builders = _collect_builders(selection, mesh)
    directory = files.hlo_directory
    hlo_paths = {name: directory / f"{name}.hlo" for name in builders} if directory else {}
    for path in hlo_paths.values():
        check_target(path, force=files.force, inputs=files.inputs)
    if files.plot:
        check_figure_target(files.plot, force=files.force, inputs=files.inputs)

    profiles = []
    for name, build in builders.items():
        try:
            workload, settings = build()
        except catalog.UnsupportedSettingsError as error:
            if selection.names or selection.weights:
                raise
            _log.warning("skipped %s", error)
            continue
        if target and mesh is not None:
            function, arguments = workload.function, workload.arguments
            cost = compute_static_cost(function, arguments, target, mesh, workload.replicated)
            result = replace(cost, name=name, settings=settings)
        else:
            trace_directory = files.trace_directory and files.trace_directory / name
            result = profile_workload(name, settings, workload, seconds, trace_directory)
            profiles.append(result)
        if name in hlo_paths:
            with write_atomically(hlo_paths[name], force=files.force, inputs=files.inputs) as path:
                path.write_text(result.hlo, encoding="utf-8")
        yield result
    if files.plot:
        from jaxcam.profiling.plot import plot_roofline

        save_figure(plot_roofline(profiles), files.plot, force=files.force, inputs=files.inputs)


def _collect_builders(
    selection: Selection, mesh: jax.sharding.Mesh | None
) -> dict[str, Callable[[], tuple[Workload, Settings]]]:
    """Workloads are built one at a time, because their arguments can be large."""
    values = {"batch": selection.batch, "size": selection.size, "dtype": selection.dtype}
    builders, passes = {}, {}
    names = selection.names or (() if selection.config or selection.weights else catalog.BUILDERS)
    if selection.weights:
        model = load(selection.weights)
        # `profile interpolation --weights W` means W in place of the shipped weights.
        names = [name for name in names if name not in (model.system, model.spec.base)]
        builders[f"{model.system}_serving"] = partial(
            catalog.build_serving_workload, model, grad=selection.grad, **values
        )
    for name in names:
        if name in catalog.BUILDERS:
            settings = catalog.resolve_settings(name, **values)
            builders[name] = partial(catalog.build_workload, name, settings, grad=selection.grad)
        else:
            passes[name] = catalog.RECIPE_PASSES[name]
    if selection.config:
        passes[f"{Path(selection.config).stem}_step"] = selection.config, "step"
    if selection.overrides and not passes:
        raise JaxcamError("--set requires --config or the name of a recipe's pass")
    assignments = [f"{key}={values[key]}" for key in ("batch", "dtype") if values[key]]
    for name, (recipe, pass_name) in passes.items():
        config = resolve_run(recipe, overrides=[*selection.overrides, *assignments]).config
        builders[name] = partial(catalog.build_pass, catalog.build_passes(config), pass_name, mesh)
    return builders
