"""Compares `optical_flow` with OpenCV's DIS (medium preset), on scenes whose flow is known."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cv2
import jax
import numpy as np

from jaxcam.ops import optical_flow
from jaxcam.profiling.timing import time_interleaved
from jaxcam.synthetic.layers import render_flow_pair

SCENES = 12
# Far from the seeds that the kernel's constants were chosen on.
FIRST_SEED = 9000
INPUTS = [((480, 270), 4), ((480, 270), 16), ((480, 270), 48), ((1280, 720), 32)]


def print_comparison(seconds: float, photos: Sequence[np.ndarray] = ()) -> None:
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)

    def estimate_dis_flow(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return dis.calc(*(cv2.cvtColor(x, cv2.COLOR_RGB2GRAY) for x in (a, b)), None)  # pyrefly: ignore

    print("\n| Size | Motion up to, px | Error, px | DIS's | Scenes won | ms | DIS's |")
    print("| --- " * 7 + "|")
    for (width, height), max_motion_px in INPUTS:
        errors = []
        seeds = range(FIRST_SEED, FIRST_SEED + SCENES)
        pairs = [
            render_flow_pair(seed, height, width, max_motion_px=max_motion_px, photos=photos)
            for seed in seeds
        ]
        for a, b, truth in pairs:
            flows = np.asarray(optical_flow(a, b)), estimate_dis_flow(a, b)
            errors.append([np.linalg.norm(flow - truth, axis=-1).mean() for flow in flows])
        timed_pair = pairs[0][:2]
        calls = {
            "ours": partial(optical_flow, *jax.device_put(timed_pair)),
            "dis": partial(estimate_dis_flow, *timed_pair),
        }
        times = [
            f"{1e3 * timing.median_s:.1f}" for timing in time_interleaved(calls, seconds).values()
        ]
        means = [f"{mean:.2f}" for mean in np.mean(errors, axis=0)]
        win_count = f"{sum(error < dis_error for error, dis_error in errors)} of {SCENES}"
        print(
            "|",
            " | ".join([f"{width}x{height}", str(max_motion_px), *means, win_count, *times]),
            "|",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, help="textures; default: procedural ones")
    images = [cv2.imread(str(path)) for path in parser.parse_args().photos]
    if any(image is None for image in images):
        raise SystemExit("one of the photos could not be decoded as an image")
    print_comparison(1.0, [image[..., ::-1] for image in images if image is not None])


if __name__ == "__main__":
    main()
