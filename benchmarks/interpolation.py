"""Compares frame rate doubling with ffmpeg's minterpolate, in process time and PSNR.

Every other frame of the clip is held out, and each tool is scored on reconstructing those.
"""

import argparse
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import av
import cv2
import numpy as np

from benchmarks.processes import ProcessCost, run_ffmpeg, run_jaxcam

ENCODING = "-preset", "ultrafast", "-crf", "12"


def compute_held_out_psnr(reference: Path, result: Path, count: int) -> float:
    with av.open(str(reference)) as targets, av.open(str(result)) as outputs:
        pairs = zip(targets.decode(video=0), outputs.decode(video=0), strict=False)
        images = (
            [x.to_ndarray(format="rgb24") for x in pair] for pair in islice(pairs, 1, 2 * count, 2)
        )
        return float(np.mean([cv2.PSNR(target, output) for target, output in images]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path)
    parser.add_argument("--height", type=int, default=720)
    parser.add_argument("--frames", type=int, default=160, help="frames to read from the clip")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--quality", nargs="+", default=["fast", "best"])
    options = parser.parse_args()

    with TemporaryDirectory() as name:
        directory = Path(name)
        reference, half, result = (
            directory / f"{stem}.mp4" for stem in ("reference", "half", "result")
        )
        scale = f"scale=-2:{options.height},setpts=N/30/TB"
        lossless = "-an", "-qp", "0", "-preset", "ultrafast", "-pix_fmt", "yuv420p"
        run_ffmpeg(
            options.clip.resolve(),
            ["-vf", scale, "-frames:v", str(options.frames), *lossless, reference],
            directory,
        )
        run_ffmpeg(reference, ["-vf", "framestep=2", *ENCODING, half], directory)

        def run_jaxcam_quality(quality: str) -> ProcessCost:
            settings = "--quality", quality, "--preset", ENCODING[1], "--crf", ENCODING[3]
            return run_jaxcam(["interpolate", half, "-o", result, *settings], directory)

        def run_tool(tool: str) -> ProcessCost:
            if tool in options.quality:
                return run_jaxcam_quality(tool)
            return run_ffmpeg(half, ["-vf", "minterpolate=fps=30", *ENCODING, result], directory)

        tools = ["minterpolate", *options.quality]
        cold = {
            quality: f"{run_jaxcam_quality(quality).seconds:.1f}" for quality in options.quality
        }
        costs, scores = {tool: [] for tool in tools}, {}
        for _ in range(options.rounds):
            for tool in tools:
                costs[tool].append(run_tool(tool))
                # minterpolate omits the last frames.
                scores[tool] = compute_held_out_psnr(reference, result, options.frames // 2 - 3)

    seconds = {tool: median(cost.seconds for cost in costs[tool]) for tool in tools}
    print("| Tool | Seconds | Speed-up | PSNR, dB | Cold | Peak memory |\n" + "| --- " * 6 + "|")
    for tool in tools:
        print(
            f"| {tool} | {seconds[tool]:.1f} | {seconds[tools[0]] / seconds[tool]:.2f} | "
            f"{scores[tool]:.2f} | {cold.get(tool, '')} | {costs[tool][-1].peak_mb / 1e3:.2f} GB |"
        )


if __name__ == "__main__":
    main()
