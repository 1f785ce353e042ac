"""Reads still images, and directories of images as clips."""

# Video commands import this module, and mostly need neither of these, which import Pillow.
__lazy_modules__ = ["jaxcam.io.image_decoders", "jaxcam.io.image_headers"]

import logging
import math
import re
from collections.abc import Generator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.image_decoders import decode_special_image, decode_with_opencv
from jaxcam.io.image_headers import read_header
from jaxcam.io.inputs import wrap_read_errors
from jaxcam.io.video.clip import Clip, Frame, VideoFormat
from jaxcam.io.video.planes import get_planar_rgb_format, has_transparent_pixel, split_rgb_planes

_log = logging.getLogger(__name__)

WRITABLE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".ppm", ".pgm")
IMAGE_SUFFIXES = (*WRITABLE_SUFFIXES, ".heic", ".heif", ".hif", ".avif")
_RGB_FLAGS = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH


def is_image(path: Path) -> bool:
    """Returns whether `path` has an image suffix and is not a directory."""
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


def read_image(path: Path) -> np.ndarray:
    """Returns `[H, W, 3]` RGB, uint8 or uint16, with the EXIF orientation applied."""
    return _decode_image(path, _RGB_FLAGS)[..., ::-1]


def read_luma(path: Path) -> np.ndarray:
    """Returns `[H, W]` uint8 luma, with the EXIF orientation applied."""
    return _decode_image(path, cv2.IMREAD_GRAYSCALE)


def read_channels(path: Path, page: int | None = None) -> np.ndarray:
    """Like `read_image`, but keeps the file's channels: grey, RGB or RGBA.

    `page` counts from 0, up to `count_pages`. Without it, every reader here rejects a file with
    several pages.
    """
    colour, alpha = _read_colour_and_alpha(path, page=page)
    return np.ascontiguousarray(colour) if alpha is None else np.concatenate([colour, alpha], -1)


def read_pair(first: Path, second: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads two images of one size as `[H, W, C]` arrays with the same dtype and channels.

    The dtype is the wider of the two. The channels are grey if both images are and otherwise RGB,
    followed by alpha if either image has it.
    """
    (a, a_alpha), (b, b_alpha) = _read_colour_and_alpha(first), _read_colour_and_alpha(second)
    if a.shape[:2] != b.shape[:2]:
        sizes = [f"{image.shape[1]}x{image.shape[0]}" for image in (a, b)]
        raise JaxcamError(f"{first} is {sizes[0]}, but {second} is {sizes[1]}; expected one size")
    dtype = np.result_type(a, b)
    is_grey = all((image == image[..., :1]).all() for image in (a, b))

    def merge_channels(rgb: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
        max_value = np.iinfo(rgb.dtype).max
        channels = [rgb[..., :1] if is_grey else np.broadcast_to(rgb, (*rgb.shape[:2], 3))]
        if a_alpha is not None or b_alpha is not None:
            channels.append(np.full_like(rgb[..., :1], max_value) if alpha is None else alpha)
        return np.concatenate(channels, axis=-1).astype(dtype) * (np.iinfo(dtype).max // max_value)

    return merge_channels(a, a_alpha), merge_channels(b, b_alpha)


def get_rgb_format(image: np.ndarray, fps: float) -> VideoFormat:
    """Returns the format of a video of RGB or RGBA frames like `image`, with one tick per frame."""
    if not (math.isfinite(fps) and 0.01 <= fps <= 1000):
        raise JaxcamError(f"fps must be between 0.01 and 1000, got {fps}")
    rate = Fraction(fps).limit_denominator(1001)
    pixel_format = get_planar_rgb_format(8 * image.itemsize, alpha=image.shape[-1] == 4)
    return VideoFormat(image.shape[1], image.shape[0], pixel_format, 1 / rate, rate)


def list_images(directory: Path) -> list[Path]:
    """Returns the non-hidden images in `directory`, in natural order (2.png before 10.png)."""
    with wrap_read_errors(directory):
        paths = sorted(
            (p for p in directory.iterdir() if p.name[0] != "." and is_image(p)),
            key=get_natural_sort_key,
        )
    if not paths:
        raise JaxcamError(f"{directory} contains no images")
    return paths


def get_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    """Compares digit runs as integers. The full name breaks ties, as of 1.png and 01.png."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def open_images(paths: Sequence[Path], *, fps: float) -> Clip:
    """Returns `paths`, images of one directory, as a clip at `fps`."""
    first, first_alpha = _read_colour_and_alpha(paths[0], limits.FRAME)
    message = "%s: transparency is omitted, because the first image has no alpha channel"
    warn_alpha_omitted = cache(partial(_log.warning, message, paths[0].parent))

    def to_frame_image(colour: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
        rgb, opaque = np.broadcast_to(colour, (*colour.shape[:2], 3)), np.iinfo(colour.dtype).max
        if first_alpha is not None:
            return np.dstack([rgb, np.full_like(rgb[..., 0], opaque) if alpha is None else alpha])
        if alpha is not None and alpha.min() < opaque:
            warn_alpha_omitted()
        return rgb

    def read_frames() -> Generator[Frame, None, None]:
        for index, path in enumerate(paths):
            image = to_frame_image(*_read_colour_and_alpha(path, limits.FRAME))
            if _describe_image(image) != _describe_image(first):
                raise JaxcamError(
                    f"{path} is {_describe_image(image)}, "
                    f"but {paths[0].name} is {_describe_image(first)}"
                )
            yield Frame(split_rgb_planes(image), index, 1)

    first = to_frame_image(first, first_alpha)
    video = get_rgb_format(first, fps)
    is_transparent = has_transparent_pixel(split_rgb_planes(first), video.pixel_format)
    return Clip(replace(video, is_transparent=is_transparent), read_frames, len(paths))


def _decode_image(path: Path, flags: int) -> np.ndarray:
    """Returns upright luma for IMREAD_GRAYSCALE, and otherwise BGR."""
    header = read_header(path, limits.IMAGE)
    if (pixels := decode_special_image(path, header, None)) is None:
        return _check_depth(path, decode_with_opencv(path, flags, header.frame_index))
    bgr = np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))
    if flags != cv2.IMREAD_GRAYSCALE:
        return bgr
    luma = cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)
    return cv2.convertScaleAbs(luma, alpha=255 / (256**luma.itemsize - 1))


def _check_depth(path: Path, image: np.ndarray) -> np.ndarray:
    if image.dtype not in (np.uint8, np.uint16):
        raise JaxcamError(f"{path} has {image.dtype} pixels; expected 8 or 16 bits")
    return image


def _read_colour_and_alpha(
    path: Path, limit: limits.Limit = limits.IMAGE, page: int | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    header = read_header(path, limit, page)

    def decode_pixels(flags: int) -> np.ndarray:
        return np.atleast_3d(
            _check_depth(path, decode_with_opencv(path, flags, header.frame_index))
        )

    upright = decode_special_image(path, header, page)
    if upright is None:
        stored = decode_pixels(cv2.IMREAD_UNCHANGED) if header.has_alpha else None
        if stored is None or stored.shape[2] != 4:
            return decode_pixels(cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH)[..., 2::-1], None
        # OpenCV applies the orientation only when it drops alpha, so comparing colours finds it.
        bgr = decode_pixels(_RGB_FLAGS)
        candidates = (np.rot90(side, n) for side in (stored, stored[:, ::-1]) for n in range(4))
        upright = next((c for c in candidates if np.array_equal(c[..., :3], bgr)), stored)
    return upright[..., 2::-1], upright[..., 3:] if upright.shape[2] == 4 else None


def _describe_image(image: np.ndarray) -> str:
    return f"{image.shape[1]}x{image.shape[0]} at {8 * image.itemsize} bits"
