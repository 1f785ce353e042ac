"""Runs jobs in threads. They share one executor, which batches their frames together."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from threading import Event

from jaxcam.runtime.cancellation import cancel_on, check_cancelled
from jaxcam.runtime.devices import get_core_count, get_default_devices
from jaxcam.runtime.prefetch import bind_context

# On a CPU, XLA and the codecs spread one clip over this many cores.
_CORES_PER_CPU_JOB = 8
# With an accelerator, the host runs only a job's decoder and encoder.
_CORES_PER_ACCELERATOR_JOB = 4
# Doubling the workers keeps the device busy while a job opens or flushes its files. That costs
# memory and each job's progress bar, so it is done only from this many jobs for each worker.
_MIN_JOBS_TO_DOUBLE = 8
_SIGNAL_POLL_S = 0.1


def get_default_worker_count(job_count: int) -> int:
    devices = get_default_devices()
    if devices[0].platform == "cpu":
        worker_count = max(get_core_count() // _CORES_PER_CPU_JOB, 1)
    else:
        worker_count = max(get_core_count() // _CORES_PER_ACCELERATOR_JOB, len(devices))
    return worker_count * (2 if job_count >= _MIN_JOBS_TO_DOUBLE * worker_count else 1)


def run_in_workers(job_count: int, run_job: Callable[[int], None], worker_count: int) -> None:
    """Calls `run_job` with each index. After an interruption, waits for every worker's cleanup."""
    indices, cancelled = deque([*range(job_count), *[None] * worker_count]), Event()

    def run_pending_jobs() -> None:
        while (index := indices.popleft()) is not None:
            check_cancelled()
            run_job(index)

    if worker_count == 1:
        return run_pending_jobs()
    with cancel_on(cancelled):
        run_worker = bind_context(run_pending_jobs)
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            running = [pool.submit(run_worker) for _ in range(worker_count)]
            while running:
                # A signal that is delivered to another thread does not interrupt the wait.
                finished, running = wait(running, _SIGNAL_POLL_S, FIRST_EXCEPTION)
                check_cancelled()
                for future in finished:
                    future.result()
        finally:
            cancelled.set()
