"""Runs jaxcam and vid.stab as whole processes. vid.stab needs an ffmpeg built with it."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

Arguments = Sequence[str | Path]


class ProcessCost(NamedTuple):
    seconds: float
    peak_mb: float


def run_process(command: Arguments, directory: Path, **environment: str) -> ProcessCost:
    """Uses a small wrapper process, since a child's peak memory starts at that of its parent."""
    wrapper = [sys.executable, "-I", __file__, *command]
    completed = subprocess.run(
        wrapper, cwd=directory, env=os.environ | environment, stdout=subprocess.PIPE
    )
    if completed.returncode:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")
    return ProcessCost(*map(float, completed.stdout.split()))


def _measure_child(command: Arguments) -> ProcessCost:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * bytes_per_unit
    return ProcessCost(time.perf_counter() - start, peak / 1e6)


def run_ffmpeg(
    source: Path, arguments: Arguments, directory: Path, *, loops: int = 0
) -> ProcessCost:
    input_arguments = ["-stream_loop", str(loops), "-i", source, "-fps_mode", "passthrough"]
    return run_process(
        ["ffmpeg", "-nostdin", "-y", "-v", "fatal", *input_arguments, *arguments], directory
    )


def run_vidstab(source: Path, target: Path, *, preset: str, shakiness: int = 5) -> ProcessCost:
    """Both passes. The default shakiness is vid.stab's own."""
    detect = ["-vf", f"vidstabdetect=shakiness={shakiness}:result=v.trf", "-f", "null", "-"]
    transform = ["-vf", "vidstabtransform=input=v.trf", "-preset", preset, "-crf", "18", target]
    first, second = (
        run_ffmpeg(source, arguments, target.parent) for arguments in (detect, transform)
    )
    return ProcessCost(first.seconds + second.seconds, max(first.peak_mb, second.peak_mb))


def run_jaxcam(arguments: Arguments, directory: Path) -> ProcessCost:
    """The compilation cache is in `directory`, so the first run there is cold."""
    command = [sys.executable, "-m", "jaxcam", *arguments, "--force"]
    return run_process(command, directory, JAX_COMPILATION_CACHE_DIR=str(directory / "cache"))


def run_stabilize(source: Path, target: Path, *options: str) -> ProcessCost:
    return run_jaxcam(["stabilize", source, "-o", target, *options], target.parent)


if __name__ == "__main__":
    print(*_measure_child(sys.argv[1:]))
