"""Streams host frames through `steps.warp_frames`, at their own bit depth."""

import math
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxcam.homography.coverage import Rectangle, normalize_sign
from jaxcam.homography.result import Matrix
from jaxcam.homography.steps import PlaneWarp, warp_frames
from jaxcam.homography.working_size import get_padded_shape
from jaxcam.runtime.buckets import get_plane_shapes, pad_to_shape
from jaxcam.runtime.executor import get_executor

Planes = Sequence[np.ndarray]
"""A frame's planes, each [H, W] or [H, W, C], and uint8 or uint16. An image is one plane."""

# What an output pixel counts against the executor's pixel budget.
_CUBIC_COST = 4


class PlaneFormat(NamedTuple):
    subsampling_xy: tuple[int, int] = (1, 1)
    origin_xy: tuple[float, float] = (0, 0)
    """The position of the plane's first sample, in the frame's pixels."""
    fill_value: int = 0
    """For output pixels that the frame does not cover."""
    white_level: int | None = None
    """The default is the maximum of the plane's dtype."""


class FrameWarper:
    """Resamples frames on the `window` of the reference. `formats` describes their planes.

    `is_single_frame` compiles for a batch of one.
    """

    def __init__(
        self, window: Rectangle, formats: Sequence[PlaneFormat], *, is_single_frame: bool = False
    ) -> None:
        self._formats = formats
        self._subsamplings = [plane.subsampling_xy for plane in formats]
        self._windows = [
            Rectangle(*(-(-np.array(window) // np.tile(subsampling, 2))).tolist())
            for subsampling in self._subsamplings
        ]
        padded_hw, executor = get_padded_shape((window.height, window.width)), get_executor()
        self._step = executor.bind_step(
            warp_frames,
            batch_size=executor.compute_batch_size(_CUBIC_COST * math.prod(padded_hw)),
            max_item_count=1 if is_single_frame else None,
            shapes_hw=tuple(get_plane_shapes(*padded_hw, self._subsamplings)),
        )

    def precompile_step(self, planes: Planes) -> None:
        """Starts compiling for frames like `planes`."""
        self._step.precompile(*self._build_item(planes, np.eye(3)))

    def warp_frames[Context](
        self, entries: Iterable[tuple[Context, Planes, Matrix]]
    ) -> Generator[tuple[Context, Planes]]:
        """Warps the planes of each entry by its matrix, which maps the reference to that frame."""

        def build_entry(context: Context, planes: Planes, matrix: Matrix) -> tuple:
            # The reference is only cropped, so that its pixels do not change.
            if np.array_equal(matrix, np.eye(3)) and (cropped := self._crop_planes(planes)):
                return (context, cropped, None), None
            channel_shapes = [plane.shape[2:] for plane in planes]
            return (context, None, channel_shapes), self._build_item(planes, matrix)

        warped = self._step.map_items(build_entry(*entry) for entry in entries)
        for (context, cropped, channel_shapes), results in self._step.read_results(warped):
            yield (
                context,
                cropped
                or [
                    result[0, :height, :width].reshape(height, width, *channel_shape)
                    for result, (_, _, width, height), channel_shape in zip(
                        results, self._windows, channel_shapes, strict=True
                    )
                ],
            )

    def _crop_planes(self, planes: Planes) -> Planes | None:
        """Returns None if the window extends beyond `planes`."""
        x, y, width, height = self._windows[0]
        if y + height > planes[0].shape[0] or x + width > planes[0].shape[1]:
            return None
        return [
            plane[y : y + height, x : x + width]
            for plane, (x, y, width, height) in zip(planes, self._windows, strict=True)
        ]

    def _build_item(self, planes: Planes, matrix: Matrix) -> tuple:
        padded_shapes = get_plane_shapes(*get_padded_shape(planes[0].shape[:2]), self._subsamplings)
        padded = [
            pad_to_shape(np.atleast_3d(plane), *shape_hw)[None]
            for plane, shape_hw in zip(planes, padded_shapes, strict=True)
        ]
        layouts = zip(planes, self._formats, self._windows, strict=True)
        return padded, [_build_plane_warp(matrix, *layout) for layout in layouts]


def _build_plane_warp(
    matrix: Matrix, plane: np.ndarray, plane_format: PlaneFormat, window: Rectangle
) -> PlaneWarp:
    (step_x, step_y), (origin_x, origin_y), fill_value, white_level = plane_format
    frame_from_plane = np.array([[step_x, 0, origin_x], [0, step_y, origin_y], [0, 0, 1]])
    plane_from_output = np.array([[1, 0, window.x], [0, 1, window.y], [0, 0, 1]])
    matrix = np.linalg.solve(frame_from_plane, matrix @ frame_from_plane @ plane_from_output)
    return PlaneWarp(
        np.array([normalize_sign(matrix)], np.float32),
        np.array([plane.shape[:2]], np.float32),
        np.array([fill_value], plane.dtype),
        np.array([white_level or np.iinfo(plane.dtype).max], plane.dtype),
    )
