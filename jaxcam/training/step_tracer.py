"""A profiler trace of the steps in `trace_steps`."""

from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from etils import epath

from jaxcam.io.outputs import replace_file
from jaxcam.training import devices


class StepTracer:
    """Traces on process 0 into a local directory, then copies it to `output_directory`."""

    def __init__(self, trace_steps: tuple[int, ...], output_directory: epath.Path) -> None:
        is_enabled = trace_steps and devices.is_leader()
        self._steps = range(trace_steps[0], trace_steps[1] + 1) if is_enabled else range(0)
        self._output_directory = output_directory
        self._local_directory: TemporaryDirectory | None = None

    def prepare_step(self, step: int, state: object) -> None:
        """Starts or stops the trace before `step`, after waiting for the previous `state`."""
        if (step in self._steps) == (self._local_directory is not None):
            return
        jax.block_until_ready(state)
        if step in self._steps:
            self._local_directory = TemporaryDirectory()
            jax.profiler.start_trace(self._local_directory.name, create_perfetto_trace=True)
        else:
            self.close()

    def close(self) -> None:
        if self._local_directory is None:
            return
        jax.profiler.stop_trace()
        with self._local_directory as directory:
            for path in filter(Path.is_file, Path(directory).rglob("*")):
                target = self._output_directory / path.relative_to(directory).as_posix()
                replace_file(target, path.read_bytes())
        self._local_directory = None
