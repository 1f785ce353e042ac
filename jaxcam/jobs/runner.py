"""Runs jobs, isolating each job's failure from the others."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm  # pyrefly: ignore

from jaxcam.errors import JaxcamError
from jaxcam.io.progress import create_progress_bar
from jaxcam.jobs.job import Converter, Job, JobStatus
from jaxcam.jobs.manifest import Manifest
from jaxcam.jobs.workers import get_default_worker_count, run_in_workers
from jaxcam.runtime.cancellation import check_cancelled

_log = logging.getLogger(__name__)


class JobRunner:
    """`statuses` is current at all times, including after an interruption."""

    def __init__(self, jobs: Sequence[Job], print_result: Callable[[str], None]) -> None:
        self.jobs, self._print_result = jobs, print_result
        self.statuses = [JobStatus("pending")] * len(jobs)

    def run_all(
        self,
        convert: Converter,
        *,
        manifest: Manifest | None = None,
        worker_count: int | None = None,
        keep_going: bool = True,
    ) -> None:
        """Logs a job's exception in one line if `keep_going`, and otherwise raises it."""
        job_count = len(self.jobs)
        if job_count > 1:
            worker_count = min(worker_count or get_default_worker_count(job_count), job_count)
        else:
            worker_count = 1
        progress_bar = create_progress_bar(job_count, "job", enabled=job_count > 1)

        def run_and_report(index: int) -> None:
            job = self.jobs[index]._replace(progress=worker_count == 1)
            try:
                text = self._run_job(index, job, convert, manifest)
            except Exception:
                if not keep_going:
                    raise
                _log.error("%s", self.statuses[index].reason)
                text = None
            with tqdm.external_write_mode():
                if text:
                    self._print_result(text)
            with tqdm.get_lock():
                progress_bar.update()

        redirect_logs = logging_redirect_tqdm([logging.getLogger("jaxcam")])
        with progress_bar, nullcontext() if progress_bar.disable else redirect_logs:
            run_in_workers(job_count, run_and_report, worker_count)

    def _run_job(
        self, index: int, job: Job, convert: Converter, manifest: Manifest | None
    ) -> str | None:
        start_s, status = time.perf_counter(), JobStatus("interrupted")
        try:
            result = manifest.convert_if_needed(job, convert) if manifest else convert(job)
            if result is None:
                status = JobStatus("skipped", "up to date with the same inputs and options")
                return None
            status = JobStatus("failed" if result.failure_reason else "done", result.failure_reason)
            return result.text
        except Exception as error:
            # An interruption can surface as another exception, as it does during an import.
            check_cancelled()
            status = JobStatus("failed", _format_error(error, job))
            raise
        finally:
            self.statuses[index] = status._replace(seconds=round(time.perf_counter() - start_s, 3))


def _format_error(error: Exception, job: Job) -> str:
    """Returns one line that names a file of `job`, which identifies it among other jobs' errors."""
    message = " ".join(str(error).splitlines())
    if not isinstance(error, JaxcamError | OSError):
        message = f"unexpected {type(error).__name__}: {message}"
    has_path = any(str(path) in message for path in (*job.sources, *job.targets))
    return message if has_path else f"{job.sources[0]}: {message}"
