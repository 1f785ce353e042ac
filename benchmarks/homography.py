"""Times the alignment of 640x360 pairs, beside OpenCV's SIFT and MAGSAC, in one process.

`jaxcam eval homography` reports the errors.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import numpy as np

import jaxcam
from jaxcam.homography.features import match_images
from jaxcam.homography.greyscale import convert_to_grey
from jaxcam.io.markdown import format_table
from jaxcam.synthetic.planes import CATEGORIES, plane_pair


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    pairs = [
        plane_pair(rng, 360, 640, CATEGORIES[i % len(CATEGORIES)])[:2] for i in range(options.pairs)
    ]
    batch = [np.stack(side) for side in zip(*pairs, strict=True)]
    methods: dict[str, Callable[[], object]] = {
        "SIFT + MAGSAC": lambda: [match_images(*map(convert_to_grey, pair)) for pair in pairs],
        "One pair a call": lambda: [jaxcam.estimate_homography(a, b) for a, b in pairs],
        "All in one call": lambda: jaxcam.estimate_homography(batch[0], batch[1]),
    }
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    # The first round compiles.
    for _ in range(1 + options.rounds):
        for name, run_method in methods.items():
            start = time.perf_counter()
            run_method()
            seconds[name].append((time.perf_counter() - start) / len(pairs))
    medians = {name: median(times[1:]) for name, times in seconds.items()}
    baseline = medians["SIFT + MAGSAC"]
    rows = [
        [name, f"{1e3 * s:.1f}", f"{1 / s:.1f}", f"{baseline / s:.1f}"]
        for name, s in medians.items()
    ]
    print(format_table(["Tool", "ms a pair", "Pairs a second", "Speed-up"], rows))


if __name__ == "__main__":
    main()
