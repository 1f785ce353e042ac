"""A job's description, result and status."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

Status = Literal["done", "skipped", "failed", "interrupted", "pending"]


class Job(NamedTuple):
    sources: tuple[Path, ...]
    targets: tuple[Path, ...]
    """Files, or a directory that only this job writes to. Empty if it only prints."""
    force: bool = False
    progress: bool = True
    """Whether the job may show its own progress bar."""


class JobResult(NamedTuple):
    text: str
    """For stdout."""
    failure_reason: str | None = None
    """Set by a job that completed, has logged a problem itself, and counts as failed."""


class JobStatus(NamedTuple):
    """The field names are keys of the summary file."""

    status: Status
    reason: str | None = None
    seconds: float = 0.0


Converter = Callable[[Job], JobResult]
