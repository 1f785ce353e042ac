"""Times every model's forward pass and training step, in each dtype, on one device and on all."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, product
from typing import Any, NamedTuple

import jax
from tabulate import tabulate

from jaxcam.benchmarking.catalog import build_passes
from jaxcam.errors import JaxcamError
from jaxcam.profiling import saved
from jaxcam.profiling.formatting import format_quantity
from jaxcam.profiling.measurement import profile_workload
from jaxcam.profiling.result import Profile
from jaxcam.profiling.saved import SavedProfile
from jaxcam.registry import SYSTEMS
from jaxcam.training.config import Config
from jaxcam.training.profiling import PASS_DESCRIPTIONS, TrainingPasses, describe_settings
from jaxcam.training.runs import resolve_run

_DEFAULT_RECIPES = (
    *SYSTEMS,
    *("focus_blstm20_ma", "stabilization_paper", "homography_paper"),
    *("interpolation_paper", "extrapolation_paper"),
)
_DTYPES = "float32", "bfloat16"
# Of the bfloat16 matmul rate, for a training step that is bound by convolutions.
_TARGET_UTILIZATION = 0.4
_GPU_PLATFORMS = "cuda", "rocm"
_TEXT_HEADERS = "model", "pass", "dtype"
_NUMERIC_HEADERS = (
    *("devices", "batch", "examples/s", "matmul rate"),
    *("utilization", "scaling", "in dtype", "conv"),
)

_log = logging.getLogger(__name__)


class Case(NamedTuple):
    model: str
    pass_name: str
    dtype: str
    devices: int
    batch: int

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(("model", "kind", "dtype", "devices", "batch"), self, strict=True))


class Failure(NamedTuple):
    case: Case
    reason: str


@dataclass(frozen=True)
class Measurement:
    case: Case
    profile: Profile
    single_device_items_per_s: float | None
    """The rate of the same case on one device, if this one uses several."""

    @property
    def matmul_flops_per_s(self) -> float:
        """In the dtype with the most matrix FLOPs. On a CPU, `conv3d` always uses float32."""
        flops = self.profile.matrix_flops_by_dtype
        return self.profile.matmul_flops_per_s[max(flops, key=flops.__getitem__)]

    @property
    def utilization(self) -> float:
        return self.profile.matrix_flops / self.profile.time.median_s / self.matmul_flops_per_s

    @property
    def scaling_efficiency(self) -> float | None:
        single_rate = self.single_device_items_per_s
        return single_rate and self.profile.items_per_s / self.case.devices / single_rate

    @property
    def dtype_fraction(self) -> float:
        """The fraction of the matrix FLOPs that is in the case's dtype."""
        profile = self.profile
        return profile.matrix_flops_by_dtype.get(self.case.dtype, 0) / profile.matrix_flops

    @property
    def convolution_fraction(self) -> float:
        """Of the FLOPs. A fraction of the time would exempt a step that is slow elsewhere."""
        return self.profile.convolution_flops / self.profile.flops

    @property
    def meets_target(self) -> bool | None:
        """None where the utilization target does not apply."""
        is_gpu = self.profile.platform in _GPU_PLATFORMS
        is_bfloat16_step = (self.case.pass_name, self.case.dtype) == ("step", "bfloat16")
        if is_gpu and is_bfloat16_step and self.convolution_fraction >= 0.5:
            return self.dtype_fraction > 0.5 and self.utilization >= _TARGET_UTILIZATION
        return None

    def as_dict(self) -> dict[str, Any]:
        """Returns the JSON fields that supplement those of `profile`."""
        return self.case.as_dict() | {
            "utilization": self.utilization,
            "scaling_efficiency": self.scaling_efficiency,
            "dtype_share": self.dtype_fraction,
            "convolution_share": self.convolution_fraction,
            "meets_target": self.meets_target,
        }


Row = Measurement | Failure


def run_survey(
    recipes: Sequence[str],
    overrides: Sequence[str],
    dtype: str | None,
    batch: int | None,
    seconds: float,
) -> Iterator[Row]:
    """Returns the rows lazily. An invalid config raises before anything is timed.

    Args:
        recipes: Recipe names or config files; if empty, the shipped and paper-size models.
        overrides: `KEY=VALUE` assignments for every config.
        dtype: "float32", "bfloat16", or None for both.
        batch: Examples per device; by default the recipe's, or the minimum on a CPU.
        seconds: How long to time each row.
    """
    if dtype not in (None, *_DTYPES):
        raise JaxcamError(f"--models requires --dtype float32 or bfloat16, got {dtype}")
    dtypes = [dtype] if dtype else _DTYPES
    passes_by_model = {}
    for recipe in recipes or _DEFAULT_RECIPES:
        config = resolve_run(recipe, overrides=overrides).config
        passes_by_model[recipe.removesuffix(".toml")] = [
            build_passes(_resize_config(config, batch, name)) for name in dtypes
        ]
    return chain.from_iterable(
        _measure_model(model, passes, seconds) for model, passes in passes_by_model.items()
    )


def format_survey(rows: Sequence[Row], baselines: Sequence[SavedProfile] | None) -> str:
    """Tabulates `rows`. Unless `baselines` is None, each is compared with them."""
    device_count, device = jax.device_count(), jax.devices()[0]
    title = f"jax {jax.__version__} on {device_count} x {device.device_kind}"
    if device_count > 1 and device.platform == "cpu":
        title += ", which share the same cores"
    table = tabulate(
        [[*map(str, row.case), *_format_cells(row, baselines)] for row in rows],
        [*_TEXT_HEADERS, *_NUMERIC_HEADERS, ""],
        tablefmt="plain",
        disable_numparse=True,
        colalign=["left"] * len(_TEXT_HEADERS) + ["right"] * len(_NUMERIC_HEADERS),
    )
    return f"{title}\n{table}"


def encode_survey(rows: Sequence[Row], baselines: Sequence[SavedProfile]) -> str:
    """Returns `rows` as a JSON document, with speed-ups over the matching `baselines`."""
    records, failures = [], []
    for row in rows:
        if isinstance(row, Failure):
            failures.append(row.case.as_dict() | {"reason": row.reason})
        else:
            records.append(row.as_dict() | saved.build_record(row.profile, baselines))
    return saved.encode_run(records, failures=failures)


def _format_cells(row: Row, baselines: Sequence[SavedProfile] | None) -> list[str]:
    """Returns the columns after those of the case."""
    if isinstance(row, Failure):
        return [""] * 6 + [f"failed: {row.reason}"]
    notes, rate = [], row.profile.items_per_s
    if row.meets_target is not None:
        verb = "meets" if row.meets_target else "misses"
        notes.append(f"{verb} the {_TARGET_UTILIZATION:.0%} target")
    if baselines is not None:
        notes.append(saved.describe_comparison(row.profile, baselines))
    return [
        f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}",
        format_quantity(row.matmul_flops_per_s, "FLOP/s"),
        f"{row.utilization:.1%}",
        "" if row.scaling_efficiency is None else f"{row.scaling_efficiency:.0%}",
        f"{row.dtype_fraction:.0%}",
        f"{row.convolution_fraction:.0%}",
        "; ".join(notes),
    ]


def _resize_config(config: Config, batch: int | None, dtype: Any) -> Config:  # noqa: ANN401
    batch = batch or (config.accumulate if jax.default_backend() == "cpu" else config.batch)
    return replace(config, batch=batch * jax.device_count(), dtype=dtype)


def _measure_model(
    model: str, passes_by_dtype: list[TrainingPasses], seconds: float
) -> Iterator[Row]:
    # Variables are float32 whatever the compute dtype.
    get_variables = cache(passes_by_dtype[0].init_variables)

    def profile_case(passes: TrainingPasses, case: Case) -> Profile:
        workload = passes.build_workload(case.pass_name, get_variables(), case.devices)
        settings = describe_settings(passes.config, workload)
        return profile_workload(f"{model}_{case.pass_name}", settings, workload, seconds, None)

    for pass_name, passes in product(PASS_DESCRIPTIONS, passes_by_dtype):
        single_device_rate = None
        for device_count in sorted({1, jax.device_count()}):
            batch = passes.get_batch_indices(pass_name, device_count).size
            case = Case(model, pass_name, passes.config.dtype, device_count, batch)
            _log.info("timing %s %s, dtype=%s devices=%d batch=%d", *case)
            try:
                profile = profile_case(passes, case)
            except (RuntimeError, MemoryError, ValueError) as error:
                reason = str(error).strip().partition("\n")[0][:200]
                yield Failure(case, reason or type(error).__name__)
            else:
                yield Measurement(case, profile, single_device_rate)
                single_device_rate = profile.items_per_s
