"""Gyroflow's lens profiles."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

from jaxcam.errors import JaxcamError
from jaxcam.geometry.lenses import Lens
from jaxcam.io import limits
from jaxcam.io.gyro.readout import parse_readout_xy_s
from jaxcam.io.inputs import read_text

_MAX_ASPECT_ERROR = 0.02
# Far above any real value, and safe to square in float32.
_MAX_VALUE = 1e9
_COEFFICIENT_COUNTS = {"opencv_fisheye": 4, "opencv_standard": 12, "pinhole": 0}


class LensProfile(NamedTuple):
    """Lengths are in pixels of a frame of `size`, with pixel centres at integer coordinates."""

    path: Path
    size: tuple[float, float]
    focal_xy: tuple[float, float]
    centre_xy: tuple[float, float]
    distortion: tuple[float, ...]
    fisheye: bool
    readout_xy_s: tuple[float, float] | None
    """The rolling shutter's readout time from left to right, and from top to bottom."""

    def lens(self, width: float, height: float) -> Lens:
        """Returns the lens for frames of this size in square pixels, before any display rotation.

        As in Gyroflow, a profile of the other orientation has its focal lengths and principal
        point swapped, and keeps its distortion coefficients.

        Args:
            width: The frame width. The aspect ratio must be within 2% of the profile's.
            height: The frame height.
        """
        is_transposed = self._is_transposed(width, height)
        frame_width, frame_height = (height, width) if is_transposed else (width, height)
        profile_width, profile_height = self.size
        if (
            abs(frame_width * profile_height / (frame_height * profile_width) - 1)
            > _MAX_ASPECT_ERROR
        ):
            raise JaxcamError(
                f"{self.path} is for the aspect ratio of {profile_width:g}x{profile_height:g}, "
                f"but the frames are {width:g}x{height:g}"
            )
        # A small aspect ratio error comes from padding rows, as in 1088 for 1080, not from scaling.
        half_diagonal = math.hypot(width, height) / 2 * profile_width / frame_width
        (fx, fy), (cx, cy) = self.focal_xy, self.centre_xy
        focal_xy = fx / half_diagonal, fy / half_diagonal
        centre_xy = (
            (cx - (profile_width - 1) / 2) / half_diagonal,
            (cy - (profile_height - 1) / 2) / half_diagonal,
        )
        if is_transposed:
            focal_xy, centre_xy = focal_xy[::-1], centre_xy[::-1]
        return Lens(focal_xy, centre_xy, self.distortion, self.fisheye)

    def get_readout_xy_s(self, width: float, height: float) -> tuple[float, float] | None:
        """Returns the readout for frames of this size, or None if it is unknown.

        Frames of the other orientation were rotated either way, so the direction is unknown.
        """
        is_rolling = any(self.readout_xy_s or ())
        return None if is_rolling and self._is_transposed(width, height) else self.readout_xy_s

    def _is_transposed(self, width: float, height: float) -> bool:
        """Returns whether one of the profile and the frame is portrait and the other landscape."""
        return (width - height) * (self.size[0] - self.size[1]) < 0


def read_lens_profile(path: str | os.PathLike) -> LensProfile:
    """Reads the Gyroflow lens profile at `path`, a JSON file.

    Raises:
        JaxcamError: If a field is missing or invalid, or the distortion model is not supported.
    """
    fields = _ProfileFields(Path(path))
    width, height = (fields.get_number("calib_dimension", side, positive=True) for side in "wh")
    matrix = "fisheye_params", "camera_matrix"
    crop = fields.get_number("crop", positive=True, default=1)
    fx, fy = (fields.get_number(*matrix, axis, axis, positive=True) / crop for axis in (0, 1))
    # Gyroflow ignores the calibrated principal point unless the lens is marked as asymmetrical.
    cx, cy = (width - 1) / 2, (height - 1) / 2
    if fields.get_flag("asymmetrical"):
        cx, cy = (fields.get_number(*matrix, axis, 2) for axis in (0, 1))
    _reject_unsupported_geometry(fields)
    distortion, fisheye = _parse_distortion(fields)
    if fields.get_flag("global_shutter"):
        readout = 0.0, 0.0
    else:
        time_ms = fields.get_number("frame_readout_time", default=0)
        readout = parse_readout_xy_s(
            fields.path, time_ms, fields.get_value("frame_readout_direction")
        )
    size = width, height
    return LensProfile(fields.path, size, (fx, fy), (cx, cy), distortion, fisheye, readout)


class _ProfileFields:
    """A profile's JSON, with errors that name the field."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path, limits.SETTINGS)
        try:
            self._root = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise JaxcamError(f"{path} is not valid JSON: {error}") from error

    def get_value(self, *keys: str | int) -> Any:  # noqa: ANN401
        value = self._root
        for key in keys:
            if isinstance(value, list) and isinstance(key, int):
                value = value[key] if key < len(value) else None
            else:
                value = value.get(key) if isinstance(value, dict) else None
        return value

    def get_number(
        self, *keys: str | int, positive: bool = False, default: float | None = None
    ) -> float:
        value, name = self.get_value(*keys), ".".join(map(str, keys))
        if value is None:
            if default is None:
                raise JaxcamError(f"{self.path} has no {name}; is it a Gyroflow lens profile?")
            return default
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or (positive and number <= 0):
            expected = "a positive number" if positive else "a number"
            raise JaxcamError(f"{self.path}: {name} is {value!r:.40}, not {expected}")
        if abs(number) > _MAX_VALUE or (positive and number < 1 / _MAX_VALUE):
            raise JaxcamError(f"{self.path}: {name} is {number:g}, which is out of range")
        return number

    def get_flag(self, key: str) -> bool:
        if (value := self.get_value(key)) not in (None, True, False):
            raise JaxcamError(f"{self.path}: {key} is {value!r:.40}, not true or false")
        return bool(value)


def _reject_unsupported_geometry(fields: _ProfileFields) -> None:
    if digital_lens := fields.get_value("digital_lens"):
        raise JaxcamError(
            f"{fields.path} has the digital_lens {digital_lens!r:.40}, which is not supported"
        )
    for key in ("input_horizontal_stretch", "input_vertical_stretch"):
        if (stretch := fields.get_number(key, default=1)) not in (0, 1):
            raise JaxcamError(f"{fields.path}: {key} is {stretch:g}, and only 1 is supported")


def _parse_distortion(fields: _ProfileFields) -> tuple[tuple[float, ...], bool]:
    """Returns the distortion coefficients, and whether they are for the fisheye model."""
    model = str(fields.get_value("distortion_model") or "opencv_fisheye")
    if model not in _COEFFICIENT_COUNTS:
        raise JaxcamError(
            f"{fields.path} has the distortion_model {model!r:.40}; "
            f"the supported ones are {', '.join(_COEFFICIENT_COUNTS)}"
        )
    keys, max_count = ("fisheye_params", "distortion_coeffs"), _COEFFICIENT_COUNTS[model]
    coefficients = fields.get_value(*keys)
    if not isinstance(coefficients, list) and max_count:
        raise JaxcamError(f"{fields.path}: {'.'.join(keys)} is {coefficients!r:.40}, not a list")
    count = len(coefficients) if isinstance(coefficients, list) else 0
    values = tuple(fields.get_number(*keys, index) for index in range(count))
    if any(values[max_count:]):
        raise JaxcamError(
            f"{fields.path} has {count} distortion_coeffs, and {model} takes {max_count}"
        )
    # In Gyroflow, all zeros mean no distortion; in OpenCV's fisheye model, equidistant.
    return (values[:max_count], model == "opencv_fisheye") if any(values) else ((), False)
