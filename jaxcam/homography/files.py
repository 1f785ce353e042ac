"""The Python forms of `jaxcam align`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcam.homography.merging import MergeMethod
from jaxcam.homography.pipeline import OutputOptions, bind_estimator, run_image_pipeline
from jaxcam.homography.reports import Report
from jaxcam.io.video.clip import ReadOptions

if TYPE_CHECKING:
    from jaxcam.registry import Model

PathLike = str | os.PathLike[str]


def align_images(
    sources: PathLike | Sequence[PathLike],
    target: PathLike | None = None,
    *,
    output_directory: PathLike | None = None,
    reference: int | PathLike = 0,
    crop: bool = False,
    format: str | None = None,
    merge: MergeMethod | None = None,
    pictures: bool = False,
    weights: "str | Path | Model | None" = None,
    dtype: str = "float32",
    keep_location: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Report:
    """Aligns image files to one of them. An image that does not match is logged and skipped.

    Args:
        sources: Two or more images, a TIFF stack, or a directory of images.
        target: The file for the merged image or, without `merge`, for the aligned image of a pair.
        output_directory: Instead of `target`, receives every aligned image, the merged image and
            `matrices.json`. With neither, nothing is written.
        reference: An index from 0, or the name or path of a source.
        crop: Whether to keep only the rectangle that all trusted images cover.
        format: The extension of the images in `output_directory`, such as "jpg". By default TIFF
            stays TIFF and the rest become PNG.
        merge: "mean" or "median", of the images that cover each pixel.
        pictures: Whether to also write the overlay, plane mask and attention of each image.
        weights: A shipped name, a path or a loaded model. None selects the shipped weights.
        dtype: The network's activations, "float32" or "bfloat16".
        keep_location: Whether outputs keep the location that their source records.
        force: Whether to replace existing outputs.
        progress: Whether to show a progress bar.

    Returns:
        A report whose `views` have each image's `matrix`, `confidence`, `is_trusted` and `output`.
    """
    paths = [Path(sources)] if isinstance(sources, str | os.PathLike) else list(map(Path, sources))
    output = OutputOptions(
        file=Path(target) if target else None,
        directory=Path(output_directory) if output_directory else None,
        crop=crop,
        visualize=pictures,
        keep_location=keep_location,
        force=force,
        show_progress=progress,
        image_format=format,
        merge=merge,
    )
    estimate_pairs = bind_estimator(weights, dtype, paths)
    return run_image_pipeline(paths, estimate_pairs, output, reference=str(reference))


def align_video(
    source: PathLike,
    target: PathLike | None = None,
    *,
    output_directory: PathLike | None = None,
    reference: int = 0,
    crop: bool = False,
    pictures: bool = False,
    weights: "str | Path | Model | None" = None,
    dtype: str = "float32",
    codec: str | None = None,
    crf: float | None = None,
    preset: str | None = None,
    start: float | None = None,
    end: float | None = None,
    hwaccel: str | None = None,
    keep_location: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Report:
    """Aligns every frame of a video to the frame at index `reference`.

    `target`, a video file or a pattern such as "frames/%04d.png", receives the frames, unwarped
    where they do not match. `output_directory` receives `matrices.json` and the `pictures`.
    `reference` counts from `start`. The options from `codec` to `hwaccel` are as in
    `interpolate_video`, and the rest as in `align_images`.
    """
    from jaxcam.homography.video_pipeline import run_video_pipeline
    from jaxcam.io.video.encoders import Encoding

    output = OutputOptions(
        file=Path(target) if target else None,
        directory=Path(output_directory) if output_directory else None,
        crop=crop,
        visualize=pictures,
        keep_location=keep_location,
        force=force,
        show_progress=progress,
    )
    return run_video_pipeline(
        Path(source),
        bind_estimator(weights, dtype),
        output,
        reference_index=reference,
        encoding=Encoding(codec, crf, preset),
        read_options=ReadOptions(start, end, hwaccel),
    )
