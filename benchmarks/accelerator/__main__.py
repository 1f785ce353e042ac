"""Checks and times kernels, training steps and whole systems on one accelerator, offline.

Groups of cases compile in parallel processes. They are timed one at a time, after all of those
processes are idle. The exit code is 1 if a result differs from its reference or a group fails.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.accelerator.worker import Group, Settings, run_worker

_KERNELS = {
    "remap": ("remap, float32", "remap, uint8"),
    "remap_cubic": ("remap_cubic, float32",),
    "warp_by_flow": ("warp_by_flow, float32", "warp_by_flow with gradients"),
    "warp_by_homography": ("warp_by_homography, float32",),
    "warp_by_mesh": ("warp_by_mesh, float32",),
    "deform_conv": ("deform_conv", "deform_conv with gradients"),
    "census": ("census_transform", "census_match"),
    "conv3d": ("conv3d", "conv3d with gradients"),
    "lstm": ("lstm",),
}
_INTERFACES = "device", "host", "file"
# In the order of timing. The last need the device memory that the others free on exit.
GROUPS = {
    "kernel_optical_flow": Group("system_cases", "build_flow_cases"),
    **{
        f"interpolation_{quality}_{interface}": Group(
            "system_cases", f"build_interpolation_{interface}_cases", {"quality": quality}
        )
        for quality in ("fast", "best")
        for interface in _INTERFACES
    },
    **{
        f"{system}_{interface}": Group("system_cases", f"build_{system}_{interface}_cases")
        for system in ("stabilization", "homography")
        for interface in _INTERFACES
    },
    "focus_all": Group("system_cases", "build_focus_cases"),
    **{
        f"step_{recipe}": Group("training_cases", "build_recipe_cases", {"recipe": recipe})
        for recipe in ("interpolation_gpu", "homography_paper", "focus")
    },
    **{
        f"kernel_{name}": Group("kernel_cases", "build_kernel_cases", {"names": names})
        for name, names in _KERNELS.items()
    },
    "step_interpolation_paper": Group("training_cases", "build_paper_cases"),
}


def run_groups(
    names: tuple[str, ...], settings: Settings, timeout_s: float
) -> Iterator[dict[str, Any]]:
    """Yields rows. A group fails if it is not compiled, or then not timed, within `timeout_s`."""
    context, connections = multiprocessing.get_context("spawn"), {}
    with ExitStack() as cleanup:
        processes = {}
        for name in names:
            connections[name], child = context.Pipe()
            process = context.Process(target=run_worker, args=(GROUPS[name], settings, child))
            process.start()
            child.close()
            cleanup.callback(process.kill)
            processes[name] = process

        deadline, environments = time.monotonic() + timeout_s, {}
        for name, connection in connections.items():
            with suppress(EOFError):
                if connection.poll(max(deadline - time.monotonic(), 0)):
                    environments[name] = connection.recv()
                    continue
            processes[name].kill()
            yield {"group": name, "passed": False, "failure": "crashed or timed out in compilation"}

        for name, environment in environments.items():
            connection, row = connections[name], {}
            connection.send(True)
            with suppress(EOFError):
                while connection.poll(timeout_s) and (row := connection.recv()):
                    yield {"group": name} | environment | row
            processes[name].kill()
            processes[name].join()
            if row is not None:
                yield {"group": name, "passed": False, "failure": "crashed or timed out in timing"}


def format_row(row: dict[str, Any]) -> str:
    if "failure" in row:
        return f"{row['group']}: FAILED: {row['failure'].splitlines()[-1]}"
    parts = [f"{row['median_ms']:.4g} ms", f"{row['items_per_s']:.4g} {row['unit']}/s"]
    parts += [f"{speedup:.2f}x {peer}" for peer, speedup in row["speedups"].items()]
    for key, label in (("copy_bandwidth", "copy bandwidth"), ("matmul_rate", "matmul rate")):
        if f"{key}_fraction" in row:
            parts.append(f"{row[f'{key}_fraction']:.0%} of {label}")
    if not row["passed"]:
        parts.append(f"MISMATCH {row['errors']}")
    return f"{row['name']}: {', '.join(parts)}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="benchmarks.accelerator", description=__doc__)
    add = parser.add_argument
    add("filters", nargs="*", help=f"substrings of the groups to run: {', '.join(GROUPS)}")
    add("-o", "--output", type=Path, default=Path("accelerator.json"), help="updated per row")
    add(
        "--tiny", action="store_true", help="a smoke test on small inputs, whatever the rows' names"
    )
    add("--seconds", type=float, default=0.3, help="timing duration per implementation and row")
    add("--jobs", type=int, default=2 * (os.cpu_count() or 1), help="concurrent processes")
    add("--timeout", type=float, default=600, help="seconds for a group's compilation")
    add("--trace", action="store_true", help="also record each program's costliest operations")
    options = parser.parse_args()
    names = [name for name in GROUPS if any(part in name for part in options.filters or [""])]
    if not names:
        parser.error(f"no group's name contains any of {options.filters}")

    settings, rows = Settings(options.tiny, options.seconds, options.trace), []
    # The processes share one device, with each other and with PyTorch.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # Workers and their subprocesses run in temporary directories.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    with TemporaryDirectory() as cache_directory:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache_directory)
        for concurrent_names in batched(names, options.jobs):
            for row in run_groups(concurrent_names, settings, options.timeout):
                rows.append(row)
                options.output.write_text(json.dumps(rows, indent=1))
                print(format_row(row), flush=True)
    return int(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
