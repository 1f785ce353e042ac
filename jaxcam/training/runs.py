"""Training and validating from a config, as `jaxcam train` and `jaxcam eval validation` do."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from jaxcam.errors import JaxcamError
from jaxcam.registry import Model, SystemSpec, load, resolve_system
from jaxcam.training.config import Config, ConfigSource, read_config
from jaxcam.training.task import System
from jaxcam.training.validation_cache import Scores, ValidationCache

if TYPE_CHECKING:
    from jaxcam.training.loop import TrainingResult


class Run(NamedTuple):
    system: System
    config: Config
    """With the system's registered name, and the `[model]` table of `init` if there is one."""
    init: Model | None


def train_model(
    config: ConfigSource,
    workdir: str | Path,
    init: Model | str | Path | None = None,
    *,
    overrides: Sequence[str] = (),
) -> "TrainingResult":
    """Trains or resumes in `workdir`, and writes `weights.safetensors` there at the end.

    Args:
        config: A TOML file, the name of a shipped recipe, or a dictionary with the same keys.
        workdir: The directory or bucket URL for checkpoints, metrics and weights.
        init: The model to fine-tune, or its name or path. It replaces the config's `init`.
        overrides: Assignments as for `--set`, such as "optimizer.learning_rate=3e-4".
    """
    # Only training needs Orbax, which takes half a second to import.
    from jaxcam.training.loop import run_training

    run = resolve_run(config, init, overrides)
    return run_training(run.system, run.config, workdir, init=run.init)


def validate_model(
    config: ConfigSource, model: Model | str | Path, *, overrides: Sequence[str] = ()
) -> Scores:
    """Returns the scores of `model` on the validation set of `config`, as training reports them."""
    system, config, init = resolve_run(config, model, overrides)
    if init is None:
        raise JaxcamError(f"expected a model, a shipped name or a path, got {model!r}")
    task_table = config.build_last_stage().task
    cache = ValidationCache(system.build_task(config, task_table), config, task_table)
    return cache.get_scores(0, init.params)


def resolve_run(
    source: ConfigSource, init: Model | str | Path | None = None, overrides: Sequence[str] = ()
) -> Run:
    """Reads the config, imports its system, and loads the initial weights."""
    config = read_config(source, overrides)
    spec = resolve_system(config.system)
    config, model = replace(config, system=spec.name), None
    if init := init or config.init:
        if any(override.strip().startswith("model") for override in overrides):
            raise JaxcamError(
                "--set cannot change model.* with --init, whose weights define the model"
            )
        model = _load_for_system(init, spec)
        config = replace(config, model=asdict(model.config))
    return Run(spec.import_training_system(), config, model)


def _load_for_system(weights: Model | str | Path, spec: SystemSpec) -> Model:
    model = weights if isinstance(weights, Model) else load(weights)
    if model.system != spec.name:
        raise JaxcamError(f"expected weights for {spec.name}, got weights for {model.system}")
    return model
