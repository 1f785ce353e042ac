"""Writes still images."""

import logging
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
from PIL.Image import Exif

from jaxcam.errors import JaxcamError
from jaxcam.io.exif import add_exif_to_tiff, encode_exif, read_output_exif
from jaxcam.io.image_headers import read_icc_profile
from jaxcam.io.images import WRITABLE_SUFFIXES
from jaxcam.io.outputs import check_target, wrap_write_errors, write_atomically

_log = logging.getLogger(__name__)

_TIFF_SUFFIXES = ".tif", ".tiff"
HIGH_DEPTH_SUFFIXES = ".png", *_TIFF_SUFFIXES, ".ppm", ".pgm"
ALPHA_SUFFIXES = ".png", *_TIFF_SUFFIXES, ".webp"
_METADATA_SUFFIXES = *ALPHA_SUFFIXES, ".jpg", ".jpeg"
_ICC_COLOUR_SPACE = slice(16, 20)


def check_image_target(target: Path, *, force: bool, inputs: Sequence[Path] = ()) -> None:
    """Applies `check_target`, and requires the suffix of a supported format."""
    if target.suffix.lower() not in WRITABLE_SUFFIXES:
        suffixes = ", ".join(WRITABLE_SUFFIXES)
        raise JaxcamError(f"{target}: an image's name must end in one of {suffixes}")
    check_target(target, force=force, inputs=inputs)


def write_image(
    target: Path,
    image: np.ndarray,
    *,
    force: bool = False,
    metadata_source: Path | None = None,
    source_page: int | None = None,
    keep_location: bool = False,
) -> None:
    """Writes an image atomically, with a warning for each property that the format cannot store.

    Args:
        target: The output path, whose suffix selects the format.
        image: `[H, W, C]`, uint8 or uint16: grey or RGB, optionally followed by alpha.
        force: Whether to replace an existing `target`.
        metadata_source: An image file whose ICC profile and EXIF data are copied.
        source_page: The page of `metadata_source`, if it has several.
        keep_location: Whether the copy includes a recorded location.
    """
    check_image_target(target, force=force)
    suffix, channel_count = target.suffix.lower(), image.shape[-1]
    if image.dtype == np.uint16 and suffix not in HIGH_DEPTH_SUFFIXES:
        _log.warning("%s cannot store 16 bits; writing 8", target)
        image = cv2.convertScaleAbs(image, alpha=1 / 257).reshape(image.shape)
    channel_order = [2, 1, 0] if channel_count >= 3 else [0, 0, 0]
    if channel_count in (2, 4) and suffix in ALPHA_SUFFIXES:
        channel_order.append(channel_count - 1)
    elif channel_count in (2, 4):
        _log.warning("%s cannot store transparency, which is omitted", target)
    if suffix == ".pgm" and channel_count >= 3:
        raise JaxcamError(f"{target} cannot store colour")
    if channel_order == [0, 0, 0] and suffix not in (".ppm", ".webp"):
        channel_order = [0]
    profile, exif = b"", None
    if metadata_source:
        profile = read_icc_profile(metadata_source, source_page)
        exif = read_output_exif(
            metadata_source, source_page, image.shape[:2], keep_location=keep_location
        )
    # A profile for another colour space, such as CMYK, does not describe these pixels.
    if profile[_ICC_COLOUR_SPACE] != (b"GRAY" if channel_order == [0] else b"RGB "):
        profile = b""
    if (profile or exif) and suffix not in _METADATA_SUFFIXES:
        _log.warning("%s cannot store a colour profile or EXIF data, which is omitted", target)
        profile, exif = b"", None
    if suffix in _TIFF_SUFFIXES:
        rgb = image.take([*channel_order[2::-1], *channel_order[3:]], axis=-1)
        data = _encode_tiff(rgb, profile, exif)
    else:
        data = _encode_with_opencv(target, image.take(channel_order, axis=-1), profile, exif)
    with write_atomically(target, force=force) as path, wrap_write_errors(target):
        path.write_bytes(data)


def _encode_with_opencv(
    target: Path, bgr: np.ndarray, profile: bytes, exif: Exif | None
) -> memoryview:
    metadata = {
        cv2.IMAGE_METADATA_ICCP: profile,
        cv2.IMAGE_METADATA_EXIF: encode_exif(exif) if exif else b"",
    }
    contents = {key: np.frombuffer(data, np.uint8) for key, data in metadata.items() if data}
    is_encoded, data = cv2.imencodeWithMetadata(
        target.suffix.lower(), bgr, list(contents), list(contents.values())
    )
    if not is_encoded:
        raise JaxcamError(f"{target} cannot store an image of {bgr.shape[1]}x{len(bgr)}")
    return data.data


def _encode_tiff(rgb: np.ndarray, profile: bytes, exif: Exif | None) -> bytes | memoryview:
    """Uses tifffile, because OpenCV writes no ICC profile into a TIFF."""
    import tifffile

    is_grey = rgb.shape[-1] == 1
    tifffile.imwrite(
        file := BytesIO(),
        rgb[..., 0] if is_grey else rgb,
        photometric="minisblack" if is_grey else "rgb",
        iccprofile=profile or None,
        compression="zlib",
        compressionargs={"level": 1},
        predictor=True,
        metadata=None,
        byteorder="<",
    )
    return add_exif_to_tiff(file.getvalue(), exif) if exif else file.getbuffer()
