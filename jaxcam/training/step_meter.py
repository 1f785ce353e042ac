"""The mean metrics, throughput and input wait of the steps in one logging interval."""

import time
from collections.abc import Iterator

import numpy as np

from jaxcam.training import devices
from jaxcam.training.batches import Batch
from jaxcam.training.step import Metrics


class StepMeter:
    """Keeps metrics on the device until `summarize_steps`, so that dispatch never blocks."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self.reset()

    def reset(self) -> None:
        self._device_metrics: list[Metrics] = []
        self._start_s, self._input_wait_s = time.perf_counter(), 0.0

    def wait_for_batch(self, batches: Iterator[Batch]) -> Batch:
        """Returns the next batch, and counts the delay as input wait."""
        start_s = time.perf_counter()
        batch = next(batches)
        self._input_wait_s += time.perf_counter() - start_s
        return batch

    def record_step(self, metrics: Metrics) -> None:
        self._device_metrics.append(metrics)

    def summarize_steps(self) -> dict[str, float]:
        """Waits for the steps since the last reset, and returns their means."""
        rows = devices.fetch_replica(self._device_metrics)
        elapsed_s = time.perf_counter() - self._start_s
        return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} | {
            "examples_per_s": len(rows) * self._batch_size / elapsed_s,
            "input_wait_share": self._input_wait_s / elapsed_s,
        }
