"""Records the provenance of each output, so that a later run can skip its job.

A record holds only digests, the version and relative output names, because output directories
get shared.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from jaxcam import __version__
from jaxcam.errors import JaxcamError
from jaxcam.io.outputs import observe_outputs, wrap_write_errors, write_atomically
from jaxcam.jobs import digests
from jaxcam.jobs.job import Converter, Job, JobResult

_RECORD_DIRECTORY = ".jaxcam"
_MISMATCH_MESSAGES = {
    "inputs": "was produced from other inputs",
    "options": "was produced with other options",
    "weights": "was produced with other weights",
    "version": "was produced by another version of jaxcam",
}


class _Record(NamedTuple):
    """The field names are the JSON keys of format 1."""

    origin: dict[str, str]
    outputs: dict[str, str]
    complete: bool


_History = dict[str, dict[str, _Record]]
"""By output name and then by digest: the newest record that wrote that content."""


class _Journal(NamedTuple):
    """Logs each output before it appears, so that a job can resume after SIGKILL."""

    path: Path

    def read_records(self) -> list[_Record]:
        lines = self.path.read_bytes().splitlines() if self.path.is_file() else []
        return [record for line in lines if (record := _parse_record(line))]

    def append_record(self, record: _Record) -> None:
        with wrap_write_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                # The leading newline terminates a line that a killed process left incomplete.
                file.write("\n" + json.dumps(record._asdict()))


def build_provenance(options: Mapping[str, object], weights_digest: str) -> dict[str, str]:
    """Returns the part of a record's origin that all jobs of a run share."""
    return {
        "options": digests.hash_value(options),
        "weights": weights_digest,
        "version": __version__,
    }


@dataclass(frozen=True)
class Manifest:
    """The records of `output_directory`. `list_inputs` returns every file that a job reads."""

    output_directory: Path
    provenance: Mapping[str, str]
    list_inputs: Callable[[Job], Iterable[Path]]

    def convert_if_needed(self, job: Job, convert: Converter) -> JobResult | None:
        """Returns None if the outputs are up to date. An exception removes the job's new files."""
        origin = {"inputs": digests.hash_files(self.list_inputs(job)), **self.provenance}
        record_path = self._get_record_path(job)
        record, journal = _read_record(record_path), _Journal(record_path.with_suffix(".jsonl"))
        # Newest first: a process that was killed leaves entries in the journal.
        history = [*reversed(journal.read_records()), *([record] if record else [])]
        previous = _group_by_output(history)
        if not job.force:
            existing = self._verify_outputs(job, previous, origin)
            is_complete = record and record.complete and record.origin == origin
            if is_complete and len(history) == 1 and len(existing) == len(previous):
                return None
            # The remaining outputs came from this same job, so it may replace them.
            job = job._replace(force=bool(existing))

        outputs, new_paths = {}, []

        def record_output(target: Path, temporary_path: Path) -> None:
            if _is_owned(job, target):
                entry = {self._get_name(target): digests.hash_file(temporary_path)}
                journal.append_record(_Record(origin, entry, complete=False))
                outputs.update(entry)
                new_paths.extend([] if target.exists() else [target])

        try:
            with observe_outputs(record_output):
                result = convert(job)
            stale = self._find_stale_outputs(job, previous, outputs)
            if result.failure_reason:
                # A failed job deletes nothing. Its next successful run does.
                outputs |= stale
            else:
                for name in stale:
                    (self.output_directory / name).unlink()
            _write_record(record_path, _Record(origin, outputs, result.failure_reason is None))
        except BaseException:
            for path in new_paths:
                path.unlink(missing_ok=True)
            raise
        journal.path.unlink(missing_ok=True)
        return result

    def _verify_outputs(self, job: Job, previous: _History, origin: dict[str, str]) -> list[Path]:
        """Returns the job's existing outputs, or raises if one differs from what it would write."""
        paths = dict.fromkeys([*job.targets, *(self.output_directory / name for name in previous)])
        existing = [path for path in paths if path.is_file()]
        for path in existing:
            name = self._get_name(path)
            if name not in previous:
                reason = "exists"
            elif not (writer := previous[name].get(digests.hash_file(path))):
                reason = "has changed since it was written"
            elif keys := [k for k in _MISMATCH_MESSAGES if writer.origin.get(k) != origin[k]]:
                reason = _MISMATCH_MESSAGES[keys[0]]
            else:
                continue
            raise JaxcamError(f"{path} {reason}; delete it, or use --force to rerun every job")
        return existing

    def _find_stale_outputs(
        self, job: Job, previous: _History, outputs: dict[str, str]
    ) -> dict[str, str]:
        """Returns the digests of the unmodified files that only earlier runs of `job` wrote."""
        paths = {name: self.output_directory / name for name in previous if name not in outputs}
        return {
            name: digest
            for name, path in paths.items()
            if _is_owned(job, path) and path.is_file()
            if (digest := digests.hash_file(path)) in previous[name]
        }

    def _get_name(self, path: Path) -> str:
        return path.relative_to(self.output_directory).as_posix()

    def _get_record_path(self, job: Job) -> Path:
        stem = digests.hash_value(self._get_name(job.targets[0]))[:32]
        return self.output_directory / _RECORD_DIRECTORY / f"{stem}.json"


def list_recorded_outputs(directory: Path) -> set[Path]:
    """Returns the files that runs with `directory` as their output directory wrote."""
    records = map(_read_record, (directory / _RECORD_DIRECTORY).glob("*.json"))
    return {directory / name for record in records if record for name in record.outputs}


def _is_owned(job: Job, path: Path) -> bool:
    """Resolves `path`, because a record from elsewhere could name a file with `..`."""
    parent = path.parent.resolve()
    return path in job.targets or any(parent.is_relative_to(t.resolve()) for t in job.targets)


def _group_by_output(history: Iterable[_Record]) -> _History:
    grouped: _History = {}
    for record in history:
        for name, digest in record.outputs.items():
            grouped.setdefault(name, {}).setdefault(digest, record)
    return grouped


def _parse_record(content: bytes) -> _Record | None:
    """A corrupt record counts as missing."""
    with suppress(ValueError, TypeError, KeyError):
        fields = json.loads(content)
        return _Record(dict(fields["origin"]), dict(fields["outputs"]), fields["complete"])
    return None


def _read_record(path: Path) -> _Record | None:
    return _parse_record(path.read_bytes()) if path.is_file() else None


def _write_record(path: Path, record: _Record) -> None:
    with write_atomically(path, force=True) as temporary_path, wrap_write_errors(path):
        temporary_path.write_text(json.dumps(record._asdict()) + "\n", encoding="utf-8")
