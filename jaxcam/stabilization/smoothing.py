"""The time constants of each part of the correction, from the `strength` and `tripod` options."""

import math
from typing import NamedTuple

import numpy as np

from jaxcam.stabilization.path_solver import TimeConstants

_CAMERA = TimeConstants(velocity_s=0.3, acceleration_s=0.9)
_PERSPECTIVE = TimeConstants(velocity_s=0.0, acceleration_s=0.12)
_HIGH_ORDER = TimeConstants(velocity_s=0.0, acceleration_s=0.1)
# When the crop is chosen, shake is motion above about 1 Hz.
_SHAKE = TimeConstants(velocity_s=0.0, acceleration_s=0.16)

_FADE_S = 2.0
_FADE_FRAMES_RANGE = (8, 480)
_TRIPOD_FADE_FRAMES = 1800
# In window durations. It leaves a thousandth of the lowest frequency.
_TRIPOD_VELOCITY_CONSTANT = 10
# The time over which the view starts to move when it reaches the border.
_TRIPOD_TRANSITION_FRAMES = 6


class SmoothingPolicy(NamedTuple):
    strength: float = 1.0
    """Multiplies the time constants."""
    tripod: bool = False

    @property
    def non_rigid_strength(self) -> float:
        """Limited to 1, because stronger non-rigid corrections would visibly distort the image."""
        return min(self.strength, 1.0)

    def get_camera_constants(self, intervals_s: np.ndarray) -> TimeConstants:
        return self._select_constants(_CAMERA, self.strength, intervals_s)

    def get_shake_constants(self, intervals_s: np.ndarray) -> TimeConstants:
        return self._select_constants(_SHAKE, self.strength, intervals_s)

    def get_perspective_constants(self, intervals_s: np.ndarray) -> TimeConstants:
        return self._select_constants(_PERSPECTIVE, self.non_rigid_strength, intervals_s)

    def get_high_order_constants(self) -> TimeConstants:
        return _scale_constants(_HIGH_ORDER, self.non_rigid_strength)

    def get_fade_frames(self, fps: float) -> int:
        """Returns the length of the cross-fade between the solutions of consecutive windows."""
        if self.tripod:
            return _TRIPOD_FADE_FRAMES
        return round(np.clip(_FADE_S * max(self.strength, 1) * fps, *_FADE_FRAMES_RANGE))

    def _select_constants(
        self, default: TimeConstants, strength: float, intervals_s: np.ndarray
    ) -> TimeConstants:
        if not self.tripod:
            return _scale_constants(default, strength)
        interval_s = float(np.median(intervals_s))
        velocity_s = _TRIPOD_VELOCITY_CONSTANT * len(intervals_s) * interval_s
        transition_s = _TRIPOD_TRANSITION_FRAMES * interval_s
        return TimeConstants(velocity_s, math.sqrt(velocity_s * transition_s))


def _scale_constants(constants: TimeConstants, strength: float) -> TimeConstants:
    return TimeConstants(strength * constants.velocity_s, strength * constants.acceleration_s)
