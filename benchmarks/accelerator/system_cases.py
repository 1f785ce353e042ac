"""Each system with device-resident arrays, with host arrays, and from file to file."""

import io
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import av
import cv2
import jax
import numpy as np

import jaxcam
from benchmarks.accelerator.case import Calls, Case, build_device_case, compute_relative_error
from jaxcam.cli.main import main
from jaxcam.focus.workloads import build_focus_workload
from jaxcam.interpolation.config import Quality
from jaxcam.io.image_writer import write_image
from jaxcam.io.images import list_images, read_image
from jaxcam.io.video.writer import write_rgb_video
from jaxcam.profiling.workload import Size, Workload
from jaxcam.stabilization.workloads import (
    build_analysis_workload,
    build_network_workload,
    build_rendering_workload,
)
from jaxcam.synthetic.handheld import HandheldScene

# Accelerators round matmuls to TF32, which moves estimated motion by a fraction of a pixel.
_TOLERANCE = 0.02
_FULL_HD, _ALIGNED_SIZE, _TINY_SIZE = (1920, 1080), (640, 360), (128, 64)
_ENCODING = "--preset", "ultrafast", "--crf", "18"
_FPS = 30
_TINY_FRAME_COUNT = 9


def build_flow_cases(tiny: bool) -> Iterator[Case]:
    frames = _render_frames(2, _FULL_HD, tiny)
    workload = Workload(jaxcam.ops.optical_flow, (frames[:1], frames[1:]), 1, "pairs")
    yield build_device_case("optical_flow, 1080p", workload, _TOLERANCE)


def build_interpolation_device_cases(tiny: bool, *, quality: Quality) -> Iterator[Case]:
    frames = _render_frames(5 if quality == "best" else 17, _FULL_HD, tiny)
    function = partial(jaxcam.interpolate, quality=quality)
    workload = Workload(function, (frames[:-1], frames[1:]), len(frames) - 1, "frames")
    yield build_device_case(f"interpolate {quality}, 1080p, device", workload, _TOLERANCE)


def build_interpolation_host_cases(tiny: bool, *, quality: Quality) -> Iterator[Case]:
    call = partial(jaxcam.interpolate, *_render_frames(2, _FULL_HD, tiny), quality=quality)
    yield _build_host_case(f"interpolate {quality}, 1080p, host", call, 1, "frames")


def build_interpolation_file_cases(tiny: bool, *, quality: Quality) -> Iterator[Case]:
    frames, name = _render_frames(60, _FULL_HD, tiny), f"interpolate {quality}, 1080p, file"
    yield _build_video_case(name, ["interpolate", "--quality", quality], frames, 3)


def build_stabilization_device_cases(tiny: bool) -> Iterator[Case]:
    size = Size(*(_TINY_SIZE if tiny else _FULL_HD))
    yield build_device_case(
        "stabilize, analysis, device",
        build_analysis_workload(size=size),
        _TOLERANCE,
        lambda result: result[0].coefficients,
    )
    yield build_device_case("stabilize, network, device", build_network_workload(), _TOLERANCE)
    rendering = build_rendering_workload(2 if tiny else 16, size)
    yield build_device_case("stabilize, 1080p rendering, device", rendering, _TOLERANCE)


def build_stabilization_host_cases(tiny: bool) -> Iterator[Case]:
    frames = _render_frames(60, _FULL_HD, tiny)
    call = partial(jaxcam.stabilize, frames)
    yield _build_host_case("stabilize, 1080p, host", call, len(frames), "frames")


def build_stabilization_file_cases(tiny: bool) -> Iterator[Case]:
    frames = _render_frames(120, _FULL_HD, tiny)
    yield _build_video_case("stabilize, 1080p, file", ["stabilize"], frames, 16)


def build_homography_device_cases(tiny: bool) -> Iterator[Case]:
    frames, model = _render_frames(17, _ALIGNED_SIZE, tiny), jaxcam.load("homography")
    arguments = model.params, frames[:-1] / np.float32(255), frames[1:] / np.float32(255)
    workload = Workload(model.apply, arguments, len(frames) - 1, "pairs")
    yield build_device_case("align, 360p, device", workload, _TOLERANCE, _get_matrix)


def build_homography_host_cases(tiny: bool) -> Iterator[Case]:
    frames = _render_frames(65, _ALIGNED_SIZE, tiny)

    def estimate_matrices() -> np.ndarray:
        return jaxcam.estimate_homography(frames[:-1], frames[1:]).matrix

    yield _build_host_case("align, 360p, host", estimate_matrices, len(frames) - 1, "pairs")


def build_homography_file_cases(tiny: bool) -> Iterator[Case]:
    frames, source = _render_frames(17, _ALIGNED_SIZE, tiny), Path("burst")
    source.mkdir()
    for index, frame in enumerate(frames):
        write_image(source / f"{index}.jpg", frame, force=True)

    def read_images(directory: Path) -> np.ndarray:
        return np.stack([read_image(path) for path in list_images(directory)])

    error = _compare_command_with_cpu(["align", source], "", read_images)
    calls: Calls = {"jaxcam": partial(_run_command, ["align", source, "-o", "output"])}
    yield Case("align, 360p, file", calls, len(frames) - 1, "pairs", {"CPU": error}, _TOLERANCE)


def build_focus_cases(tiny: bool) -> Iterator[Case]:
    workload = build_focus_workload(2 if tiny else 4096)
    yield build_device_case("focus, 10 s logs, device", workload, _TOLERANCE)
    positions = workload.arguments[1]
    call = partial(jaxcam.smooth_lens, positions)
    yield _build_host_case("focus, 10 s logs, host", call, positions.size, "frames")

    log = positions[:60].ravel()
    np.savetxt("lens.csv", log, "%.4f", header="lens_position", comments="")
    read_table = partial(np.loadtxt, delimiter=",", skiprows=1, usecols=-1)
    error = _compare_command_with_cpu(["focus", "lens.csv"], ".csv", read_table)
    calls: Calls = {"jaxcam": partial(_run_command, ["focus", "lens.csv", "-o", "output.csv"])}
    yield Case("focus, 10 min log, file", calls, len(log), "frames", {"CPU": error}, _TOLERANCE)


def _get_matrix(estimate: Any) -> np.ndarray:  # noqa: ANN401
    return estimate.matrix


def _render_frames(count: int, size: tuple[int, int], tiny: bool) -> np.ndarray:
    times_s = np.arange(min(count, _TINY_FRAME_COUNT) if tiny else count) / _FPS
    frames = HandheldScene(seed=0).render(times_s)
    size = _TINY_SIZE if tiny else size
    return np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_CUBIC) for frame in frames])


def _build_host_case(name: str, call: Callable[[], object], item_count: int, unit: str) -> Case:
    with jax.default_device(jax.devices("cpu")[0]):
        expected = call()
    errors = {"CPU": compute_relative_error(call(), expected)}
    return Case(name, {"jaxcam": call}, item_count, unit, errors, _TOLERANCE)


def _build_video_case(
    name: str, command: list[str], frames: np.ndarray, checked_frame_count: int
) -> Case:
    def read_video(path: Path) -> np.ndarray:
        with av.open(path) as container:
            return np.stack([frame.to_ndarray() for frame in container.decode(video=0)])

    write_rgb_video(Path("long.mp4"), frames, fps=_FPS)
    write_rgb_video(Path("short.mp4"), frames[:checked_frame_count], fps=_FPS)
    error = _compare_command_with_cpu([*command, "short.mp4", *_ENCODING], ".mp4", read_video)
    calls: Calls = {
        "jaxcam": partial(_run_command, [*command, "long.mp4", *_ENCODING, "-o", "long_output.mp4"])
    }
    return Case(name, calls, len(frames), "source frames", {"CPU": error}, _TOLERANCE)


def _compare_command_with_cpu(
    arguments: Sequence[str | Path], suffix: str, read_output: Callable[[Path], np.ndarray]
) -> float:
    actual, expected = Path(f"actual{suffix}"), Path(f"expected{suffix}")
    command = [sys.executable, "-m", "jaxcam", *arguments, "-o", expected]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL):
        _run_command([*arguments, "-o", actual])
    return compute_relative_error(read_output(actual), read_output(expected))


def _run_command(arguments: Sequence[str | Path]) -> None:
    """Runs the command in this process, so that its time excludes imports and compilation."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as messages:
        exit_code = main([*map(str, arguments), "--force"])
    if exit_code:
        raise RuntimeError(f"{arguments} exited with {exit_code}: {messages.getvalue()}")
