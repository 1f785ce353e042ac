"""The JSON output of `jaxcam profile`, and comparisons with a saved run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import msgspec

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.inputs import read_text
from jaxcam.profiling.result import Profile
from jaxcam.profiling.static_cost import COMPARED_COUNTS, StaticCost

Result = Profile | StaticCost


class SavedTiming(msgspec.Struct):
    median_s: Annotated[float, msgspec.Meta(gt=0)]
    low_s: float
    high_s: float


class SavedProfile(msgspec.Struct):
    """The fields of a record that comparisons read: `time`, or else the `COMPARED_COUNTS`."""

    name: str
    settings: dict[str, Any]
    device: str
    devices: int
    time: SavedTiming | None = None
    launch_count: int | None = None
    traffic_bytes: int | None = None
    peak_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.time is None and any(getattr(self, key) is None for key in COMPARED_COUNTS):
            raise ValueError(f"expected either time or all of {', '.join(COMPARED_COUNTS)}")


class _SavedRun(msgspec.Struct):
    profiles: list[SavedProfile]


def read_run(path: Path) -> list[SavedProfile]:
    """Reads a file that holds the output of `jaxcam profile --json`."""
    try:
        return msgspec.json.decode(read_text(path, limits.PROFILES), type=_SavedRun).profiles
    except msgspec.DecodeError as error:
        raise JaxcamError(
            f"{path} is not the output of `jaxcam profile --json`: {error}"
        ) from error


def encode_run(records: list[dict[str, Any]], **sections: list[dict[str, Any]]) -> str:
    """Returns the JSON document of `records`, with `sections` as further top-level keys."""
    run = {"jax": jax.__version__, "profiles": records} | sections
    return msgspec.json.format(msgspec.json.encode(run), indent=2).decode()


def build_record(result: Result, baselines: Sequence[SavedProfile]) -> dict[str, Any]:
    """Returns `result.as_dict()`, with `speed_up` or `ratios` if one of `baselines` matches."""
    record, baseline = result.as_dict(), _find_baseline(result, baselines)
    if baseline and isinstance(result, StaticCost):
        record["ratios"] = _compute_ratios(result, baseline)
    elif baseline and baseline.time and isinstance(result, Profile):
        record["speed_up"] = baseline.time.median_s / result.time.median_s
    return record


def describe_comparison(result: Result, baselines: Sequence[SavedProfile]) -> str:
    """Returns one line that compares `result` with the matching one of `baselines`."""
    if not (baseline := _find_baseline(result, baselines)):
        return "the saved run has no profile with these settings"
    hardware = f"{baseline.devices} x {baseline.device}"
    if isinstance(result, StaticCost):
        ratios = (f"{ratio:.2f}x {key}" for key, ratio in _compute_ratios(result, baseline).items())
        return f"{', '.join(ratios)} of the saved run for {hardware}"
    time, saved = result.time, baseline.time
    assert saved is not None
    text = f"{saved.median_s / time.median_s:.2f}x the speed of the saved run on {hardware}"
    is_overlapping = time.low_s <= saved.high_s and saved.low_s <= time.high_s
    return f"{text}, within the spread" if is_overlapping else text


def _compute_ratios(cost: StaticCost, baseline: SavedProfile) -> dict[str, float]:
    return {key: getattr(cost, key) / max(getattr(baseline, key), 1) for key in COMPARED_COUNTS}


def _find_baseline(result: Result, baselines: Sequence[SavedProfile]) -> SavedProfile | None:
    """Times are compared only with times, and counts with counts."""
    key = result.name, result.settings, isinstance(result, StaticCost)
    return next((x for x in baselines if (x.name, x.settings, x.time is None) == key), None)
