"""Aligns image files to one of them.

The inputs are read twice, because the crop depends on every matrix and a burst may not fit in
memory. Only the matrices are kept in between. Modules that import JAX are imported after the
arguments are checked, so that an argument error is reported at once.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.homography.coverage import Rectangle, compute_coverage_mask
from jaxcam.homography.host_threads import map_images
from jaxcam.homography.merging import Layer, MergeMethod, PixelFormat, merge_layers
from jaxcam.homography.output_paths import (
    MATRICES_FILE_NAME,
    MERGED_STEM,
    VISUALIZATION_DIRECTORY_NAME,
    check_targets,
    get_image_names,
    get_image_suffix,
    get_visualization_paths,
)
from jaxcam.homography.reports import Report, View
from jaxcam.homography.result import Alignment
from jaxcam.homography.stale_outputs import find_stale_outputs
from jaxcam.io.image_headers import count_pages
from jaxcam.io.image_writer import check_image_target, write_image
from jaxcam.io.images import list_images, read_channels
from jaxcam.io.outputs import wrap_write_errors
from jaxcam.io.progress import create_progress_bar
from jaxcam.io.video.clip import VIDEO_SUFFIXES

if TYPE_CHECKING:
    from jaxcam.homography.warping import FrameWarper
    from jaxcam.registry import Model

PairEstimator = Callable[
    [Iterable[tuple[Any, np.ndarray, np.ndarray]]], Generator[tuple[Any, Alignment]]
]
"""`estimator.estimate_pairs`, with its options bound."""

_logger = logging.getLogger(__name__)


class OutputOptions(NamedTuple):
    file: Path | None = None
    """Receives the aligned video, the merged image, or the aligned image of a pair."""
    directory: Path | None = None
    """Receives the matrices, the visualizations, all trusted images and the merged one."""
    crop: bool = False
    visualize: bool = False
    keep_location: bool = False
    force: bool = False
    show_progress: bool = False
    image_format: str | None = None
    """The extension of the images in `directory`."""
    merge: MergeMethod | None = None


def bind_estimator(
    weights: "str | Path | Model | None", dtype: str, sources: Sequence[Path] = ()
) -> PairEstimator:
    """`sources` are given if no other job runs, so that a single pair is not padded to a batch."""

    def estimate_pairs(pairs: Iterable[tuple]) -> Generator[tuple]:
        from jaxcam.homography import estimator

        is_single_pair = len(sources) == 2 == sum(map(count_pages, sources))
        return estimator.estimate_pairs(
            pairs, weights=weights, dtype=dtype, is_single_pair=is_single_pair
        )

    return estimate_pairs


def run_image_pipeline(
    sources: Sequence[Path],
    estimate_pairs: PairEstimator,
    output: OutputOptions,
    *,
    reference: str = "0",
) -> Report:
    """Aligns every page of `sources` to `reference`, which is a file name, a path or an index.

    An untrusted image is not written, and any existing output of it is left unchanged.
    """
    sources, pages = _expand_sources(sources)
    _check_output_options(output, sources)
    reference_index, directory = _find_reference_index(sources, reference), output.directory
    targets = _get_image_targets(sources, pages, reference_index, output)
    merged_path = _get_merged_path(sources[reference_index], output)
    visualization_paths = {
        index: get_visualization_paths(
            directory / VISUALIZATION_DIRECTORY_NAME if directory else target.parent, target.stem
        )
        for index, target in targets.items()
        if output.visualize and index != reference_index
    }
    paths = [*targets.values(), *(path for group in visualization_paths.values() for path in group)]
    paths += filter(None, [merged_path, directory and directory / MATRICES_FILE_NAME])
    check_targets(paths, force=output.force, inputs=sources)

    reference_image = read_channels(sources[reference_index], pages[reference_index])
    shape_hw = reference_image.shape[:2]
    if paths:
        warper = _create_image_warper(Rectangle(0, 0, *shape_hw[::-1]), len(sources))
        warper.precompile_step([reference_image])

    def read_view(index: int) -> tuple[View, np.ndarray]:
        source, page = sources[index], pages[index]
        image = reference_image if index == reference_index else read_channels(source, page)
        pixel_format = PixelFormat(image.dtype, image.shape[2])
        return View(source, image.shape[:2], page=page, pixel_format=pixel_format), image

    with (
        map_images(read_view, range(len(sources)), shape_hw) as views,
        create_progress_bar(
            len(sources), "image", enabled=output.show_progress, iterable=views
        ) as bar,
    ):
        report = estimate_views(
            estimate_pairs,
            bar,
            (reference_index, reference_image),
            lambda index: visualization_paths.get(index, []),
            output.force,
        )
    for view in report.views:
        if not view.is_trusted:
            message = "%s does not match %s (confidence %.2f), and is skipped"
            _logger.error(message, view.name, report.views[reference_index].name, view.confidence)
    if output.crop:
        report.crop_to_common_area()
    for index, target in targets.items():
        if report.views[index].is_trusted:
            report.views[index].output = target
        elif target.exists():
            _logger.warning("%s is from an earlier run, and was not replaced", target)
    if merged_path and sum(view.is_trusted for view in report.views) < 2:
        _logger.error("%s is not written, because no image matches the reference", merged_path)
    else:
        report.merged = merged_path
    if paths:
        _write_images(report, reference_image, output)
    if directory:
        for path in find_stale_outputs(directory, report.views, set(paths)):
            with wrap_write_errors(path):
                path.unlink(missing_ok=True)
        report.write_json(directory / MATRICES_FILE_NAME, force=output.force)
    return report


def _expand_sources(paths: Sequence[Path]) -> tuple[list[Path], list[int | None]]:
    """Returns each image's file and page, which is None in a file with only one."""
    if len(paths) == 1 and paths[0].is_dir():
        paths = list_images(paths[0])
    for path in paths:
        if path.is_dir() or path.suffix.lower() in VIDEO_SUFFIXES:
            raise JaxcamError(
                f"{path} is not an image; a video or a directory must be the only input"
            )
    sources, pages = [], []
    for path in paths:
        page_count = count_pages(path)
        sources += [path] * page_count
        pages += range(page_count) if page_count > 1 else [None]
    if len(sources) < 2:
        received = f"only {sources[0]}" if sources else "none"
        raise JaxcamError(f"alignment requires at least two images, got {received}")
    return sources, pages


def _check_output_options(output: OutputOptions, sources: Sequence[Path]) -> None:
    if output.merge not in (None, *get_args(MergeMethod)):
        raise JaxcamError(f"merge must be mean or median, got {output.merge!r}")
    if output.file and output.directory:
        raise JaxcamError("give either target or output_directory, not both")
    if output.merge and not (output.file or output.directory):
        raise JaxcamError("--merge requires -o (target or output_directory)")
    if output.visualize and not (output.directory or (output.file and not output.merge)):
        raise JaxcamError("--pictures requires an output, which must be a directory with --merge")
    if output.image_format and not output.directory:
        raise JaxcamError("format requires output_directory; the suffix of target is its format")
    if output.file:
        check_image_target(output.file, force=output.force, inputs=sources)


def _find_reference_index(sources: Sequence[Path], reference: str) -> int:
    if reference.isdecimal() and int(reference) < len(sources):
        return int(reference)
    by_path = [i for i, path in enumerate(sources) if path.resolve() == Path(reference).resolve()]
    matches = by_path[:1] or [i for i, path in enumerate(sources) if path.name == reference]
    if len({sources[index] for index in matches}) > 1:
        raise JaxcamError(f"several images are named {reference}; give --reference a path or index")
    if not matches:
        raise JaxcamError(
            f"--reference must name one of the images or be from 0 to {len(sources) - 1}, "
            f"got {reference}"
        )
    return matches[0]


def _get_image_targets(
    sources: Sequence[Path],
    pages: Sequence[int | None],
    reference_index: int,
    output: OutputOptions,
) -> dict[int, Path]:
    if directory := output.directory:
        reserved_stems = [MERGED_STEM] if output.merge else []
        names = get_image_names(sources, pages, output.image_format, reserved_stems)
        return {index: directory / name for index, name in enumerate(names)}
    if output.merge or not output.file:
        return {}
    if len(sources) > 2:
        raise JaxcamError(
            f"without --merge, -o must be a directory (output_directory) for {len(sources)} "
            f"images, got the file {output.file}"
        )
    return {1 - reference_index: output.file}


def _get_merged_path(reference: Path, output: OutputOptions) -> Path | None:
    if output.merge and output.directory:
        return output.directory / (MERGED_STEM + get_image_suffix(reference, output.image_format))
    return output.file if output.merge else None


def estimate_views(
    estimate_pairs: PairEstimator,
    views: Iterable[tuple[View, np.ndarray]],
    reference: tuple[int, np.ndarray],
    list_visualization_paths: Callable[[int], list[Path]],
    force: bool,
) -> Report:
    """Fills in each view's matrix. `reference` is the index and the image of the reference."""
    reference_index, reference_image = reference
    report = Report([], reference_index)

    def generate_pairs() -> Generator[tuple]:
        for index, (view, image) in enumerate(views):
            report.views.append(view)
            if index != reference_index:
                yield (index, image), reference_image, image

    with closing(estimate_pairs(generate_pairs())) as results:
        for (index, image), alignment in results:
            view = report.views[index]
            view.matrix, view.confidence = alignment.matrix, float(alignment.confidence)
            view.method = alignment.method
            if paths := list_visualization_paths(index):
                from jaxcam.homography import visualization

                overlay = visualization.draw_overlay(reference_image, image, view.warp_matrix)
                mask = visualization.draw_mask(reference_image, alignment.mask)
                attention = visualization.draw_attention(reference_image, alignment.attention)
                for path, drawing in zip(paths, (overlay, mask, attention), strict=True):
                    write_image(path, drawing, force=force)
    return report


def _write_images(report: Report, reference_image: np.ndarray, output: OutputOptions) -> None:
    """Warps each image once, for both its own output and the merged one."""
    reference, shape_hw = report.views[report.reference_index], reference_image.shape[:2]

    def read_entry(view: View) -> tuple:
        image = reference_image if view is reference else read_channels(view.source, view.page)
        return view, [image], view.matrix

    def write_with_metadata(target: Path, image: np.ndarray, view: View) -> None:
        write_image(
            target,
            image,
            force=output.force,
            metadata_source=view.source,
            source_page=view.page,
            keep_location=output.keep_location,
        )

    def write_entry(entry: tuple) -> tuple[View, np.ndarray]:
        view, (image,) = entry
        if view.output:
            write_with_metadata(view.output, image, view)
        return view, image

    def build_layers(images: Iterable[tuple[View, np.ndarray]]) -> Iterator[Layer]:
        for view, image in images:
            yield Layer(image, compute_coverage_mask((view.matrix, view.shape_hw), report.window))

    warper = _create_image_warper(report.window, len(report.views))
    views = [view for view in report.views if view.output or (report.merged and view.is_trusted)]
    with (
        map_images(read_entry, views, shape_hw) as entries,
        closing(warper.warp_frames(entries)) as warped,
        map_images(write_entry, warped, shape_hw) as written,
    ):
        if output.merge and (target := report.merged):
            formats = [view.pixel_format for view in views if view.pixel_format]
            merged = merge_layers(build_layers(written), output.merge, formats, target.parent)
            write_with_metadata(target, merged, reference)
        else:
            for _ in written:
                pass


def _create_image_warper(window: Rectangle, image_count: int) -> "FrameWarper":
    from jaxcam.homography.warping import FrameWarper, PlaneFormat

    return FrameWarper(window, [PlaneFormat()], is_single_frame=image_count == 2)
