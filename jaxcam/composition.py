"""Chains the stabilizer and the interpolator on one stream of frames, which is encoded once."""

# Only `factor` and `slow` need the interpolator.
__lazy_modules__ = ["jaxcam.interpolation.pipeline"]

import os
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryFile

from jaxcam.errors import JaxcamError
from jaxcam.interpolation.pipeline import interpolate_clip
from jaxcam.interpolation.timeline import Retiming, parse_retiming
from jaxcam.io.outputs import check_target
from jaxcam.io.progress import create_progress_bar
from jaxcam.io.video.clip import Clip, ReadOptions
from jaxcam.io.video.encoders import Encoding
from jaxcam.io.video.projection import check_flat
from jaxcam.io.video.reader import open_clip
from jaxcam.io.video.writer import check_encoding, check_video_target, open_writer
from jaxcam.runtime.prefetch import prefetch_in_thread
from jaxcam.stabilization import pipeline
from jaxcam.stabilization.comparison import build_comparison
from jaxcam.stabilization.options import Gyro, StabilizationOptions, Weights
from jaxcam.stabilization.warp_loading import load_warps
from jaxcam.stabilization.warps import Warps

_ENCODER_QUEUE_FRAMES = 4


def stabilize_video(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    crop: float | None = None,
    gyro: Gyro = None,
    lens: str | os.PathLike[str] | None = None,
    strength: float = 1.0,
    tripod: bool = False,
    flow: bool = True,
    weights: Weights = None,
    dtype: str = "float32",
    horizon_lock: bool = False,
    undistort: bool = False,
    size: tuple[int, int] | None = None,
    save_warps: str | os.PathLike[str] | None = None,
    apply_warps: str | os.PathLike[str] | Warps | None = None,
    compare: bool = False,
    factor: float | None = None,
    slow: float | None = None,
    start: float | None = None,
    end: float | None = None,
    hwaccel: str | None = None,
    codec: str | None = None,
    crf: float | None = None,
    preset: str | None = None,
    fps: float | None = None,
    keep_location: bool = False,
    force: bool = False,
    progress: bool = False,
) -> list[pipeline.Shot]:
    """Stabilizes a video in bounded memory, and returns its shots, in frames of the source's rate.

    Timestamps, audio, rotation, bit depth and colour metadata are preserved. `crop`, `lens`,
    `strength`, `tripod`, `flow`, `weights`, `dtype`, `horizon_lock` and `undistort` are as for
    `jaxcam.stabilize`.

    Args:
        source: A video file, or a directory of images.
        target: The output file, which is written atomically, or a pattern such as "out/%04d.png".
        gyro: As for `jaxcam.stabilize`. None searches in and beside `source`; False uses no gyro.
        size: The output's (width, height) as displayed, after any rotation.
        save_warps: A .npz file to write each frame's map to, for `jaxcam.load_warps`.
        apply_warps: Saved warps or their path, to apply instead of analyzing `source`.
        compare: Whether to show the source to the left of the result.
        factor: The multiplier of the frame rate, as for `jaxcam.interpolate_video`.
        slow: The multiplier of the duration, likewise.
        start: The time of the first frame to read, in seconds since the first of `source`.
        end: The time at which to stop reading, exclusive.
        hwaccel: A device type that decodes `source`, such as "cuda". The default is software.
        codec: The encoder's name, as in ffmpeg.
        crf: The encoder's quality, as in ffmpeg.
        preset: The encoder's speed, as in ffmpeg.
        fps: The frame rate of a directory of images.
        keep_location: Whether to copy a recorded location, which is omitted by default.
        force: Whether to replace an existing `target` or `save_warps`.
        progress: Whether to show a progress bar on a terminal.
    """
    options = StabilizationOptions(
        crop, gyro, lens, strength, tripod, flow, weights, dtype, horizon_lock, undistort, size
    )
    retiming = check_options(
        options,
        factor=factor,
        slow=slow,
        saves_warps=save_warps is not None,
        applies_warps=apply_warps is not None,
    )
    source, target, encoding = Path(source), Path(target), Encoding(codec, crf, preset)

    def open_range(start: float | None, end: float | None) -> Clip:
        return open_clip(source, fps=fps, options=ReadOptions(start, end, hwaccel))

    clip = open_range(start, end)
    check_flat(source, clip.format, "stabilization")
    inputs = [
        Path(x) for x in (source, gyro, lens, apply_warps) if isinstance(x, str | os.PathLike)
    ]
    check_video_target(target, force=force, inputs=inputs)
    check_encoding(target, clip.format, encoding)
    if save_warps is not None:
        if Path(save_warps).suffix.lower() != ".npz":
            raise JaxcamError(f"{save_warps}: the name of a file of warps must end in .npz")
        check_target(Path(save_warps), force=force, inputs=inputs)

    with ExitStack() as cleanup:
        recorder = None
        if apply_warps is None:
            spool = None if save_warps is None else cleanup.enter_context(TemporaryFile())
            stabilizer = pipeline.ClipStabilizer(clip, options, open_range, spool)
            result, shots, recorder = stabilizer.result, stabilizer.shots, stabilizer.recorder
        else:
            warps = apply_warps if isinstance(apply_warps, Warps) else load_warps(apply_warps)
            result, shots = pipeline.apply_warps(clip, warps), pipeline.list_shots(warps)
        if compare:
            right_xy, _ = pipeline.get_video_layout(clip.format).display_axes
            result = build_comparison(clip, result, right_xy)
        flags = {"keep_location": keep_location, "force": force, "progress": progress}
        if retiming:
            interpolate_clip(result, target, retiming, dtype=dtype, encoding=encoding, **flags)  # pyrefly: ignore
        else:
            _write_clip(result, target, encoding, **flags)
        if recorder and save_warps is not None:
            recorder.build_warps().save(save_warps, force=force)
    return shots


def check_options(
    options: StabilizationOptions,
    *,
    factor: float | None,
    slow: float | None,
    saves_warps: bool,
    applies_warps: bool,
) -> Retiming | None:
    """Rejects options that applying saved warps would ignore. Returns the retiming, if any."""
    names = ["save_warps"] if saves_warps else []
    for field in fields(options):
        value = getattr(options, field.name)
        is_default = value is None if field.default is None else value == field.default
        # The interpolator uses `dtype` too.
        names += [] if is_default or field.name == "dtype" else [field.name]
    if applies_warps and names:
        raise JaxcamError(
            f"apply_warps replaces the analysis, so it cannot take {', '.join(names)}"
        )
    return None if factor is None and slow is None else parse_retiming(factor, None, slow)


def _write_clip(
    clip: Clip,
    target: Path,
    encoding: Encoding,
    *,
    keep_location: bool,
    force: bool,
    progress: bool,
) -> None:
    writer = open_writer(
        target, clip.format, encoding, source=clip, keep_location=keep_location, force=force
    )
    with (
        writer as write_frame,
        create_progress_bar(clip.frame_count, "frame", enabled=progress) as progress_bar,
        prefetch_in_thread(clip.read_frames(), _ENCODER_QUEUE_FRAMES) as frames,
    ):
        for frame in frames:
            write_frame(frame)
            progress_bar.update()
