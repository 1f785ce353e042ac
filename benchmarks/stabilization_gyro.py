"""Jitter with and without the gyro, on a scene with a large subject, rendered from a real log."""

import argparse
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import override

import numpy as np

import jaxcam
from jaxcam.geometry.lenses import Lens
from jaxcam.io.gyro.reading import read_gyro
from jaxcam.stabilization.metrics import measure_motion
from jaxcam.stabilization.path_solver import solve_correction
from jaxcam.stabilization.smoothing import SmoothingPolicy
from jaxcam.synthetic.gyro_scene import GyroScene

SUBJECT_FRACTION = 2 / 3
DROPPED_FRACTION = 0.1


class LastMessageHandler(logging.Handler):
    last = ""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self.last = record.getMessage()


def print_frame_drop_table(times_s: np.ndarray, rates: np.ndarray, fps: float, seed: int) -> None:
    """Smoothing successive poses equals smoothing angular velocity with all intervals equal."""
    angles = np.cumsum(rates * np.gradient(times_s)[:, None], axis=0)
    all_s = np.arange(times_s[0], times_s[-1], 1 / fps)
    kept_s = all_s[np.random.default_rng(seed).random(len(all_s)) > DROPPED_FRACTION]
    print("\n| Smoothing | Frames | Angular acceleration, rad/s^2 |\n| --- | --- | --- |")
    for frames, sample_times_s in (("all", all_s), ("a tenth dropped", kept_s)):
        path = np.stack([np.interp(sample_times_s, times_s, axis) for axis in angles.T], axis=1)
        intervals_s = np.diff(sample_times_s)
        for name, assumed_s in (
            ("angular velocity", intervals_s),
            ("poses", 0 * intervals_s + 1 / fps),
        ):
            virtual = path + solve_correction(
                np.diff(path, axis=0),
                assumed_s,
                SmoothingPolicy().get_camera_constants(intervals_s),
            )
            change = np.diff(np.diff(virtual, axis=0) / intervals_s[:, None], axis=0)
            rms = np.sqrt(
                ((change * 2 / (intervals_s[1:] + intervals_s[:-1])[:, None]) ** 2).sum(1).mean()
            )
            print(f"| {name} | {frames} | {rms:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--fisheye", action="store_true", help="about 150 degrees on the diagonal")
    parser.add_argument("--fps", type=float, default=30)
    parser.add_argument("--start", type=float, default=0.5, help="seconds into the log")
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--readout-ms", type=float, default=16)
    parser.add_argument("--crop", type=float)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    log = read_gyro(options.log)
    times_s = log.times_s - log.times_s[0] - options.start
    lens = Lens.from_straightness(0.75, 0.15) if options.fisheye else Lens((1.37, 1.37))
    # The sensor of a phone that is held sideways.
    rates = -log.rates[:, [1, 0, 2]]
    scene = GyroScene(times_s, rates, options.seed, lens=lens, readout_s=options.readout_ms / 1e3)
    frame_times_s = np.arange(0, options.seconds, 1 / options.fps)
    # The fourth channel is warped like the others but not analyzed. It has only the background.
    background = scene.render(frame_times_s)[..., 1:2]
    frames = np.concatenate(
        [replace(scene, subject_fraction=SUBJECT_FRACTION).render(frame_times_s), background], -1
    )
    offset_s = np.random.default_rng(options.seed).uniform(-3, 3)
    gyro = np.column_stack([times_s + offset_s, log.rates])

    logger, handler = logging.getLogger("jaxcam"), LastMessageHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    before = measure_motion(list(background[..., 0].copy()), options.fps).jitter
    print("| Using | Remaining fraction of the background's jitter |\n| --- | --- |")
    for name, gyro_log, flow in (("flow", None, True), ("gyro", gyro, False), ("both", gyro, True)):
        result = jaxcam.stabilize(frames, options.fps, gyro_log, options.crop, flow=flow)
        after = measure_motion(list(result[..., 3].copy()), options.fps).jitter
        print(f"| {name} | {after / before:.3f} |", flush=True)
    print(f"\n{handler.last}")
    if match := re.search(r"offset (\S+) s", handler.last):
        print(f"The offset error is {1e3 * (float(match[1]) - offset_s):+.1f} ms.")
    print_frame_drop_table(times_s, rates, options.fps, options.seed)


if __name__ == "__main__":
    main()
