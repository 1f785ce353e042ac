"""Smooths lens logs on the executor. Concurrent logs of equal padded length share batches."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxcam.focus.inference import Weights, build_step_inputs, pad_step_inputs, parse_options
from jaxcam.focus.logs import Recording
from jaxcam.focus.steps import smooth_positions
from jaxcam.io.columns import write_columns
from jaxcam.io.figures import save_figure
from jaxcam.runtime.executor import get_executor

# Loading another program takes longer than smoothing this many padding frames for dozens of logs.
_MIN_PADDED_LENGTH = 1024
# Few logs are in flight at once, and a CPU computes a batch's unused rows at full cost. This weight
# gives a CPU one log per batch, and an accelerator up to 32.
_PIXELS_PER_TICK = 512


def smooth_recording(
    recording: Recording,
    *,
    strength: float | None = None,
    step: float | None = None,
    weights: Weights = None,
    dtype: str = "float32",
    max_concurrent_logs: int = 1,
) -> Float[np.ndarray, "frames"]:
    """Returns a smoothed position for each row of `recording`, in its units.

    `max_concurrent_logs` bounds the batch size. The other options are those of `smooth_lens`,
    except that `step` defaults to 1 for a log of whole motor steps.
    """
    scale, step = recording.steps_per_dioptre or 1, recording.motor_step if step is None else step
    options = parse_options(recording.fps, strength, scale, step, weights, dtype)
    positions = recording.expand_dropped_frames().astype(np.float32)[None]
    inputs = pad_step_inputs(build_step_inputs(positions, options), _MIN_PADDED_LENGTH)

    executor = get_executor()
    batched_step = executor.bind_step(
        smooth_positions,
        options.model.params,
        batch_size=executor.compute_batch_size(_PIXELS_PER_TICK * inputs.tick_count),
        max_item_count=max_concurrent_logs,
        **options.static_arguments,
    )
    # The stream stays open during the read, so logs that arrive while the device is busy batch.
    with closing(batched_step.map_items([(None, tuple(inputs))])) as results:
        _, lens = next(results)
        return executor.read_arrays(lens)[0, recording.frame_indices]


def write_results(
    recording: Recording, lens: Float[np.ndarray, "frames"], targets: Sequence[Path], *, force: bool
) -> None:
    """Writes both paths as a table to the first of `targets`, and as a plot to any others."""
    table_path, *plot_paths = targets
    times_s, positions = recording.times_s, recording.positions
    columns = {"time_s": times_s.round(6), "position": positions, "smoothed": lens}
    write_columns(table_path, columns, force=force)
    for plot_path in plot_paths:
        # Importing matplotlib takes longer than smoothing.
        from jaxcam.focus.plots import plot_lens_paths

        paths = {"requested": positions[None], "smoothed": lens[None]}
        save_figure(plot_lens_paths(times_s, paths, recording.unit), plot_path, force=force)
