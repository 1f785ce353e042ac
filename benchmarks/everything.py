"""Every feature on tiny, typical and large inputs: as a command and in Python, cold and warm."""

import argparse
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from shutil import rmtree
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.calls import Call
from benchmarks.inputs import InputFactory, SizeWH
from benchmarks.processes import Arguments, run_ffmpeg, run_jaxcam, run_process
from jaxcam.io.images import read_image, read_luma
from jaxcam.jobs.list_files import read_list_file

_TINY, _SMALL, _HD, _FULL_HD, _4K = (320, 180), (640, 360), (1280, 720), (1920, 1080), (3840, 2160)


class Case(NamedTuple):
    command: Arguments
    call: Call
    time_codecs: Callable[[Path], float] | None = None
    """The seconds that ffmpeg takes to decode as much and encode as much."""


def _bind_transcode(clip: Path, *filters: str) -> Callable[[Path], float]:
    encoding = *filters, "-preset", "veryfast", "-crf", "18", "floor.mp4"
    return lambda directory: run_ffmpeg(clip, encoding, directory).seconds


def _build_stabilize_case(size: SizeWH, frames: int, inputs: InputFactory) -> Case:
    clip = inputs.write_clip(size, frames)
    call = Call("stabilize_video", (clip, "out.mp4"), {"force": True})
    return Case(["stabilize", clip, "-o", "out.mp4"], call, _bind_transcode(clip))


def _build_gyro_case(size: SizeWH, frames: int, log_s: float, inputs: InputFactory) -> Case:
    clip, log = inputs.write_clip_and_gyro(size, frames, log_s)
    call = Call("stabilize_video", (clip, "out.mp4"), {"gyro": log, "force": True})
    return Case(["stabilize", clip, "--gyro", log, "-o", "out.mp4"], call, _bind_transcode(clip))


def _build_interpolate_case(size: SizeWH, frames: int, inputs: InputFactory) -> Case:
    clip = inputs.write_clip(size, frames)
    call = Call("interpolate_video", (clip, "out.mp4"), {"force": True})
    transcode = _bind_transcode(clip, "-vf", "framerate=60")
    return Case(["interpolate", clip, "-o", "out.mp4"], call, transcode)


def _build_image_case(command: str, size: SizeWH, inputs: InputFactory) -> Case:
    pair = inputs.write_frame_pair(size)
    return Case([command, *pair, "-o", "out.png"], Call(command, tuple(map(read_image, pair)), {}))


def _build_align_case(size: SizeWH, count: int, inputs: InputFactory) -> Case:
    list_path = inputs.write_pair_list(size, count)
    sides = zip(*read_list_file(list_path), strict=True)
    greys = tuple(np.array([read_luma(path) for path in side])[..., None] for side in sides)
    return Case(["align", "--list", list_path, "--json"], Call("estimate_homography", greys, {}))


def _build_focus_case(frames: int, inputs: InputFactory) -> Case:
    log = inputs.write_lens_log(frames)
    positions = np.loadtxt(log, delimiter=",", skiprows=1, usecols=1)
    return Case(["focus", log, "-o", "out.csv"], Call("smooth_lens", (positions,), {}))


CASES: dict[str, Callable[[InputFactory], Case]] = {
    "stabilize, 1 s of 320x180": partial(_build_stabilize_case, _TINY, 30),
    "stabilize, 10 s of 1080p": partial(_build_stabilize_case, _FULL_HD, 300),
    "stabilize, 3 s of 4K": partial(_build_stabilize_case, _4K, 90),
    "stabilize, 1 min of 640x360": partial(_build_stabilize_case, _SMALL, 1800),
    "stabilize, 10 min of 640x360": partial(_build_stabilize_case, _SMALL, 18_000),
    "gyro of 5 s, 3 s of 320x180": partial(_build_gyro_case, _TINY, 90, 5),
    "gyro of 6 min, 10 s of 640x360": partial(_build_gyro_case, _SMALL, 300, 360),
    "gyro of an hour, 10 s of 640x360": partial(_build_gyro_case, _SMALL, 300, 3600),
    "interpolate, 1 s of 320x180": partial(_build_interpolate_case, _TINY, 30),
    "interpolate, 3 s of 720p": partial(_build_interpolate_case, _HD, 90),
    "interpolate, 1 s of 4K": partial(_build_interpolate_case, _4K, 30),
    "interpolate, images of 320x180": partial(_build_image_case, "interpolate", _TINY),
    "interpolate, images of 720p": partial(_build_image_case, "interpolate", _HD),
    "interpolate, images of 4K": partial(_build_image_case, "interpolate", _4K),
    "extrapolate, images of 720p": partial(_build_image_case, "extrapolate", _HD),
    "align, a pair of 320x180": partial(_build_align_case, _TINY, 1),
    "align, a pair of 1080p": partial(_build_align_case, _FULL_HD, 1),
    "align, a pair of 24 MP": partial(_build_align_case, (6528, 3672), 1),
    "align, 1,000 pairs of 320x180": partial(_build_align_case, _TINY, 1000),
    "align, 10,000 pairs of 320x180": partial(_build_align_case, _TINY, 10_000),
    "focus, 10 s": partial(_build_focus_case, 300),
    "focus, an hour": partial(_build_focus_case, 108_000),
    "focus, 10 hours": partial(_build_focus_case, 1_080_000),
}
# Compile time is negligible in these cases, so they get no warm run.
_RUN_ONCE = "stabilize, 10 min of 640x360", "align, 10,000 pairs of 320x180"


def _measure_case(case: Case, directory: Path, run_count: int) -> list[str]:
    rmtree(directory / "cache", ignore_errors=True)
    commands = [run_jaxcam(case.command, directory) for _ in range(run_count)]
    (directory / "call").write_bytes(pickle.dumps(case.call))
    checkout = str(Path(__file__).parent.parent)
    caller = [sys.executable, "-m", "benchmarks.calls", "call", "times", str(run_count)]
    process = run_process(caller, directory, PYTHONPATH=checkout, JAX_COMPILATION_CACHE_DIR="")
    calls = map(float, (directory / "times").read_text().split())

    def format_cells(seconds: Iterable[float], peak_mb: float) -> list[str]:
        return [
            *(f"{value:.3g}" for value in seconds),
            *[""] * (2 - run_count),
            f"{peak_mb / 1e3:.2f}",
        ]

    return [
        *format_cells((cost.seconds for cost in commands), commands[-1].peak_mb),
        *format_cells(calls, process.peak_mb),
        f"{case.time_codecs(directory):.3g}" if case.time_codecs else "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows whose name has one of these")
    parser.add_argument("--seed", type=int, default=0, help="selects the scenes")
    options = parser.parse_args()
    titles = "Command, cold", "Warm", "GB", "Python, first call", "Second", "GB", "Codecs alone"
    print("| Seconds for |", " | ".join(titles), "|\n" + "| --- " * (len(titles) + 1) + "|")
    with TemporaryDirectory() as name:
        inputs = InputFactory(Path(name), options.seed)
        for title, build_case in CASES.items():
            if any(word in title for word in options.words or [""]):
                row = _measure_case(
                    build_case(inputs), inputs.directory, 1 if title in _RUN_ONCE else 2
                )
                print("|", " | ".join([title, *row]), "|", flush=True)
        usage = min(
            run_process([sys.executable, "-m", "jaxcam", "--help"], inputs.directory) for _ in "123"
        )
        print(f"\n`jaxcam --help` takes {usage.seconds:.2f} s.")


if __name__ == "__main__":
    main()
