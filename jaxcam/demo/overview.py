"""Runs every system's demo, and composes their results into one image."""

from pathlib import Path

from jaxcam.demo import focus, homography, interpolation, stabilization
from jaxcam.demo.panels import DemoResult, compose_overview
from jaxcam.io.image_writer import write_image
from jaxcam.io.outputs import check_target
from jaxcam.jobs.workers import run_in_workers

_DEMOS = stabilization, interpolation, homography, focus


def run_all_demos(directory: Path, *, seed: int, force: bool) -> tuple[list[Path], list[str]]:
    """Returns the paths of the written files, and the lines that the demos report."""
    overview_path = directory / "overview.jpg"
    paths = [*(directory / name for demo in _DEMOS for name in demo.FILES), overview_path]
    for path in paths:
        check_target(path, force=force)
    results = [DemoResult({})] * len(_DEMOS)

    def run_demo(index: int) -> None:
        results[index] = _DEMOS[index].run_demo(directory, seed=seed, force=force)

    # One system can be traced while another compiles.
    run_in_workers(len(_DEMOS), run_demo, worker_count=len(_DEMOS))
    write_image(overview_path, compose_overview(results), force=force)
    return paths, [result.summary for result in results if result.summary]
