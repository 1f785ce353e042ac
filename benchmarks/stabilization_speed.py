"""Whole-process time and peak memory of `jaxcam stabilize`, beside vid.stab's two passes."""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.processes import run_ffmpeg, run_stabilize, run_vidstab


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clip", type=Path, help="preferably a 1080p clip of 400 frames or more")
    parser.add_argument("--preset", default="ultrafast", help="of x264, on both sides")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip-long", action="store_true", help="no run at ten times the length")
    options = parser.parse_args()
    source, preset = options.clip.resolve(), options.preset
    encoding = "--codec", "libx264", "--preset", preset, "--crf", "18"

    with TemporaryDirectory() as name:
        directory = Path(name)
        target = directory / "out.mp4"
        cold = run_stabilize(source, target, *encoding)
        # Interleaved, all three run under the same machine load.
        rounds = [
            {
                "transcode alone": run_ffmpeg(
                    source, ["-preset", preset, "-crf", "18", target], directory
                ),
                "vid.stab": run_vidstab(source, target, preset=preset),
                "jaxcam, warm": run_stabilize(source, target, *encoding),
            }
            for _ in range(options.rounds)
        ]
        costs = {name: [round_costs[name] for round_costs in rounds] for name in rounds[0]}
        costs["jaxcam, cold"] = [cold]
        if not options.skip_long:
            run_ffmpeg(source, ["-c", "copy", "long.mkv"], directory, loops=9)
            costs["jaxcam, 10x as long"] = [
                run_stabilize(directory / "long.mkv", target, *encoding)
            ]

    seconds = {name: median(cost.seconds for cost in runs) for name, runs in costs.items()}
    print("| Run | Seconds, median | Range | Peak MB |\n| --- | --- | --- | --- |")
    for name, runs in costs.items():
        spread = f"{min(runs).seconds:.1f} to {max(runs).seconds:.1f}"
        peak_mb = median(cost.peak_mb for cost in runs)
        print(f"| {name} | {seconds[name]:.1f} | {spread} | {peak_mb:.0f} |")
    print(f"\njaxcam is {seconds['vid.stab'] / seconds['jaxcam, warm']:.2f}x as fast as vid.stab")


if __name__ == "__main__":
    main()
