"""The alignment part of `jaxcam demo`."""

from pathlib import Path

import numpy as np

from jaxcam.demo.panels import DemoResult, stack_side_by_side
from jaxcam.homography.inference import estimate_homography
from jaxcam.homography.visualization import draw_mask, draw_overlay
from jaxcam.io.image_writer import write_image
from jaxcam.synthetic.planes import plane_pair

FILES = ("alignment.png",)


def run_demo(output_directory: Path, *, seed: int, force: bool) -> DemoResult:
    """Draws two views with a large moving foreground: unaligned, aligned, and the plane's mask."""
    a, b, *_ = plane_pair(np.random.default_rng(seed), 360, 640, "large foreground")
    alignment = estimate_homography(a, b)
    panels = {
        "as shot": draw_overlay(a, b, np.eye(3)),
        "aligned": draw_overlay(a, b, alignment.matrix),
        "red: off the plane": draw_mask(a, alignment.mask),
    }
    image = stack_side_by_side({name: panel[None] for name, panel in panels.items()})[0]
    write_image(output_directory / FILES[0], image, force=force)
    return DemoResult({"two views": panels["as shot"], "background aligned": panels["aligned"]})
