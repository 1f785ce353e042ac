"""Times each kernel against other libraries' implementations. Above 1, jaxcam is faster."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

# JAX would take three quarters of a GPU's memory, which PyTorch has to share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import cv2
import jax
import numpy as np
import torch

from benchmarks import flow, peers
from benchmarks.accelerator.case import compute_relative_error
from benchmarks.peers import Peer
from jaxcam.profiling import kernels
from jaxcam.profiling.roofline import measure_copy_bandwidth
from jaxcam.profiling.timing import time_interleaved
from jaxcam.profiling.workload import Size, Workload, add_gradients

COLUMNS = ("PyTorch", "torch.compile", "OpenCV", "XLA's own")
ON_GPU = peers.DEVICE == "cuda"
# The maximum relative RMS error. A GPU's matmuls round to TF32, and integer pixels are rounded.
TOLERANCE = 3e-3 if ON_GPU else 1e-3


class Case(NamedTuple):
    name: str
    workload: Workload
    peers: dict[str, Peer]
    compared: Callable[[Any], Any] = lambda result: result


def build_warp_cases(is_selected: Callable[[str], bool], batch: int, size: Size) -> Iterator[Case]:
    for name, points in [
        ("remap", lambda _, xy: xy),
        ("remap_cubic", lambda _, xy: xy),
        ("warp_by_flow", peers.compute_flow_points),
        ("warp_by_homography", peers.compute_homography_points),
        ("warp_by_mesh", peers.compute_mesh_points),
    ]:
        dtypes = ("float32", "uint8", "uint16") if name == "remap" else ("float32", "uint8")
        for dtype in (dtype for dtype in dtypes if is_selected(f"{name}, {dtype}")):
            workload = kernels.WORKLOADS[name](batch, size, dtype)
            images, xy = workload.arguments[0], points(*workload.arguments)
            cubic = name == "remap_cubic"
            case_peers = {
                "OpenCV": peers.build_opencv_remap(
                    images, xy, cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR
                )
            }
            if name == "warp_by_homography":
                case_peers["OpenCV"] = peers.build_opencv_homography(*workload.arguments)
            if dtype == "float32":
                case_peers["PyTorch"] = peers.build_grid_sample(
                    images, xy, "bicubic" if cubic else "bilinear"
                )
            yield Case(f"{name}, {dtype}", workload, case_peers)
    if is_selected(name := "warp_by_flow with gradients"):
        workload = kernels.build_warp_by_flow_workload(batch, size)
        images, flows = workload.arguments[0], _shift_off_integers(workload.arguments[1])
        reference = peers.add_gradients(
            peers.build_grid_sample(images, peers.compute_flow_points(images, flows))
        )
        workload = add_gradients(workload._replace(arguments=(images, flows)))
        yield Case(name, workload, {"PyTorch": reference})


def build_deformable_cases(
    is_selected: Callable[[str], bool], batch: int, size: Size
) -> Iterator[Case]:
    names = "deform_conv", "deform_conv with gradients"
    if not any(map(is_selected, names)):
        return
    workload = kernels.build_deform_conv_workload(batch, size)
    x, offsets, *rest = workload.arguments
    workload = workload._replace(arguments=(x, _shift_off_integers(offsets), *rest))
    if is_selected(names[0]):
        yield Case(names[0], workload, {"PyTorch": peers.build_deform_conv(*workload.arguments)})
    if is_selected(names[1]):
        reference = peers.add_gradients(peers.build_deform_conv(*workload.arguments))
        yield Case(names[1], add_gradients(workload), {"PyTorch": reference})


def _shift_off_integers(offsets: np.ndarray) -> np.ndarray:
    """The bilinear gradient is discontinuous at integers, where rounding would pick its side."""
    return (np.floor(64 * offsets) + 0.5) / 64


def build_census_cases(
    is_selected: Callable[[str], bool], batch: int, size: Size
) -> Iterator[Case]:
    if is_selected(name := "census_transform"):
        workload = kernels.build_census_transform_workload(batch, size)
        yield Case(name, workload, {"PyTorch": peers.build_census_transform(*workload.arguments)})
    if is_selected(name := "census_match"):
        workload = kernels.build_census_match_workload(batch, size)
        case_peers = {"PyTorch": peers.build_census_match(*workload.arguments)}
        yield Case(name, workload, case_peers, lambda match: match.distance)


def build_convolution_cases(
    is_selected: Callable[[str], bool], batch: int, size: Size
) -> Iterator[Case]:
    for label, stride, dilation in [("", 1, 1), (", stride 2", 2, 1), (", dilation 2", 1, 2)]:
        if not is_selected(name := f"conv3d{label}"):
            continue
        workload, padding = kernels.build_conv3d_workload(batch, size), ((dilation, dilation),) * 3
        window = {"strides": (1, stride, stride), "dilation": dilation, "padding": padding}
        case_peers = {
            "PyTorch": peers.build_conv3d(*workload.arguments, stride=stride, dilation=dilation),
            "XLA's own": peers.build_xla_conv3d(
                *workload.arguments, stride=stride, dilation=dilation
            ),
        }
        yield Case(
            name, workload._replace(function=partial(workload.function, **window)), case_peers
        )
    if is_selected(name := "conv3d with gradients"):
        workload = kernels.build_conv3d_workload(batch, size)
        reference = peers.add_gradients(peers.build_conv3d(*workload.arguments))
        yield Case(name, add_gradients(workload), {"PyTorch": reference})


def build_recurrent_cases(is_selected: Callable[[str], bool], batch: int) -> Iterator[Case]:
    if is_selected("lstm"):
        workload = kernels.build_lstm_workload(batch)
        yield Case("lstm", workload, {"PyTorch": peers.build_lstm(*workload.arguments)})


def build_cases(
    is_selected: Callable[[str], bool], sizes: Sequence[int] = (0, 1)
) -> Iterator[tuple[str, Case]]:
    """Yields the selected cases, with their sizes: 0 is the small input and 1 the large."""
    # On a GPU, launch overhead would dominate at the CPU's large size.
    scale = 16 if ON_GPU else 1
    groups: list[tuple[Callable[..., Iterator[Case]], list[tuple]]] = [
        (build_warp_cases, [(1, Size(448, 256)), (scale, Size(1920, 1080))]),
        (build_deformable_cases, [(1, Size(56, 32)), (2 * scale, Size(224, 128))]),
        (build_census_cases, [(1, Size(64, 64)), (4 * scale, Size(448, 256))]),
        (build_convolution_cases, [(4, Size(32, 18)), (4 * scale, Size(112, 64))]),
        (build_recurrent_cases, [(1,), (4096 * scale,)]),
    ]
    for group, inputs in groups:
        for size in sizes:
            for case in group(is_selected, *inputs[size]):
                yield " x ".join(map(str, inputs[size])), case


def configure_torch() -> None:
    if ON_GPU and not torch.cuda.is_available():
        raise RuntimeError("JAX has a GPU but PyTorch does not, so they cannot be compared")
    # JAX uses TF32 and picks its convolutions by timing them, so PyTorch may too.
    torch.set_float32_matmul_precision("high" if ON_GPU else "highest")
    torch.backends.cudnn.benchmark = True


def compile_torch_peer(case: Case) -> dict[str, Peer]:
    """Returns the case's PyTorch peer under `torch.compile`, or no entry if that fails."""
    eager = case.peers["PyTorch"]
    compiled = eager._replace(function=torch.compile(eager.function, dynamic=False))
    try:
        peers.as_call(compiled)()
    except RuntimeError as error:
        print(f"{case.name}: torch.compile failed: {error!s:.200}", file=sys.stderr)
        return {}
    return {"torch.compile": compiled}


def check_agreement(case: Case, name: str, actual: object, reference: object) -> None:
    if not compute_relative_error(case.compared(actual), reference) <= TOLERANCE:
        raise SystemExit(f"{case.name}: the result differs from {name}'s, so nothing was timed")


def measure_case(case: Case, seconds: float, include_compiled: bool) -> list[str]:
    arguments = jax.device_put(case.workload.arguments)
    call = partial(jax.jit(case.workload.function), *arguments)
    calls: dict[str, Callable[[], Any]] = {"jaxcam": call}
    result, case_peers = call(), dict(case.peers)
    if include_compiled and "PyTorch" in case_peers:
        torch.compiler.reset()
        case_peers |= compile_torch_peer(case)
    for name, peer in case_peers.items():
        calls[name] = peers.as_call(peer)
        check_agreement(case, name, result, peer.convert_result(peers.to_numpy(calls[name]())))

    times = {name: timing.median_s for name, timing in time_interleaved(calls, seconds).items()}
    traffic_bytes = sum(array.nbytes for array in jax.tree.leaves((arguments, result)))
    bandwidth_fraction = (
        traffic_bytes / times["jaxcam"] / measure_copy_bandwidth(traffic_bytes, jax.devices()[0])
    )
    ratios = [f"{times[name] / times['jaxcam']:.2f}" if name in times else "" for name in COLUMNS]
    return [f"{1e3 * times['jaxcam']:.3g}", *ratios, f"{bandwidth_fraction:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="run only kernels whose name contains one of these"
    )
    parser.add_argument(
        "--seconds", type=float, default=0.5, help="how long to time each implementation"
    )
    parser.add_argument(
        "--eager", action="store_true", help="skip torch.compile, which compiles slowly"
    )
    options = parser.parse_args()

    def is_selected(name: str) -> bool:
        return any(part in name for part in options.names or [""])

    configure_torch()
    versions = f"jax {jax.__version__}, torch {torch.__version__}, OpenCV {cv2.__version__}"
    print(f"{jax.devices()[0].device_kind}; {versions}\n")
    header = "Kernel", "Batch x size", "jaxcam, ms", *COLUMNS, "Of copy bandwidth"
    print("|", " | ".join(header), "|\n" + "| --- " * len(header) + "|")
    for size, case in build_cases(is_selected):
        row = case.name, size, *measure_case(case, options.seconds, not options.eager)
        print("|", " | ".join(row), "|", flush=True)
    if is_selected("optical_flow"):
        flow.print_comparison(options.seconds)


if __name__ == "__main__":
    main()
