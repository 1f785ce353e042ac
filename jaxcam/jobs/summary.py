"""The JSON summary of every job's status."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import get_args

from jaxcam.errors import JaxcamError
from jaxcam.io.outputs import check_target, wrap_write_errors, write_atomically
from jaxcam.jobs.job import Job, JobStatus, Status
from jaxcam.jobs.shards import Shard


def get_summary_path(base_path: Path, shard: Shard) -> Path:
    """Each shard writes its own file."""
    if base_path.suffix.lower() != ".json":
        raise JaxcamError(f"--summary must end in .json, got {base_path}")
    infix = f".{shard.number}-of-{shard.total}" if shard.total > 1 else ""
    return base_path.with_stem(base_path.stem + infix)


def is_summary_of(base_path: Path, path: Path) -> bool:
    """Whether `path` is `base_path`, or the summary that any shard derives from it."""
    unsharded_name = re.sub(r"\.\d+-of-\d+(?=\.\w+$)", "", path.name)
    return path.parent == base_path.parent and base_path.name in (path.name, unsharded_name)


def check_summary_target(path: Path, *, force: bool) -> None:
    """An earlier summary may be replaced without `force`, so that a command can be repeated."""
    if path.is_file():
        with suppress(ValueError, TypeError):
            force = force or {"shard", "counts", "jobs"} <= set(json.loads(path.read_bytes()))
    check_target(path, force=force)


def write_summary(
    path: Path,
    jobs: Sequence[Job],
    statuses: Sequence[JobStatus],
    shard: Shard,
    ignored_files: Sequence[Path],
) -> None:
    with write_atomically(path, force=True) as temporary_path, wrap_write_errors(path):
        text = json.dumps(_build_summary(jobs, statuses, shard, ignored_files), indent=1)
        temporary_path.write_text(text + "\n", encoding="utf-8")


def _build_summary(
    jobs: Sequence[Job], statuses: Sequence[JobStatus], shard: Shard, ignored_files: Sequence[Path]
) -> dict[str, object]:
    counts = Counter(job_status.status for job_status in statuses)
    return {
        "shard": f"{shard.number}/{shard.total}",
        "counts": {status: counts[status] for status in get_args(Status)},
        "jobs": [
            {
                "inputs": list(map(str, job.sources)),
                "outputs": list(map(str, job.targets)),
                **job_status._asdict(),
            }
            for job, job_status in zip(jobs, statuses, strict=True)
        ],
        "ignored": list(map(str, ignored_files)),
    }
