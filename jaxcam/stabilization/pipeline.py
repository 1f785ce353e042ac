"""Stabilizes a clip as a stream: a decoder thread, a device thread and the consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from itertools import zip_longest
from typing import IO, Any, NamedTuple

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.video.clip import Clip, Frame, VideoFormat
from jaxcam.io.video.planes import get_bit_depth, get_plane_geometry
from jaxcam.runtime.cancellation import check_cancelled
from jaxcam.runtime.executor import Executor, get_executor
from jaxcam.runtime.prefetch import prefetch_in_thread
from jaxcam.stabilization.layout import FrameLayout
from jaxcam.stabilization.letterbox import (
    ActiveArea,
    crop_clip,
    find_active_area,
    insert_active_area,
)
from jaxcam.stabilization.mesh_rendering import MeshRenderer, create_renderer
from jaxcam.stabilization.options import StabilizationOptions
from jaxcam.stabilization.stabilizer import Stabilizer
from jaxcam.stabilization.warp_recorder import WarpRecorder
from jaxcam.stabilization.warps import Warps

# A clip may buffer the larger of these. The fraction leaves room for many concurrent clips.
_MIN_BUFFER_BYTES = 620e6
_BUFFER_FRACTION_OF_DEVICE = 1 / 40
_DECODER_QUEUE_FRAMES = 16
# A shorter excerpt may have too little motion, so its gyro is calibrated on this much around it.
_MIN_CALIBRATION_S = 6.0


class Shot(NamedTuple):
    """Frames `start` to `stop` (exclusive), and their mean `crop`."""

    start: int
    stop: int
    crop: float


class ClipStabilizer:
    """Stabilizes `source`. `open_range(start_s, end_s)` opens another range of the same video.

    `result` can be read once, which fills `shots`, and `recorder` if there is a `warp_spool`.
    """

    def __init__(
        self,
        source: Clip,
        options: StabilizationOptions,
        open_range: Callable[[float, float], Clip],
        warp_spool: IO[bytes] | None = None,
    ) -> None:
        self._executor, self._options, self._open_range = get_executor(), options, open_range
        layout = get_video_layout(source.format)
        # A lens profile describes the whole frame.
        self._area = area = None if options.lens else _find_clip_area(source, layout)
        self._clip = clip = crop_clip(source, area) if area else source
        self._layout, fps = get_video_layout(clip.format), float(clip.format.rate)
        # An unusable log or lens profile is reported here, before the output is opened.
        self._stabilizer = Stabilizer(
            self._executor,
            self._layout,
            fps,
            clip.frame_count,
            options,
            clip.container_path,
            clip.excerpt,
        )
        self.shots: list[Shot] = []
        self.recorder: WarpRecorder | None = None
        if warp_spool:
            self.recorder = WarpRecorder(self._executor, warp_spool, layout, area, options.size)
        video = clip.format
        if options.size:
            video = _resize_format(video, layout.resize_frame(options.size).size)
        self.result = replace(clip, format=video, read_frames=self._stabilize_frames)
        if area and not options.size:
            self.result = insert_active_area(source, self.result, area)

    def _stabilize_frames(self) -> Generator[Frame]:
        executor, clip, options = self._executor, self._clip, self._options
        layout, stabilizer = self._layout, self._stabilizer
        renderer = create_renderer(executor, layout, stabilizer.grid.shape, options)
        context = self._open_calibration_range() if stabilizer.has_gyro_log else None
        stabilizer.calibrate_clip(
            lambda: _decode_lumas(executor, context or clip, layout, None), context
        )

        # A frame waits on the device until the following seconds are analyzed. If those would take
        # too much memory, a second decoder follows the first instead.
        buffer_bytes = (stabilizer.lookahead_frames + _DECODER_QUEUE_FRAMES) * layout.padded_bytes
        buffer = deque() if buffer_bytes <= _get_buffer_limit(executor) else None
        with ExitStack() as cleanup:
            lumas = cleanup.enter_context(closing(_decode_lumas(executor, clip, layout, buffer)))
            thumbnails = prefetch_in_thread(
                stabilizer.create_thumbnails(lumas),
                _DECODER_QUEUE_FRAMES,
                initial_depth=stabilizer.lookahead_frames,
            )
            warps = stabilizer.generate_warps(cleanup.enter_context(thumbnails), self.recorder)
            frames: Iterator[Frame]
            if buffer is None:
                frames = cleanup.enter_context(prefetch_in_thread(_decode_padded(clip, layout)))
            else:
                frames = iter(buffer.popleft, None)
            entries = (
                ((frame._replace(planes=()), warp), frame.planes, warp)
                for warp, frame in zip(warps, frames, strict=False)
            )
            output = layout.resize_frame(options.size)
            for (frame, warp), planes in renderer.render_frames(entries, to_host=True):
                _append_frame(self.shots, warp.refined.planned.shot, warp.view.crop)
                yield frame._replace(planes=output.crop_planes(planes))

    def _open_calibration_range(self) -> Clip | None:
        """Returns a longer range around a short excerpt, or None if the clip itself suffices."""
        excerpt, rate = self._clip.excerpt, float(self._clip.format.rate)
        if not excerpt or (duration_s := self._clip.frame_count / rate) >= _MIN_CALIBRATION_S:
            return None
        centred_s = excerpt.start_s - (_MIN_CALIBRATION_S - duration_s) / 2
        latest_s = excerpt.source_frame_count / rate - _MIN_CALIBRATION_S
        start_s = max(min(centred_s, latest_s), 0)
        clip = self._open_range(start_s, max(centred_s, start_s) + _MIN_CALIBRATION_S)
        return crop_clip(clip, self._area) if self._area else clip


def apply_warps(source: Clip, warps: Warps) -> Clip:
    """Returns `source` resampled by `warps`, which may come from a copy of another resolution."""
    layout, video = get_video_layout(source.format), source.format
    if (size := warps.scale_output_size(layout.size)) != layout.size:
        video = _resize_format(video, size)
    output = get_video_layout(video)

    def generate_entries(frames: Iterator[Frame], renderer: MeshRenderer) -> Iterator[tuple]:
        for index, frame in zip_longest(range(len(warps)), frames):
            if index is None or frame is None:
                count = "more" if index is None else index
                raise JaxcamError(
                    f"the warps are for {len(warps)} frames, but the video has {count}; "
                    "use the --start and --end with which they were saved"
                )
            meshes = [warps.map_uv(index, uv)[None].astype(np.float32) for uv in renderer.nodes_uv]
            yield frame._replace(planes=()), frame.planes, meshes

    def read_frames() -> Generator[Frame]:
        renderer = MeshRenderer(get_executor(), layout, output, warps.select_supersampling())
        with prefetch_in_thread(_decode_padded(source, layout)) as frames:
            entries = generate_entries(frames, renderer)
            for frame, planes in renderer.render_frames(entries, to_host=True):
                yield frame._replace(planes=output.crop_planes(planes))

    result = replace(source, format=video, read_frames=read_frames)
    area = warps.scale_active_area(size)
    return insert_active_area(source, crop_clip(result, area), area) if area else result


def list_shots(warps: Warps) -> list[Shot]:
    shots: list[Shot] = []
    for shot_index, crop in zip(warps.shots.tolist(), warps.crops.tolist(), strict=True):
        _append_frame(shots, shot_index, crop)
    return shots


def get_video_layout(video: VideoFormat) -> FrameLayout:
    white = 2 ** get_bit_depth(video.pixel_format) - 1
    planes, aspect = tuple(get_plane_geometry(video)), float(video.pixel_aspect)
    layout = FrameLayout(
        video.width, video.height, planes, np.min_scalar_type(white), white, pixel_aspect=aspect
    )
    if matrix := video.side_data.get("DISPLAYMATRIX"):
        # The stored point (p, q) is displayed at (a p + c q, b p + d q).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        right_x, down_x, right_y, down_y = (-1 if x < 0 else 1 for x in (a, b, c, d))
        is_transposed = abs(a) < abs(b)
        axes = ((0, right_y), (down_x, 0)) if is_transposed else ((right_x, 0), (0, down_y))
        return replace(layout, display_axes=axes)
    return layout


def _resize_format(video: VideoFormat, size: tuple[int, int]) -> VideoFormat:
    return replace(video, width=size[0], height=size[1], pixel_aspect=Fraction(1))


def _find_clip_area(clip: Clip, layout: FrameLayout) -> ActiveArea | None:
    def read_lumas() -> Generator[np.ndarray]:
        with closing(clip.read_frames()) as frames:
            for frame in frames:
                check_cancelled()
                yield frame.planes[0]

    with closing(read_lumas()) as lumas:
        return find_active_area(lumas, layout.white)


def _append_frame(shots: list[Shot], shot_index: int, crop: float) -> None:
    if shot_index >= len(shots):
        start = shots[-1].stop if shots else 0
        shots.append(Shot(start, start, crop))
    start, stop, mean_crop = shots[-1]
    shots[-1] = Shot(start, stop + 1, mean_crop + (crop - mean_crop) / (stop + 1 - start))


def _decode_lumas(
    executor: Executor, clip: Clip, layout: FrameLayout, buffer: deque[Frame] | None
) -> Generator[tuple[float, Any]]:
    """Yields each frame's time and luma. With a `buffer`, whole frames are uploaded into it."""
    first_pts = None
    with closing(clip.read_frames()) as frames:
        for frame in frames:
            # Gyro synchronization decodes the whole clip before any result is yielded.
            check_cancelled()
            first_pts = frame.pts if first_pts is None else first_pts
            if buffer is None:
                planes = layout.pad_planes(frame.planes[:1])
            else:
                planes = executor.upload_arrays(layout.pad_planes(frame.planes))
                buffer.append(frame._replace(planes=planes))
            yield float((frame.pts - first_pts) * clip.format.tick_s), planes[0]


def _decode_padded(clip: Clip, layout: FrameLayout) -> Generator[Frame]:
    with closing(clip.read_frames()) as frames:
        yield from (frame._replace(planes=layout.pad_planes(frame.planes)) for frame in frames)


def _get_buffer_limit(executor: Executor) -> float:
    device_bytes = (executor.devices[0].memory_stats() or {}).get("bytes_limit", 0)
    return max(_MIN_BUFFER_BYTES, _BUFFER_FRACTION_OF_DEVICE * device_bytes)
