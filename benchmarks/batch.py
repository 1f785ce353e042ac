"""One run of a command over many short clips of mixed sizes: its rate, compiling and idle time."""

import argparse
import os
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path
from shutil import copyfile
from tempfile import TemporaryDirectory

import jax
import numpy as np

from benchmarks.inputs import InputFactory
from jaxcam.cli.main import main as run_main
from jaxcam.profiling.operations import Event, trace_events

_DISTINCT_CLIP_COUNT = 100
# A trace of the whole run would not fit in memory.
_TRACED_CLIP_COUNT = 30


def _write_clips(inputs: InputFactory, count: int, seed: int) -> list[Path]:
    rng, clips = np.random.default_rng(seed), []
    for index in range(count):
        name = f"clip-{index:04}.mp4"
        if index < _DISTINCT_CLIP_COUNT:
            long_side, ratio = rng.uniform(200, 640), rng.choice([16 / 9, 4 / 3, 1])
            width, height = (2 * round(side / 2) for side in (long_side, long_side / ratio))
            size = (height, width) if rng.random() < 0.25 else (width, height)
            clips.append(inputs.write_clip(size, int(rng.integers(15, 46)), name))
        else:
            clips.append(
                Path(copyfile(clips[index % _DISTINCT_CLIP_COUNT], inputs.directory / name))
            )
    return clips


def _compute_busy_seconds(events: list[Event]) -> float:
    """The time with at least one operation running, averaged over the devices that ran any."""
    busy, free_from = defaultdict(float), defaultdict(float)
    for _, device, start_s, seconds in sorted(events, key=lambda event: event.start_s):
        busy[device] += max(start_s + seconds - max(start_s, free_from[device]), 0)
        free_from[device] = max(free_from[device], start_s + seconds)
    return sum(busy.values()) / len(busy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("stabilize", "interpolate"))
    parser.add_argument("--clips", type=int, default=1000)
    parser.add_argument("--jobs", help="default: the command's")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jobs = ["--jobs", options.jobs] if options.jobs else []

    with TemporaryDirectory() as name:
        directory, compile_times_s, wall_times_s = Path(name), [], []
        clips = _write_clips(InputFactory(directory, options.seed), options.clips, options.seed)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = ""
        jax.config.update("jax_compilation_cache_dir", None)

        def record_compile(event: str, duration_secs: float, **_: object) -> None:
            if event.endswith("backend_compile_duration"):
                compile_times_s.append(duration_secs)

        def convert_clips(sources: list[Path]) -> None:
            start, target = time.perf_counter(), f"{directory}/out-{len(wall_times_s)}/"
            with redirect_stdout(None):
                if run_main([options.command, *map(str, sources), "-o", target, *jobs]):
                    raise SystemExit("a clip failed")
            wall_times_s.append(time.perf_counter() - start)

        jax.monitoring.register_event_duration_secs_listener(record_compile)
        cpu_s = time.process_time()
        convert_clips(clips)
        cores = (time.process_time() - cpu_s) / wall_times_s[0]
        print(f"{len(clips)} clips in {wall_times_s[0]:.0f} s, with nothing compiled beforehand")
        print(f"{len(compile_times_s)} programs compiled, in {sum(compile_times_s):.0f} thread-s")
        print(f"{cores:.2f} of {os.cpu_count()} cores busy")
        distinct_clips = clips[:_DISTINCT_CLIP_COUNT]
        convert_clips(distinct_clips)
        print(f"{len(distinct_clips) / wall_times_s[1]:.2f} clips a second, once compiled")
        events = trace_events(
            lambda: convert_clips(clips[:_TRACED_CLIP_COUNT]), directory, perfetto=False
        )
        idle_fraction = 1 - _compute_busy_seconds(events) / wall_times_s[2]
        print(f"a device is then idle {idle_fraction:.0%} of the time")


if __name__ == "__main__":
    main()
