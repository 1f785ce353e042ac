"""Finds letterbox and pillarbox bars, so that only the image between them is stabilized."""

# Arrays need neither of these, which import PyAV.
__lazy_modules__ = ["jaxcam.io.video.planes", "jaxcam.stabilization.comparison"]

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Shaped

from jaxcam.io.video.clip import Clip, Frame, PlaneGeometry
from jaxcam.io.video.planes import get_plane_geometry
from jaxcam.stabilization.comparison import Planes, combine_clips

# Relative to white. It is above limited-range black (16/255) plus compression noise.
_MAX_BAR_LEVEL = 24 / 255
_SAMPLES_PER_LINE = 128
# A line belongs to the image once this fraction of it is lit. Subtitles in a bar light less.
_MIN_LIT_FRACTION = 0.5
# The rise of the lit fraction across a bar's edge. A vignette or a dark sky rises gradually.
_MIN_EDGE_STEP = 0.4
_MIN_BAR_PX = 3
_MIN_ACTIVE_FRACTION = 0.25
# A dark clip that shows no bars in this many frames is not read further.
_MAX_UNDECIDED_FRAMES = 150


class ActiveArea(NamedTuple):
    """A rectangle in luma pixels, whose edges inside the frame are at even coordinates."""

    top: int
    left: int
    height: int
    width: int

    @property
    def corner_xy(self) -> tuple[int, int]:
        return self.left, self.top

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    def get_slices(self, geometry: PlaneGeometry) -> tuple[slice, slice]:
        """Returns the rows and columns that it covers in a plane of `geometry`."""
        spacing_x, spacing_y = geometry[0]
        return tuple(  # pyrefly: ignore
            slice(start // spacing, start // spacing - (-length // spacing))
            for start, length, spacing in (
                (self.top, self.height, spacing_y),
                (self.left, self.width, spacing_x),
            )
        )


def find_active_area(
    lumas: Iterable[Shaped[np.ndarray | jax.Array, "*batch h w"]], white: float
) -> ActiveArea | None:
    """Returns the area between bars that are black in all of `lumas`, or None without bars.

    It stops reading at the first frame that rules bars out, which is usually the first of `lumas`.
    """
    row_profile = column_profile = np.zeros(1)
    for index, luma in enumerate(lumas):
        compute = _compute_on_device if isinstance(luma, jax.Array) else _compute_lit_fractions
        rows, columns = jax.device_get(compute(luma, white))
        row_profile, column_profile = (
            np.maximum(row_profile, rows),
            np.maximum(column_profile, columns),
        )
        if all(p[[0, -1]].max() >= _MIN_LIT_FRACTION for p in (row_profile, column_profile)):
            return None
        if index == _MAX_UNDECIDED_FRAMES and not _build_area(row_profile, column_profile):
            return None
    return _build_area(row_profile, column_profile)


def crop_clip(clip: Clip, area: ActiveArea) -> Clip:
    """Returns `clip` with only `area` of each frame."""
    slices = [area.get_slices(geometry) for geometry in get_plane_geometry(clip.format)]

    def read_frames() -> Generator[Frame]:
        with closing(clip.read_frames()) as frames:
            for frame in frames:
                planes = zip(frame.planes, slices, strict=True)
                yield frame._replace(planes=tuple(plane[index] for plane, index in planes))

    video = replace(clip.format, width=area.width, height=area.height)
    return replace(clip, format=video, read_frames=read_frames)


def insert_active_area(source: Clip, active: Clip, area: ActiveArea) -> Clip:
    """Returns `source` with the frames of `active` in `area`. Subtitles in the bars are kept."""
    slices = [area.get_slices(geometry) for geometry in get_plane_geometry(source.format)]

    def combine_planes(planes: Planes, active_planes: Planes) -> Planes:
        results = tuple(plane.copy() for plane in planes)
        for result, plane, index in zip(results, active_planes, slices, strict=True):
            result[index] = plane
        return results

    return combine_clips(source, active, source.format, combine_planes)


def _compute_lit_fractions(luma: np.ndarray | jax.Array, white: float) -> list:
    """Returns the lit fraction of each row, and of each column."""
    luma = luma.reshape(luma.shape[-2:])
    samples = (x[:, :: max(x.shape[1] // _SAMPLES_PER_LINE, 1)] for x in (luma, luma.T))
    return [(x > _MAX_BAR_LEVEL * white).mean(axis=1) for x in samples]


_compute_on_device = jax.jit(_compute_lit_fractions, static_argnums=1)


def _build_area(row_profile: np.ndarray, column_profile: np.ndarray) -> ActiveArea | None:
    (top, bottom), (left, right) = map(_find_active_span, (row_profile, column_profile))
    return ActiveArea(top, left, bottom - top, right - left) if top or left else None


def _find_active_span(profile: Float[np.ndarray, "lines"]) -> tuple[int, int]:
    """Returns the start and stop of the image, from each line's highest lit fraction."""
    line_count = len(profile)
    # Bars along the other axis darken every line equally.
    profile = profile / max(profile.max(), _MIN_ACTIVE_FRACTION)
    sides = profile, profile[::-1]
    widths = [int((side >= _MIN_LIT_FRACTION).argmax()) for side in sides]
    if min(widths) < _MIN_BAR_PX or sum(widths) > (1 - _MIN_ACTIVE_FRACTION) * line_count:
        return 0, line_count
    is_sharp = [
        side[width + 1] - side[width - 2] >= _MIN_EDGE_STEP
        for side, width in zip(sides, widths, strict=True)
    ]
    if not is_sharp[int(np.argmin(widths))]:
        return 0, line_count
    # Where a dark part of the image adjoins one bar, that bar is as wide as the other.
    first, last = widths if all(is_sharp) else [min(widths)] * 2
    return first + first % 2, (line_count - last) // 2 * 2
