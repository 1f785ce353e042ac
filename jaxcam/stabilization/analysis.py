"""Runs the analysis steps on a stream of frames. Only field coefficients return to the host."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import batched, pairwise
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Shaped

from jaxcam.ops.resizing import build_axis_filter
from jaxcam.runtime.executor import Executor
from jaxcam.stabilization import steps
from jaxcam.stabilization.config import CHUNK_FRAMES
from jaxcam.stabilization.grid import CellGrid
from jaxcam.stabilization.gyro.camera import Camera
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.motion import FittedMotion, GyroFlow, create_motion_state

TimedLumas = Iterable[tuple[float, Shaped[np.ndarray | jax.Array, "1 h w"]]]
"""Each frame's time in seconds from the first frame, and its luma padded to the bucket."""
TimedThumbnails = Iterable[tuple[float, steps.Thumbnails]]

# The cost of flow for a thumbnail pixel, relative to resampling a pixel.
_FLOW_COST = 16
_MAX_CLIPS_PER_FIT = 4
_CHUNKS_IN_FLIGHT = 1


class KeyframeMatch(NamedTuple):
    keyframe_s: float
    """The keyframe's time, which identifies it."""
    field: Float[np.ndarray, "terms 2"]
    """The background's displacement from the frame to the keyframe."""


class PairMotion(NamedTuple):
    """One pair's `FittedMotion`, with fields in half-diagonals of the frame."""

    interval_s: float
    velocity: Float[np.ndarray, "terms 2"]
    acceleration: Float[np.ndarray, "terms 2"]
    velocity_support: float
    acceleration_support: float
    match_fraction: float
    time_s: float
    """The time of the pair's first frame."""
    gyro_fields: Float[np.ndarray, "2 terms 2"] | None = None
    """The gyro's displacement to the second frame and back, which the fitted fields exclude."""
    thumbnails: tuple[steps.Thumbnails, steps.Thumbnails] | None = None
    """Those of both frames, on the device."""
    keyframe_match: KeyframeMatch | None = None
    """That of the first frame."""


class MotionChunk(NamedTuple):
    pairs: list[PairMotion]
    """`CHUNK_FRAMES` pairs, or fewer in a clip's last chunk."""
    cells: Float[jax.Array, "1 chunk rows columns 6"]


class _ChunkContext(NamedTuple):
    times_s: Float[np.ndarray, "pairs+1"]
    gyro_flow: GyroFlow | None
    gyro_fields: Sequence[np.ndarray | None]
    thumbnails: Sequence[steps.Thumbnails] = ()


class MotionAnalyzer:
    """Analyzes frames of one `layout` on one `grid`."""

    def __init__(self, executor: Executor, layout: FrameLayout, grid: CellGrid) -> None:
        self.grid, self._executor = grid, executor
        resize_batch_size = executor.compute_batch_size(math.prod(layout.bucket_shape))
        self._resize = executor.bind_step(steps.create_thumbnails, batch_size=resize_batch_size)
        flow_cost = _FLOW_COST * math.prod(grid.thumbnail_shape)
        flow_batch_size = executor.compute_batch_size(flow_cost)
        self.flow_step = executor.bind_step(steps.estimate_flow, batch_size=flow_batch_size)
        fit_batch_size = executor.compute_batch_size(flow_cost, _MAX_CLIPS_PER_FIT)
        self._fit = executor.bind_step(steps.fit_motion, batch_size=fit_batch_size)
        self._filter = executor.upload_arrays(build_thumbnail_filter(layout, grid))

    @property
    def lookahead_frames(self) -> int:
        """The most frames that are read after a pair before its chunk is yielded."""
        fit_frames = (1 + _CHUNKS_IN_FLIGHT) * CHUNK_FRAMES
        return fit_frames + self.flow_step.capacity + self._resize.capacity

    def precompile_motion(self, *, with_gyro: bool) -> None:
        """Starts compiling the steps of `analyze_motion`."""
        thumbnail = jax.ShapeDtypeStruct((1, *self.grid.thumbnail_shape), np.uint8)
        gyro, hint_xy = None, None
        if with_gyro:
            flow_xy = np.zeros((1, CHUNK_FRAMES, 2, *self.grid.shape), np.float32)
            gyro, hint_xy = GyroFlow(flow_xy, np.zeros((1, CHUNK_FRAMES), bool)), flow_xy[:, 0]
        flow = self.flow_step.precompile(thumbnail, thumbnail, hint_xy)
        self._fit.precompile(create_motion_state(*self.grid.shape), [flow] * CHUNK_FRAMES, gyro)

    def create_thumbnails(self, lumas: TimedLumas) -> Generator[tuple[float, steps.Thumbnails]]:
        """Replaces each luma by its thumbnail, on the device."""
        return self._resize.map_items((time_s, (luma, self._filter)) for time_s, luma in lumas)

    def analyze_motion(
        self, thumbnails: TimedThumbnails, camera: Camera | None = None
    ) -> Iterator[MotionChunk]:
        """Yields the motion between consecutive `thumbnails`, relative to that of `camera`."""

        def generate_pairs() -> Iterator[tuple[tuple[_ChunkContext, int], tuple]]:
            for pairs in batched(pairwise(thumbnails), CHUNK_FRAMES):
                times_s, images = zip(pairs[0][0], *(second for _, second in pairs), strict=True)
                context = self._predict_gyro_motion(camera, np.array(times_s))
                context = context._replace(thumbnails=images)
                for index, (first, second) in enumerate(pairwise(images)):
                    hint_xy = context.gyro_flow.flow_xy[:, index] if context.gyro_flow else None
                    yield (context, index), (first, second, hint_xy)

        def generate_chunks() -> Iterator[tuple[_ChunkContext, tuple]]:
            flows = []
            for (context, index), flow in self.flow_step.map_items(generate_pairs()):
                flows.append(flow)
                if index + 2 == len(context.times_s):
                    # Every chunk is padded, so that a clip's length never causes a compilation.
                    yield context, (flows + [flow] * (CHUNK_FRAMES - len(flows)), context.gyro_flow)
                    flows = []

        fits = self._fit.scan_items(create_motion_state(*self.grid.shape), generate_chunks())
        entries = (((context, cells), motion) for context, (motion, cells) in fits)
        for (context, cells), motion in self._fit.read_results(entries, _CHUNKS_IN_FLIGHT):
            yield MotionChunk(self._split_pairs(context, motion), cells)

    def read_motion(
        self, lumas: TimedLumas
    ) -> tuple[list[PairMotion], Float[np.ndarray, "pairs rows columns 6"]]:
        """Analyzes a short clip without a gyro, and copies its cells to the host too."""
        chunks = list(self.analyze_motion(self.create_thumbnails(lumas)))
        pairs = [pair for chunk in chunks for pair in chunk.pairs]
        cells = self._executor.read_arrays([chunk.cells for chunk in chunks])
        return pairs, np.reshape(cells, (-1, *self.grid.shape, 6))[: len(pairs)]

    def _split_pairs(self, context: _ChunkContext, motion: FittedMotion) -> list[PairMotion]:
        coefficients, support, match_fractions = (np.asarray(array)[0] for array in motion)
        coefficients = coefficients * self.grid.pixel_size_xy
        return [
            PairMotion(
                interval_s=end_s - start_s,
                velocity=coefficients[index, 0],
                acceleration=coefficients[index, 1],
                velocity_support=support[index, 0],
                acceleration_support=support[index, 1],
                match_fraction=match_fractions[index],
                time_s=start_s,
                gyro_fields=context.gyro_fields[index],
                thumbnails=(context.thumbnails[index], context.thumbnails[index + 1]),
            )
            for index, (start_s, end_s) in enumerate(pairwise(context.times_s.tolist()))
        ]

    def _predict_gyro_motion(self, camera: Camera | None, times_s: np.ndarray) -> _ChunkContext:
        if camera is None:
            return _ChunkContext(times_s, None, [None] * CHUNK_FRAMES)
        padded_s = np.pad(times_s, (0, CHUNK_FRAMES + 1 - len(times_s)), "edge")
        start_s, end_s = padded_s[:-1], padded_s[1:]
        is_valid = camera.has_samples(start_s, end_s)
        flow = camera.predict_flow(self.grid.centres_xy.reshape(-1, 2), start_s, end_s)
        flow = np.where(is_valid[:, None, None], flow / self.grid.pixel_size_xy, 0)
        flow_xy = flow.mT.reshape(1, CHUNK_FRAMES, 2, *self.grid.shape).astype(np.float32)
        both_ways = camera.predict_field(start_s, end_s), camera.predict_field(end_s, start_s)
        gyro_fields = [
            field if valid else None
            for field, valid in zip(np.stack(both_ways, axis=1), is_valid, strict=True)
        ]
        return _ChunkContext(times_s, GyroFlow(flow_xy, is_valid[None]), gyro_fields)


def build_thumbnail_filter(layout: FrameLayout, grid: CellGrid) -> steps.ThumbnailFilter:
    """Returns the filter from the luma of `layout` to the thumbnails of `grid`, as one row."""
    sizes = (layout.height, layout.width), grid.thumbnail_shape, layout.bucket_shape
    rows, columns = map(build_axis_filter, *sizes)
    levels = np.array([layout.black, layout.white], np.float32)
    return jax.tree.map(lambda x: x[None], steps.ThumbnailFilter(rows, columns, levels))
