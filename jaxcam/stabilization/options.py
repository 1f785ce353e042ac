"""The options that the array function and the video function share."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from jaxcam.config import check_network_dtype
from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.registry import Model

Gyro = str | os.PathLike[str] | np.ndarray | Literal[False] | None
Weights = str | Path | Model | Literal[False] | None

_MIN_CROP = 0.25
_MAX_STRENGTH = 4.0
_SIDE_RANGE = (16, 16384)


@dataclass(frozen=True, eq=False)
class StabilizationOptions:
    """See `jaxcam.stabilize`. The constructor raises JaxcamError for a value out of range."""

    crop: float | None = None
    gyro: Gyro = None
    lens: str | os.PathLike[str] | None = None
    strength: float = 1.0
    tripod: bool = False
    flow: bool = True
    weights: Weights = None
    dtype: str = "float32"
    horizon_lock: bool = False
    undistort: bool = False
    size: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.crop is not None and not _MIN_CROP <= self.crop <= 1:
            raise JaxcamError(
                f"crop is the fraction of the view that is kept, from {_MIN_CROP} to 1; "
                f"got {self.crop:g}"
            )
        if not 0 <= self.strength <= _MAX_STRENGTH:
            raise JaxcamError(
                f"strength must be from 0 to {_MAX_STRENGTH:g}, got {self.strength:g}"
            )
        check_network_dtype(self.dtype)
        if self.size is not None:
            _check_size(self.size)

    @property
    def changes_view(self) -> bool:
        """Whether the output is another view than the stabilized frame itself."""
        return self.horizon_lock or self.undistort or self.size is not None

    @property
    def camera_requirement(self) -> str | None:
        """What fails without a calibrated gyro, as the end of a message. None if flow suffices."""
        if self.horizon_lock:
            return "the horizon cannot be locked"
        if self.undistort and not self.lens:
            return "the lens cannot be estimated; undistorting needs a lens profile (--lens)"
        return None


def _check_size(size: tuple[int, int]) -> None:
    sides, (low, high) = np.asarray(size), _SIDE_RANGE
    if (
        sides.shape != (2,)
        or sides.dtype.kind not in "iu"
        or sides.min() < low
        or sides.max() > high
    ):
        raise JaxcamError(f"size must be a width and a height from {low} to {high}, got {size!r}")
    if sides.prod() > limits.FRAME.maximum:
        raise JaxcamError(f"size {size!r} is over {limits.FRAME}")
