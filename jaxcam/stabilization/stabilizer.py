"""Computes each frame's warp from a clip's luma, for arrays and files alike."""

# Only a clip with a gyro log needs this module, which imports OpenCV and SciPy.
__lazy_modules__ = ["jaxcam.stabilization.gyro.sync"]

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import jax

from jaxcam.io.gyro.profiles import read_lens_profile
from jaxcam.io.video.clip import Clip, Excerpt
from jaxcam.registry import resolve_model
from jaxcam.runtime.executor import Executor
from jaxcam.stabilization import refinement
from jaxcam.stabilization.analysis import MotionAnalyzer, MotionChunk, TimedLumas, TimedThumbnails
from jaxcam.stabilization.config import DEFAULT_CELL_COUNT
from jaxcam.stabilization.framing import FramedWarp, Framing
from jaxcam.stabilization.grid import CellGrid
from jaxcam.stabilization.gyro.loading import MAX_MISSING_FRAMES, get_frame_time, load_gyro_log
from jaxcam.stabilization.gyro.segments import MIN_SEGMENT_PAIRS, FlowSegment, select_segments
from jaxcam.stabilization.gyro.sync import synchronize_log
from jaxcam.stabilization.keyframes import KeyframeMatcher
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.options import StabilizationOptions
from jaxcam.stabilization.planner import Planner
from jaxcam.stabilization.refinement import RefinedWarp, WarpRefiner
from jaxcam.stabilization.smoothing import SmoothingPolicy
from jaxcam.stabilization.trajectory import is_unmeasured
from jaxcam.stabilization.warp_recorder import WarpRecorder

# Shorter tracking losses, such as flashes and cuts, are interpolated without a message.
_MAX_UNMEASURED_FRAMES = 15
_MAX_UNMEASURED_FRACTION = 0.05

_logger = logging.getLogger(__name__)


class Stabilizer:
    """For one clip of about `frame_count` frames. The constructor starts compiling its steps.

    A gyro log is searched for in and beside `video_path`, unless `options` name or disable one.
    `excerpt` locates the clip in the source, which the log describes.
    """

    def __init__(
        self,
        executor: Executor,
        layout: FrameLayout,
        fps: float,
        frame_count: int,
        options: StabilizationOptions,
        video_path: Path | None = None,
        excerpt: Excerpt | None = None,
    ) -> None:
        self._layout, self._frame_count, self._options = layout, frame_count, options
        model = (
            None if options.weights is False else resolve_model("stabilization", options.weights)
        )
        self._profile = read_lens_profile(Path(options.lens)) if options.lens else None
        profile = self._profile if options.undistort else None
        self._lens, self._excerpt = profile.lens(*layout.display_size) if profile else None, excerpt
        source_frame_count = excerpt.source_frame_count if excerpt else frame_count
        self._gyro_log = load_gyro_log(options, video_path, source_frame_count, fps)
        cell_count = model.config.cells if model else DEFAULT_CELL_COUNT
        self.grid = CellGrid.from_display_size(layout.display_size, cell_count)
        policy = SmoothingPolicy(options.strength, options.tripod)
        self._planner = Planner(self.grid.half_size, fps, options.crop, policy)
        self._executor = executor
        self._analyzer = MotionAnalyzer(executor, layout, self.grid)
        self._refiner = WarpRefiner(executor, self.grid.shape, model, options.dtype)
        self._analyzer.precompile_motion(with_gyro=False)
        self._refiner.precompile_network()

    @property
    def lookahead_frames(self) -> int:
        """The most frames that are read after a frame before its warp is yielded."""
        stages = self._analyzer.lookahead_frames + self._planner.lookahead_frames
        return stages + refinement.LOOKAHEAD_FRAMES + self._framing.lookahead_frames

    @property
    def has_gyro_log(self) -> bool:
        return self._gyro_log is not None

    def calibrate_clip(
        self, read_lumas: Callable[[], TimedLumas], context: Clip | None = None
    ) -> None:
        """Synchronizes the gyro log, if any, and sets the framing. Call it before other methods.

        `read_lumas` reads this clip, or else `context`, a longer excerpt that contains it.
        """
        span_s = self._synchronize_gyro(read_lumas, context) if self._gyro_log else (0.0, 0.0)
        self._framing = Framing(self._layout, self._options, self._planner, self._lens, span_s)
        self._planner = self._framing.planner

    def _synchronize_gyro(
        self, read_lumas: Callable[[], TimedLumas], context: Clip | None
    ) -> tuple[float, float]:
        """Calibrates the log on a few segments. Returns the times of the first and last frames."""
        assert self._gyro_log is not None
        frame_count = context.frame_count if context else self._frame_count
        ranges, segments, end_s = select_segments(frame_count, self._planner.fps), [], 0.0
        if ranges:
            self._analyzer.precompile_motion(with_gyro=True)

        def find_segment(entry: tuple[int, tuple[float, object]]) -> range | None:
            nonlocal end_s
            index, (end_s, _) = entry
            return next((indices for indices in ranges if index in indices), None)

        lumas = self._apply_logged_times(
            read_lumas(), context.excerpt if context else self._excerpt
        )
        for indices, entries in groupby(enumerate(lumas), find_segment):
            if indices:
                pairs, cells = self._analyzer.read_motion(luma for _, luma in entries)
                if len(pairs) >= MIN_SEGMENT_PAIRS:
                    segments.append(FlowSegment.from_motion(pairs, cells, self.grid))
        start_s = self._get_frame_time(self._excerpt, 0, 0.0)
        span_s = start_s, min(end_s, start_s + self._excerpt.duration_s) if self._excerpt else end_s
        camera = synchronize_log(
            self._gyro_log,
            segments,
            self.grid,
            self._layout.display_size,
            span_s,
            self._profile,
            required=self._options.gyro is not None,
            requirement=self._options.camera_requirement,
        )
        self._planner = replace(self._planner, camera=camera)
        self._gyro_log = self._gyro_log if camera else None
        return span_s

    def create_thumbnails(self, lumas: TimedLumas) -> Generator[tuple[float, jax.Array]]:
        """Returns the input of `generate_warps`. It may be iterated in another thread."""
        return self._analyzer.create_thumbnails(self._apply_logged_times(lumas, self._excerpt))

    def generate_warps(
        self, thumbnails: TimedThumbnails, recorder: WarpRecorder | None = None
    ) -> Iterator[FramedWarp]:
        """Yields one warp for each of `thumbnails`, of which there must be at least one."""
        times_s: deque[float] = deque()

        def record_times() -> TimedThumbnails:
            for time_s, thumbnail in thumbnails:
                times_s.append(time_s)
                yield time_s, thumbnail

        refined = self._generate_refined_warps(record_times(), recorder)
        warps = self._framing.attach_views((times_s.popleft(), warp) for warp in refined)
        return recorder.record_warps(warps) if recorder else warps

    def _generate_refined_warps(
        self, thumbnails: TimedThumbnails, recorder: WarpRecorder | None
    ) -> Iterator[RefinedWarp]:
        chunks = self._analyzer.analyze_motion(thumbnails, self._planner.camera)
        chunks = recorder.record_motion(chunks) if recorder else chunks
        if self._options.tripod:
            chunks = KeyframeMatcher(self._executor, self._analyzer).match_chunks(chunks)
        chunks = _report_unmeasured_motion(chunks)
        frame_count = fallback_count = 0
        for warp in self._refiner.generate_warps(
            chunks, self._planner, use_flow=self._options.flow
        ):
            frame_count += 1
            fallback_count += warp.planned.gyro_confidence < 0.5
            yield warp
        if self._gyro_log and fallback_count > MAX_MISSING_FRAMES:
            _logger.warning(
                "%s has gaps or disagrees with the video in %d of %d frames; using flow there",
                *(self._gyro_log.name, fallback_count, frame_count),
            )

    def _apply_logged_times(self, lumas: TimedLumas, excerpt: Excerpt | None) -> TimedLumas:
        for index, (time_s, luma) in enumerate(lumas):
            yield self._get_frame_time(excerpt, index, time_s), luma

    def _get_frame_time(self, excerpt: Excerpt | None, index: int, time_s: float) -> float:
        """Converts a frame's `index` and `time_s` in `excerpt` to its time in the whole source."""
        if excerpt:
            index, time_s = index + excerpt.first_index, time_s + excerpt.start_s
        return get_frame_time(self._gyro_log, index, time_s, self._planner.fps)


def _report_unmeasured_motion(chunks: Iterable[MotionChunk]) -> Iterator[MotionChunk]:
    pair_count = unmeasured_count = 0
    for chunk in chunks:
        pair_count += len(chunk.pairs)
        unmeasured_count += sum(map(is_unmeasured, chunk.pairs))
        yield chunk
    if unmeasured_count > max(_MAX_UNMEASURED_FRAMES, _MAX_UNMEASURED_FRACTION * pair_count):
        _logger.warning(
            "%d of %d frames have too little detail to measure their motion; their shake remains",
            *(unmeasured_count, pair_count + 1),
        )
