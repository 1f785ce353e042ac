"""Applies the options `size`, `undistort` and `horizon_lock` to a clip's warps."""

# Only `horizon_lock` needs these, which import SciPy.
__lazy_modules__ = ["jaxcam.stabilization.gyro.gravity", "jaxcam.stabilization.horizon"]

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxcam.geometry.lenses import Lens
from jaxcam.stabilization.gyro.gravity import estimate_gravity
from jaxcam.stabilization.horizon import HorizonLock
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.options import StabilizationOptions
from jaxcam.stabilization.planner import Planner
from jaxcam.stabilization.refinement import RefinedWarp
from jaxcam.stabilization.views import View, ViewGeometry

# Levelling takes its zoom from a requested crop's margin, but leaves this crop's for the shake.
_MAX_LEVELLED_FRAME_CROP = 0.9
# An undistorted view's extent varies with the crop. These bracket the adaptive crop.
_ADAPTIVE_CROPS = 0.8, 1.0


class FramedWarp(NamedTuple):
    """The warp of the frame at `time_s`, and the part of its result that the output shows."""

    time_s: float
    refined: RefinedWarp
    view: View
    geometry: ViewGeometry

    def map_points(self, output_uv: np.ndarray) -> np.ndarray:
        """Returns the uv of `output_uv` in the stabilized frame."""
        return self.geometry.map_points(output_uv, self.view, self.refined.planned.crop)


class Framing:
    """For frames of `layout` during `span_s`, whose profile gives `lens`, if there is one.

    `planner` has the calibrated camera. The attribute of that name has the crop and the extent too.
    """

    def __init__(
        self,
        layout: FrameLayout,
        options: StabilizationOptions,
        planner: Planner,
        lens: Lens | None,
        span_s: tuple[float, float],
    ) -> None:
        self.planner, self._max_crop, self._horizon = planner, options.crop, None
        lens = lens or (planner.camera.lens if planner.camera else None)
        shape = planner.half_size, layout.resize_frame(options.size).display_size
        shape = (*shape, lens if options.undistort else None)
        self._geometry = geometry = ViewGeometry(*shape)
        if not options.changes_view:
            return
        crop, rolls_rad = options.crop, np.zeros(1)
        if options.horizon_lock:
            assert planner.camera is not None
            up_xy = -np.array(layout.display_axes[1])
            gravity = estimate_gravity(planner.camera, span_s, up_xy)
            self._horizon = HorizonLock(gravity, up_xy, planner.fps)
            rolls_rad = self._horizon.sample_camera_rolls()
            if crop:
                required = max(geometry.compute_frame_crop(View(crop, x)) for x in rolls_rad)
                crop = max(min(required, _MAX_LEVELLED_FRAME_CROP), crop)
        extent = geometry.compute_extent([crop] if crop else _ADAPTIVE_CROPS, rolls_rad)
        self.planner = replace(planner, crop=crop, view_extent=extent)
        self._geometry = ViewGeometry(*shape, extent)

    @property
    def lookahead_frames(self) -> int:
        """The most warps that are read after a warp before it is yielded."""
        return self._horizon.lookahead_frames if self._horizon else 0

    def attach_views(self, warps: Iterable[tuple[float, RefinedWarp]]) -> Iterator[FramedWarp]:
        """Takes each frame's time and warp."""
        views = ((entry, View(entry[1].planned.crop)) for entry in warps)
        if self._horizon:
            views = self._horizon.generate_views(warps, self._geometry, self._max_crop)
        return (FramedWarp(*entry, view, self._geometry) for entry, view in views)
