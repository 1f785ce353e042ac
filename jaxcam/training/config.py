"""The config of a training run, read from a TOML file and command-line overrides."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
from flax.traverse_util import unflatten_dict

from jaxcam.config import make_bounded_field, parse_config, suggest_name
from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.inputs import read_text

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has the recipe files inside the package; a checkout has them beside it.
RECIPE_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)
_MAX_BASE_DEPTH = 8
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, with linear warmup and cosine decay of the learning rate in each stage."""

    learning_rate: float = make_bounded_field(1e-3, 0)
    warmup_share: float = make_bounded_field(0.02, 0, 1)
    """The length of the warmup, as a fraction of the stage's steps."""
    warmup_steps: int = make_bounded_field(0, 0, _INT32_MAX)
    """The minimum length of the warmup, for networks that diverge after a short one."""
    final_share: float = make_bounded_field(0.0, 0, 1)
    """The learning rate at the end of the stage, as a fraction of `learning_rate`."""
    beta1: float = make_bounded_field(0.9, 0, 0.9999)
    beta2: float = make_bounded_field(0.999, 0, 0.999999)
    weight_decay: float = make_bounded_field(0.0, 0)
    clip_norm: float = make_bounded_field(1.0, 0)
    """The maximum global norm of the gradient. 0 disables clipping."""
    rate_scales: dict[str, float] = field(default_factory=dict)
    """Learning rate multipliers by top-level module, such as a GAN's critic. 0 freezes one."""


@dataclass(frozen=True)
class Phase:
    """Overrides of the `optimizer` and `task` tables for part of a run."""

    start: float = make_bounded_field(0.0, 0, 1)
    """The first step of the phase, as a fraction of `Config.steps`."""
    optimizer: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Stage:
    """A range of steps, with the tables that result from applying a `Phase`."""

    steps: range
    """Zero-based step indices."""
    optimizer: OptimizerConfig
    task: dict[str, Any]


@dataclass(frozen=True)
class Config:
    system: str = ""
    """A registered name, or the "package.module:SPEC" of a user's system."""
    steps: int = make_bounded_field(1000, 1, _INT32_MAX)
    batch: int = make_bounded_field(32, 1)
    """The number of examples in one update, over all devices and microbatches."""
    seed: int = make_bounded_field(0, 0, _INT32_MAX)
    accumulate: int = make_bounded_field(1, 1)
    """The number of microbatches whose gradients are accumulated in one update."""
    average: float = make_bounded_field(0.0, 0, 0.999999)
    """The decay of the parameters' moving average, which is validated and exported."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    remat: bool = False
    log_every: int = make_bounded_field(20, 1)
    evaluate_every: int = make_bounded_field(500, 1)
    checkpoint_every: int = make_bounded_field(500, 1)
    keep_checkpoints: int = make_bounded_field(3, 1)
    trace_steps: tuple[int, ...] = ()
    """The first and last step to trace."""
    optimizer: OptimizerConfig = OptimizerConfig()
    model: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=dict)
    phases: tuple[Phase, ...] = ()
    init: str = ""
    """The weights to fine-tune, unless `--init` names others: a shipped name or a path."""

    def __post_init__(self) -> None:
        starts = [phase.start for phase in self.phases]
        if starts != sorted(set(starts)):
            raise JaxcamError(f"phases must start in increasing order, got {starts}")
        trace = self.trace_steps
        if trace and not (len(trace) == 2 and 1 <= trace[0] <= trace[1]):
            raise JaxcamError(
                f"trace_steps must be [first, last] with 1 <= first <= last, got {list(trace)}"
            )

    def build_stages(self) -> list[Stage]:
        """Returns a stage without overrides, then one for each phase. Some may have no steps."""
        phases = [Phase(), *self.phases]
        boundaries = [*(round(phase.start * self.steps) for phase in phases), self.steps]
        optimizer_table = asdict(self.optimizer)
        return [
            Stage(
                range(start, stop),
                parse_config(OptimizerConfig, optimizer_table | phase.optimizer, "optimizer."),
                _merge_tables(self.task, phase.task),
            )
            for phase, (start, stop) in zip(phases, pairwise(boundaries), strict=True)
        ]

    def build_last_stage(self) -> Stage:
        """Returns the last stage that has steps, whose task is used for validation."""
        return [stage for stage in self.build_stages() if stage.steps][-1]


ConfigSource = str | Path | Mapping[str, Any] | Config
"""A file, the name of a recipe, or the content of a file."""


def list_recipes() -> dict[str, Path]:
    """Returns the shipped recipe files by name."""
    return {path.stem: path for path in sorted(RECIPE_DIRECTORY.rglob("*.toml"))}


def read_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Parses `source`, with `overrides` such as "optimizer.learning_rate=3e-4"."""
    if isinstance(source, str | Path):
        table = _read_table(source, Path(), depth=0)
    else:
        table = asdict(source) if isinstance(source, Config) else dict(source)
        # The round trip converts paths and NumPy scalars to the types that TOML has.
        table = _apply_base(json.loads(json.dumps(table, default=_convert_leaf)), Path("config"), 0)
    for override in overrides:
        table = _merge_tables(table, _parse_override(override))
    return parse_config(Config, table)


def _convert_leaf(value: object) -> object:
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    raise JaxcamError(
        f"a config cannot hold {value!r:.80}; name a system or a function as package.module:NAME"
    )


def _parse_override(override: str) -> dict[str, Any]:
    key, separator, text = override.partition("=")
    if not separator:
        raise JaxcamError(f"--set takes KEY=VALUE, got {override!r}")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # The shell removes the quotes around a string.
        value = text.strip()
    return unflatten_dict({key.replace(" ", ""): value}, ".")


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = base | overrides
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merged[key] = _merge_tables(base[key], value)
    return merged


def _read_table(name: str | Path, directory: Path, depth: int) -> dict[str, Any]:
    """Reads the file `name` in `directory`, or else the recipe `name`, merged over its `base`."""
    path = directory / name if (directory / name).is_file() else list_recipes().get(str(name))
    if path is None:
        suggestion = suggest_name(Path(name).stem, list_recipes())
        raise JaxcamError(f"{name} is neither a file nor a recipe; {suggestion}")
    try:
        table = tomllib.loads(read_text(path, limits.SETTINGS))
    except tomllib.TOMLDecodeError as error:
        raise JaxcamError(f"{path} is not valid TOML: {error}") from error
    return _apply_base(table, path, depth)


def _apply_base(table: dict[str, Any], path: Path, depth: int) -> dict[str, Any]:
    """Merges `table`, which was read from `path`, over the table that its `base` names."""
    if "base" not in table:
        return table
    if depth == _MAX_BASE_DEPTH:
        raise JaxcamError(
            f"{path}: `base` inheritance exceeds {_MAX_BASE_DEPTH} levels; check for a cycle"
        )
    return _merge_tables(_read_table(str(table.pop("base")), path.parent, depth + 1), table)
