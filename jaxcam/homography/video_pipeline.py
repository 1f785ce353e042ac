"""Aligns the frames of a video to one of them, in the same two passes as `pipeline`."""

import logging
from collections.abc import Generator, Iterable
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from av.video.reformatter import ColorRange

from jaxcam.errors import JaxcamError
from jaxcam.homography.coverage import Rectangle
from jaxcam.homography.host_threads import map_images
from jaxcam.homography.output_paths import (
    MATRICES_FILE_NAME,
    VISUALIZATION_DIRECTORY_NAME,
    check_directories,
    check_targets,
    get_visualization_paths,
)
from jaxcam.homography.pipeline import OutputOptions, PairEstimator, estimate_views
from jaxcam.homography.reports import Report, View
from jaxcam.io.progress import create_progress_bar
from jaxcam.io.video.clip import Clip, Frame, ReadOptions, VideoFormat
from jaxcam.io.video.encoders import Encoding
from jaxcam.io.video.planes import (
    convert_to_rgb,
    get_bit_depth,
    get_plane_geometry,
    get_subsampling_xy,
)
from jaxcam.io.video.projection import check_flat
from jaxcam.io.video.reader import open_clip
from jaxcam.io.video.writer import check_encoding, check_video_target, open_writer
from jaxcam.runtime.prefetch import prefetch_in_thread

if TYPE_CHECKING:
    from jaxcam.homography.warping import FrameWarper

_logger = logging.getLogger(__name__)


def run_video_pipeline(
    source: Path,
    estimate_pairs: PairEstimator,
    output: OutputOptions,
    *,
    reference_index: int = 0,
    encoding: Encoding | None = None,
    read_options: ReadOptions | None = None,
) -> Report:
    """Aligns every frame of `source` in the range of `read_options` to one of them.

    `reference_index` counts from the start of that range. Matrices and the crop refer to the frames
    as stored, before any rotation tag is applied.
    """
    if output.visualize and not output.directory:
        raise JaxcamError("-o must be a directory (output_directory) for a video's --pictures")
    if reference_index < 0:
        raise JaxcamError(f"reference must be a frame index from 0, got {reference_index}")
    clip = open_clip(source, options=read_options)
    encoding, directory = encoding or Encoding(), output.directory
    start_s = clip.excerpt.start_s if clip.excerpt else 0.0
    video, shape_hw = clip.format, (clip.format.height, clip.format.width)

    def list_visualization_paths(index: int) -> list[Path]:
        if not (directory and output.visualize) or index == reference_index:
            return []
        return get_visualization_paths(directory / VISUALIZATION_DIRECTORY_NAME, f"{index:06}")

    paths = [path for index in range(clip.frame_count) for path in list_visualization_paths(index)]
    paths += [directory / MATRICES_FILE_NAME] if directory else []
    if output.file:
        check_flat(source, video, "alignment")
        check_encoding(output.file, video, encoding)
        check_video_target(output.file, force=output.force, inputs=clip.source_paths)
        check_directories([output.file])
    check_targets(paths, force=output.force, inputs=[source])

    with closing(clip.read_frames()) as frames:
        reference = next(islice(frames, min(reference_index, 2**31), None), None)
    if reference is None:
        raise JaxcamError(
            f"{source} has no frame {reference_index}: it has {clip.frame_count}, indexed from 0"
        )
    if output.file:
        warper = _create_video_warper(Rectangle(0, 0, video.width, video.height), video)
        warper.precompile_step(reference.planes)

    def convert_frame(frame: Frame) -> tuple[View, np.ndarray]:
        view = View(source, shape_hw, start_s + float(frame.pts * video.tick_s))
        return view, convert_to_rgb(frame.planes, video)

    with (
        _read_frames(clip, "estimating", output.show_progress) as frames,
        map_images(convert_frame, frames, shape_hw) as views,
    ):
        report = estimate_views(
            estimate_pairs,
            views,
            (reference_index, convert_to_rgb(reference.planes, video)),
            list_visualization_paths,
            output.force,
        )
    _log_untrusted_frames(report, source)
    if output.crop:
        # Chroma samples cannot be split, and RGB or grey input is encoded with 2 x 2 subsampling.
        report.crop_to_common_area(multiple=max(2, *get_subsampling_xy(video.pixel_format)))
    if output.file:
        _write_video(clip, report, output.file, encoding, output)
    if directory:
        report.write_json(directory / MATRICES_FILE_NAME, force=output.force)
    return report


def _write_video(
    clip: Clip, report: Report, target: Path, encoding: Encoding, output: OutputOptions
) -> None:
    window = report.window
    video = replace(clip.format, width=window.width, height=window.height)
    with (
        open_writer(
            target,
            video,
            encoding,
            source=clip,
            keep_location=output.keep_location,
            force=output.force,
        ) as write_frame,
        _read_frames(clip, "writing", output.show_progress) as frames,
    ):
        entries = (
            (frame._replace(planes=()), frame.planes, view.warp_matrix)
            for frame, view in zip(frames, report.views, strict=True)
        )
        with closing(_create_video_warper(window, video).warp_frames(entries)) as warped:
            for frame, planes in warped:
                write_frame(frame._replace(planes=tuple(planes)))
    for view in report.views:
        view.output = target


def _create_video_warper(window: Rectangle, video: VideoFormat) -> "FrameWarper":
    from jaxcam.homography.warping import FrameWarper, PlaneFormat

    white_level = 2 ** get_bit_depth(video.pixel_format) - 1
    planes = zip(get_plane_geometry(video), _get_black_levels(video), strict=False)
    return FrameWarper(
        window, [PlaneFormat(*geometry, black, white_level) for geometry, black in planes]
    )


def _get_black_levels(video: VideoFormat) -> tuple[int, int, int, int]:
    """Returns the value of transparent black in each plane."""
    name, scale = video.pixel_format, 2 ** (get_bit_depth(video.pixel_format) - 8)
    is_yuv, range_tag = name.startswith("yuv"), video.colour.color_range
    is_limited = (
        range_tag == ColorRange.MPEG if range_tag else is_yuv and not name.startswith("yuvj")
    )
    luma = 16 * scale if is_limited else 0
    chroma = 128 * scale if is_yuv else luma
    return luma, chroma, chroma, 0


def _log_untrusted_frames(report: Report, source: Path) -> None:
    # After a cut no frame matches, so consecutive frames share one message.
    for is_trusted, run in groupby(range(len(report.views)), lambda i: report.views[i].is_trusted):
        if not is_trusted:
            first, *rest = run
            frames = f"frames {first} to {rest[-1]}" if rest else f"frame {first}"
            message = "%s: %s did not match frame %d (low confidence); left unwarped"
            _logger.error(message, source, frames, report.reference_index)


@contextmanager
def _read_frames(clip: Clip, description: str, show_progress: bool) -> Generator[Iterable[Frame]]:
    with (
        prefetch_in_thread(clip.read_frames()) as frames,
        create_progress_bar(
            clip.frame_count,
            "frame",
            enabled=show_progress,
            iterable=frames,
            description=description,
        ) as bar,
    ):
        yield bar
