"""Compares commands with those of another checkout, side by side: time, memory and output."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from shutil import rmtree
from statistics import median
from tempfile import TemporaryDirectory

import av
import numpy as np
from tabulate import tabulate

from benchmarks.inputs import InputFactory
from benchmarks.processes import Arguments, ProcessCost, run_process

_SMALL, _FULL_HD = (640, 360), (1920, 1080)
_CLIP_COUNT = 32
_CLIP_FRAMES = 30
_HEADER = "Case", "Cold, s", "Speed-up", "Warm, s", "Speed-up", "GB", "Baseline's", "PSNR, dB"


def _write_clips(inputs: InputFactory) -> list[Path]:
    names = (f"{index}.mp4" for index in range(_CLIP_COUNT))
    return [inputs.write_clip(_SMALL, _CLIP_FRAMES, name) for name in names]


def _write_gyro_arguments(inputs: InputFactory) -> Arguments:
    clip, log = inputs.write_clip_and_gyro(_SMALL, 150, 10)
    return clip, "--gyro", log


# By name, which starts with the command: the output's name, and a function that writes the inputs.
CASES: dict[str, tuple[str, Callable[[InputFactory], Arguments]]] = {
    "stabilize, 1 s of 360p": ("out.mp4", lambda x: [x.write_clip(_SMALL, _CLIP_FRAMES)]),
    "stabilize, 32 such clips": ("out", _write_clips),
    "stabilize, 5 s of 1080p": ("out.mp4", lambda x: [x.write_clip(_FULL_HD, 150)]),
    "stabilize, 1 min of 360p": ("out.mp4", lambda x: [x.write_clip(_SMALL, 1800)]),
    "stabilize, 5 s of 360p with a gyro": ("out.mp4", _write_gyro_arguments),
    "interpolate, 1 s of 360p": ("out.mp4", lambda x: [x.write_clip(_SMALL, _CLIP_FRAMES)]),
    "interpolate, 32 such clips": ("out", _write_clips),
    "interpolate, 2 s of 1080p": ("out.mp4", lambda x: [x.write_clip(_FULL_HD, 60)]),
    "interpolate, two 360p images": ("out.png", lambda x: x.write_frame_pair(_SMALL)),
    "align, two 360p images": ("out.png", lambda x: x.write_frame_pair(_SMALL)),
    "align, 5 s of 360p": ("out.mp4", lambda x: [x.write_clip(_SMALL, 150)]),
    "focus, 10 s": ("out.csv", lambda x: [x.write_lens_log(300)]),
    "focus, an hour": ("out.csv", lambda x: [x.write_lens_log(108_000)]),
}


def _run_command(checkout: Path, arguments: Arguments, directory: Path) -> ProcessCost:
    directory.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "jaxcam", *arguments, "--force"]
    cache = str(directory / "cache")
    return run_process(
        command, directory, PYTHONPATH=str(checkout), JAX_COMPILATION_CACHE_DIR=cache
    )


def _read_output(path: Path) -> np.ndarray:
    """Returns at most 100 frames, or the smoothed positions, scaled so that the peak is 1."""
    if path.is_dir():
        return _read_output(min(path.glob("*.mp4")))
    if path.suffix == ".csv":
        positions = np.loadtxt(path, delimiter=",", skiprows=1, usecols=-1)
        return positions / positions.max()
    with av.open(path) as container:
        frames = zip(range(100), container.decode(video=0), strict=False)
        return np.stack([frame.to_ndarray(format="gray") for _, frame in frames]) / np.float32(255)


def _measure_case(name: str, inputs: InputFactory, baseline: Path, round_count: int) -> list:
    output_name, write_inputs = CASES[name]
    arguments = [name.partition(",")[0], *write_inputs(inputs), "-o", output_name]
    checkouts = {
        inputs.directory / "current": Path(__file__).resolve().parents[1],
        inputs.directory / "baseline": baseline,
    }
    # The first round starts with an empty compilation cache.
    rounds = [
        [_run_command(checkout, arguments, directory) for directory, checkout in checkouts.items()]
        for _ in range(1 + round_count)
    ]
    cold_s = [cost.seconds for cost in rounds[0]]
    warm_s = [median(cost.seconds for cost in costs) for costs in zip(*rounds[1:], strict=True)]
    actual, expected = (_read_output(directory / output_name) for directory in checkouts)
    for directory in checkouts:
        rmtree(directory)
    with np.errstate(divide="ignore"):
        psnr_db = -10 * np.log10(np.mean((actual - expected) ** 2))
    times = cold_s[0], cold_s[1] / cold_s[0], warm_s[0], warm_s[1] / warm_s[0]
    return [name, *times, *(cost.peak_mb / 1e3 for cost in rounds[-1]), psnr_db]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="a directory that contains the jaxcam package")
    parser.add_argument("filters", nargs="*", help="run only the cases whose name has one of these")
    parser.add_argument("--rounds", type=int, default=3, help="warm runs of each side; default: 3")
    parser.add_argument("--seed", type=int, default=0, help="selects the scenes")
    options = parser.parse_args()
    rows = []
    with TemporaryDirectory() as directory:
        inputs = InputFactory(Path(directory), options.seed)
        for name in CASES:
            if any(text in name for text in options.filters or [""]):
                rows.append(_measure_case(name, inputs, options.baseline.resolve(), options.rounds))
                print(tabulate(rows[-1:], tablefmt="plain", floatfmt=".3g"), file=sys.stderr)
    print(tabulate(rows, _HEADER, "github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
