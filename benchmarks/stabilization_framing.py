"""The horizon's tilt and bend after `horizon_lock` and `undistort`, on rendered fisheye scenes."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

import jaxcam
from jaxcam.geometry.lenses import Lens
from jaxcam.io.gyro.reading import read_gyro
from jaxcam.io.markdown import format_table
from jaxcam.synthetic.gyro_scene import GyroScene
from jaxcam.synthetic.sines import SineMixture

_FPS, _DURATION_S = 30, 6
_LOG_TIMES_S = np.arange(-0.3, _DURATION_S + 0.3, 0.005)
_LENS = Lens((0.8, 0.8), distortion=(0.05, 0.02, -0.01, 0.0), fisheye=True)
# One standard deviation for each axis, in rad/s and m/s².
_GYRO_BIAS, _GYRO_NOISE, _ACCELEROMETER_NOISE = 0.01, 0.005, 0.3
_BORDER_PX, _MAX_BORDER_DEPTH_PX = 4, 8


class Case(NamedTuple):
    name: str
    rates: np.ndarray
    roll_deg: float
    sway_m: float = 0.0


def generate_cases(seed: int, log_path: Path | None) -> Iterator[Case]:
    def sample_rates(amplitudes_rad: list[float], band_hz: tuple[float, float]) -> np.ndarray:
        mixture = SineMixture.sample_random([seed], np.array(amplitudes_rad), band_hz)
        return mixture.compute_derivative()(_LOG_TIMES_S)

    shake = sample_rates([0.015] * 3, (1.5, 10))
    yield Case("Mounted 12° off level", shake, 12)
    yield Case("Walking, with parallax", shake, -6, sway_m=0.02)
    yield Case("Banking", shake + sample_rates([0.02, 0.1, 0.3], (0.1, 0.5)), 0)
    yield Case("A full roll", shake + np.array([0, 0, 2 * np.pi / _DURATION_S]), 0)
    if log_path:
        log = read_gyro(log_path)
        times_s = log.times_s - log.times_s[0] - 1
        axes = -log.rates.T[[1, 0, 2]]
        yield Case(
            log_path.name, np.stack([np.interp(_LOG_TIMES_S, times_s, x) for x in axes], 1), 8
        )


def measure_horizons(elevations: np.ndarray) -> tuple[float, float]:
    """Returns the largest tilt in degrees, and the largest distance from a line in pixels."""
    tilts_deg, bends_px = [], []
    for frame in elevations:
        # The zero crossings along both axes, as x + iy.
        crossings = []
        for image, along, across in ((frame, 1j, 1), (frame.T, 1, 1j)):
            i, j = np.nonzero(image[:-1] * image[1:] < 0)
            crossings.append(
                along * (i + image[i, j] / (image[i, j] - image[i + 1, j])) + across * j
            )
        if len(points := np.concatenate(crossings)) < min(frame.shape) / 2:
            continue
        points -= points.mean()
        angle = np.angle((points**2).sum()) / 2
        tilts_deg.append(abs(np.degrees(angle)))
        bends_px.append(np.abs((points * np.exp(-1j * angle)).imag).max())
    return max(tilts_deg), max(bends_px)


def measure_case(case: Case, seed: int) -> list[str]:
    rng, times_s = np.random.default_rng(seed), np.arange(_DURATION_S * _FPS) / _FPS
    cutout_count = 4 if case.sway_m else 0
    scene = GyroScene(
        _LOG_TIMES_S, case.rates, seed, lens=_LENS, sway_m=case.sway_m, cutout_count=cutout_count
    )
    up = Rotation.from_euler("xz", [8, case.roll_deg], degrees=True).apply([0, -1, 0])
    rates = rng.normal(case.rates + rng.normal(0, _GYRO_BIAS, 3), _GYRO_NOISE)
    accelerations = rng.normal(scene.simulate_accelerometer(up), _ACCELEROMETER_NOISE)
    # Only green is analyzed. Red is the elevation, and blue marks the source's border.
    frames = scene.render(times_s) / np.float32(255)
    frames[..., 0], frames[..., 2] = scene.compute_elevations(times_s, up), 1
    frames[:, _BORDER_PX:-_BORDER_PX, _BORDER_PX:-_BORDER_PX, 2] = 0
    gyro = np.column_stack([_LOG_TIMES_S + rng.uniform(0, 100), rates, accelerations])
    result = jaxcam.stabilize(frames, _FPS, gyro, horizon_lock=True, undistort=True)
    before, after = measure_horizons(frames[..., 0]), measure_horizons(result[..., 0])
    inner = slice(_MAX_BORDER_DEPTH_PX, -_MAX_BORDER_DEPTH_PX)
    border_count = (result[:, inner, inner, 2] > 0.5).any(axis=(1, 2)).sum()
    figures = before[0], after[0], before[1], after[1]
    return [case.name, *(f"{x:.2f}" for x in figures), str(border_count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--log", type=Path, help="a phone's gyro log, to render one more scene from"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = [measure_case(case, options.seed) for case in generate_cases(options.seed, options.log)]
    header = ["Scene", "Tilt, °", "Locked", "Bend, px", "Undistorted", "Frames with border"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
