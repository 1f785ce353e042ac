"""The workloads that `jaxcam profile` accepts by name."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxcam.config import suggest_name
from jaxcam.errors import JaxcamError
from jaxcam.export import build_serving_function
from jaxcam.profiling import kernels
from jaxcam.profiling.formatting import format_columns, format_settings
from jaxcam.profiling.workload import Size, Workload, add_gradients, is_differentiable
from jaxcam.registry import SYSTEMS, Model, get_system_spec
from jaxcam.training.config import Config, list_recipes, read_config
from jaxcam.training.profiling import PASS_DESCRIPTIONS, TrainingPasses, describe_settings

Settings = dict[str, Any]

_WORKLOAD_TABLES = (
    kernels.WORKLOADS,
    *(get_system_spec(name).import_workloads() for name in SYSTEMS),
)
_MAX_PIXELS = 2**28

BUILDERS: dict[str, Callable[..., Workload]] = {
    name: builder for table in _WORKLOAD_TABLES for name, builder in table.items()
}
RECIPE_PASSES = {
    f"{recipe}_{pass_name}": (recipe, pass_name)
    for recipe in list_recipes()
    for pass_name in PASS_DESCRIPTIONS
}


class UnsupportedSettingsError(JaxcamError):
    """The workload does not support the requested dtype or gradient."""


def check_names(names: Sequence[str]) -> None:
    """Raises `JaxcamError` for a name that is in neither `BUILDERS` nor `RECIPE_PASSES`."""
    known_names = [*BUILDERS, *RECIPE_PASSES]
    for name in names:
        if name not in known_names:
            raise JaxcamError(f"unknown workload {name!r}; {suggest_name(name, known_names)}")


def format_catalog(names: Sequence[str]) -> str:
    """Tabulates the defaults and descriptions of `names`, or of all but the forward passes."""
    step_names = [name for name, (_, pass_name) in RECIPE_PASSES.items() if pass_name == "step"]
    rows = []
    for name in names or [*BUILDERS, *step_names]:
        if name in BUILDERS:
            settings, description = resolve_settings(name), inspect.getdoc(BUILDERS[name]) or ""
        else:
            recipe, pass_name = RECIPE_PASSES[name]
            config, description = read_config(recipe), PASS_DESCRIPTIONS[pass_name]
            settings = {"batch": config.batch, "dtype": config.dtype}
        rows.append((name, format_settings(settings), description.partition("\n")[0]))
    return format_columns(rows)


def resolve_settings(name: str, **overrides: object) -> Settings:
    """Returns the builder's defaults, updated with the `overrides` that it takes, unless None."""
    parameters = inspect.signature(BUILDERS[name]).parameters
    settings: Settings = {
        key: overrides.get(key) or parameter.default for key, parameter in parameters.items()
    }
    _check_pixel_count(name, settings["batch"], settings.get("size"))
    return settings


def _check_pixel_count(name: str, batch: int, size: Size | None) -> None:
    pixel_count = batch * math.prod(size or ())
    if pixel_count > _MAX_PIXELS:
        raise JaxcamError(
            f"{name}: batch times size is {pixel_count:,} pixels; the maximum is {_MAX_PIXELS:,}"
        )


def build_workload(name: str, settings: Settings, *, grad: bool) -> tuple[Workload, Settings]:
    """Returns the workload, with gradients if `grad`, and its settings as JSON values."""
    return _finalize_workload(name, BUILDERS[name](**settings), settings, grad)


def build_serving_workload(
    model: Model, *, batch: int | None, size: Size | None, dtype: str | None, grad: bool
) -> tuple[Workload, Settings]:
    """`build_workload` for the function that `export_model` exports."""
    batch, dtype = batch or 1, dtype or "float32"
    _check_pixel_count(model.system, batch, size)
    function, sample_inputs, _ = build_serving_function(model, size=size, dtype=dtype)
    inputs = [np.repeat(array, batch, axis=0) for array in sample_inputs]
    workload = Workload(function, (model.params, *inputs), batch, "examples", replicated=(0,))
    settings = {"batch": batch, "dtype": dtype} | ({"size": size} if size else {})
    return _finalize_workload(model.system, workload, settings, grad)


def _finalize_workload(
    name: str, workload: Workload, settings: Settings, grad: bool
) -> tuple[Workload, Settings]:
    try:
        has_gradient = is_differentiable(workload)
    except ValueError as error:
        raise UnsupportedSettingsError(f"{name}: {error}") from error
    if grad:
        if not has_gradient:
            raise UnsupportedSettingsError(f"{name} has no gradient for {settings['dtype']} input")
        workload, settings = add_gradients(workload), settings | {"grad": True}
    return workload, {
        key: str(value) if isinstance(value, Size) else value for key, value in settings.items()
    }


def build_passes(config: Config) -> TrainingPasses:
    """Returns the forward pass and the training step of `config`."""
    return TrainingPasses(get_system_spec(config.system).import_training_system(), config)


def build_pass(
    passes: TrainingPasses, pass_name: str, mesh: jax.sharding.Mesh | None
) -> tuple[Workload, Settings]:
    """Returns one of `passes` on the local devices, or with abstract arguments on `mesh`."""
    if mesh is None:
        workload = passes.build_workload(pass_name, passes.init_variables())
    else:
        workload = passes.build_abstract_workload(pass_name, mesh)
    return workload, describe_settings(passes.config, workload)
