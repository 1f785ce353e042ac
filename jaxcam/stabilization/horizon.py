"""Levels the horizon: rolls each frame's view against gravity, and zooms so that the view fits."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, repeat

import numpy as np
from jaxtyping import Float

from jaxcam.geometry import fields
from jaxcam.geometry.rotations import fit_rotation, rotate_vectors
from jaxcam.stabilization.config import CHUNK_FRAMES
from jaxcam.stabilization.gyro.gravity import Gravity
from jaxcam.stabilization.refinement import RefinedWarp
from jaxcam.stabilization.views import View, ViewGeometry

TimedWarp = tuple[float, RefinedWarp]

_NODES_UV = fields.build_quadrature(4)[0]
_NODE_BASIS = fields.evaluate_basis(_NODES_UV)
# The cosine of the pitch. Roll is undefined when the camera points straight up or down.
_HORIZONTAL_RANGE = (0.15, 0.35)
_RECOVERY_S = 0.5
# Flow corrects the gyro's small errors, so a small and fast change of the measured roll is noise.
_ROLL_RADIUS_S, _ROLL_TOLERANCE_RAD = 0.3, math.radians(0.3)
_ZOOM_RADIUS_S = 2.0
_CROP_TOLERANCE = 0.005

_logger = logging.getLogger(__name__)


class HorizonLock:
    """Levels frames at `fps`, whose displayed top is in the direction `image_up_xy`."""

    def __init__(self, gravity: Gravity, image_up_xy: Float[np.ndarray, "2"], fps: float) -> None:
        self._gravity, self._image_up, self._fps = gravity, complex(*image_up_xy), fps
        self._roll_radius = math.ceil(_ROLL_RADIUS_S * fps)
        self._zoom_radius = math.ceil(_ZOOM_RADIUS_S * fps)

    @property
    def lookahead_frames(self) -> int:
        """The most warps that are read after a warp before its view is yielded."""
        return CHUNK_FRAMES + self._roll_radius + 2 * self._zoom_radius

    def sample_camera_rolls(self) -> Float[np.ndarray, "rolls"]:
        """Returns rolls that span the camera's, and zero."""
        rolls_rad, weights = self._compute_rolls(self._gravity.up)
        rolls_rad = np.r_[0, rolls_rad[weights > 0]]
        return np.r_[0, np.linspace(rolls_rad.min(), rolls_rad.max(), 17)]

    def generate_views(
        self, warps: Iterable[TimedWarp], geometry: ViewGeometry, max_crop: float | None
    ) -> Iterator[tuple[TimedWarp, View]]:
        """Yields a level view for each of `warps`. Warns if its crop falls below `max_crop`."""
        rolls = _filter_stream(self._track_roll(warps), self._roll_radius, _denoise_roll)
        limits = (
            (
                (warp, roll),
                min(geometry.compute_max_crop(warp[1].planned.crop, roll), max_crop or 1),
            )
            for warp, roll in rolls
        )
        # A mean of minima over the same radius is smooth, and nowhere above the limit.
        minima = _filter_stream(limits, self._zoom_radius, np.min)
        min_crop = 1.0
        for (warp, roll), crop in _filter_stream(minima, self._zoom_radius, _compute_hann_mean):
            min_crop = min(min_crop, crop)
            yield warp, View(crop, roll)
        if max_crop and min_crop < max_crop - _CROP_TOLERANCE:
            _logger.warning(
                "a level horizon needs a crop of %.2f in part of the clip, below the requested %g",
                *(min_crop, max_crop),
            )

    def _track_roll(self, warps: Iterable[TimedWarp]) -> Iterator[tuple[TimedWarp, float]]:
        """Yields a continuous roll, which holds where it cannot be measured and then recovers."""
        recovery = -math.expm1(-1 / (_RECOVERY_S * self._fps))
        roll = previous_roll = previous_weight = None
        for chunk in batched(warps, CHUNK_FRAMES):
            for warp, measured, weight in zip(chunk, *self._measure_rolls(chunk), strict=True):
                if roll is None or previous_roll is None or previous_weight is None:
                    roll = measured
                else:
                    roll += min(weight, previous_weight) * _wrap_angle(measured - previous_roll)
                    roll += weight * recovery * _wrap_angle(measured - roll)
                previous_roll, previous_weight = measured, weight
                yield warp, roll

    def _measure_rolls(self, warps: Sequence[TimedWarp]) -> tuple[list[float], list[float]]:
        """Returns the roll of gravity in each stabilized frame, and its weight from 0 to 1."""
        camera = self._gravity.camera
        times_s = np.array([time_s for time_s, _ in warps])[:, None]
        crops = np.array([warp.planned.crop for _, warp in warps])
        field_uv = np.stack([warp.planned.field_uv for _, warp in warps])
        view_xy = crops[:, None, None] * _NODES_UV * camera.half_size
        source_xy = view_xy + _NODE_BASIS @ field_uv * camera.half_size
        readout_s = camera.compute_readout_times(source_xy, times_s)
        source_rays = rotate_vectors(
            camera.unproject_points(source_xy, readout_s),
            camera.compute_rotation(times_s, readout_s),
        )
        view_from_camera = fit_rotation(source_rays, camera.lens.unproject_points(view_xy))
        up, is_covered = self._gravity.compute_up_vectors(times_s[:, 0])
        rolls_rad, weights = self._compute_rolls(np.einsum("nij,nj->ni", view_from_camera, up))
        return np.where(weights > 0, rolls_rad, 0).tolist(), (weights * is_covered).tolist()

    def _compute_rolls(self, up: Float[np.ndarray, "count 3"]) -> tuple[np.ndarray, np.ndarray]:
        relative = (up[:, 0] + 1j * up[:, 1]) / self._image_up
        return np.angle(relative), np.interp(np.abs(relative), _HORIZONTAL_RANGE, (0, 1))


def _filter_stream[Context](
    entries: Iterable[tuple[Context, float]], radius: int, reduce: Callable[[np.ndarray], float]
) -> Iterator[tuple[Context, float]]:
    """Replaces each value by `reduce` of the values within `radius`, with edge padding."""
    contexts: deque[Context] = deque()

    def generate_padded_values() -> Iterator[float]:
        value = None
        for index, (context, value) in enumerate(entries):
            contexts.append(context)
            yield from repeat(value, 1 if index else 1 + radius)
        yield from repeat(value, radius) if value is not None else ()

    window: deque[float] = deque(maxlen=2 * radius + 1)
    for value in generate_padded_values():
        window.append(value)
        if len(window) == window.maxlen:
            yield contexts.popleft(), float(reduce(np.array(window)))


def _compute_hann_mean(values: np.ndarray) -> float:
    return float(np.average(values, weights=np.hanning(len(values) + 2)[1:-1]))


def _denoise_roll(rolls_rad: np.ndarray) -> float:
    centre = rolls_rad[len(rolls_rad) // 2]
    change = _compute_hann_mean(rolls_rad) - centre
    return centre + _ROLL_TOLERANCE_RAD * math.tanh(change / _ROLL_TOLERANCE_RAD)


def _wrap_angle(angle_rad: float) -> float:
    return math.remainder(angle_rad, math.tau)
