"""Rejects, before any job starts, a run whose outputs would overwrite each other or an input."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jaxcam.errors import JaxcamError
from jaxcam.io.outputs import check_not_inputs
from jaxcam.jobs.job import Job


def check_conflicts(jobs: Sequence[Job], other_inputs: Sequence[Path]) -> None:
    """Runs in time linear in the number of jobs."""
    inputs = [*(source for job in jobs for source in job.sources), *other_inputs]
    targets = [target for job in jobs for target in job.targets]
    check_not_inputs(targets, inputs)

    @cache
    def resolve_directory(directory: Path) -> Path:
        return Path(_normalize_name(str(directory.resolve())))

    owners: dict[tuple[Path, str], tuple[Job, Path]] = {}
    for job in jobs:
        for target in job.targets:
            if (key := (resolve_directory(target.parent), _normalize_name(target.name))) in owners:
                first, second = owners[key][0].sources[0], job.sources[0]
                raise JaxcamError(f"{first} and {second} would both be written to {target}")
            owners[key] = job, target

    # A job owns everything under a target that is a directory.
    for parent, path in {path.parent: path for path in (*inputs, *targets)}.items():
        for directory in (resolve_directory(parent), *resolve_directory(parent).parents):
            if owner := owners.get((directory.parent, directory.name)):
                job, target = owner
                raise JaxcamError(f"{path} is inside {target}, the output of {job.sources[0]}")


def _normalize_name(name: str) -> str:
    """Many file systems ignore letter case and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()
