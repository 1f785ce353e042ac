"""Decodes the images that OpenCV cannot, or would get wrong, as upright BGR or BGRA."""

from pathlib import Path

import cv2
import numpy as np
from PIL import ImageOps
from PIL.ExifTags import Base

from jaxcam.io.image_headers import ImageHeader, create_decode_error, open_header

_RGBA_TO_BGRA = [2, 1, 0, 3]
_AV1_CONFIGURATION_BOX = b"av1C"
_TWELVE_BIT_FLAG = 0x20


def decode_special_image(path: Path, header: ImageHeader, page: int | None) -> np.ndarray | None:
    """Returns `[H, W, 1, 3 or 4]` pixels, or None if `path` needs only `decode_with_opencv`."""
    if header.format == "HEIF":
        return _decode_heif(path, header.frame_index)
    is_animation = header.page_count > 1 and header.format != "TIFF"
    if is_animation or header.is_8_bit_tiff_with_alpha:
        # OpenCV would premultiply the TIFF's colours by alpha.
        with open_header(path, page) as image:
            upright = ImageOps.exif_transpose(image).convert("RGBA" if header.has_alpha else "RGB")
            return _swap_red_and_blue(np.asarray(upright))
    return _decode_avif(path) if header.format == "AVIF" else None


def decode_with_opencv(path: Path, flags: int, frame_index: int = 0) -> np.ndarray:
    try:
        # Mapping reads only the requested page of a large stack.
        data = np.memmap(path, np.uint8, "r")
        if frame_index:
            _, images = cv2.imdecodemulti(data, flags, range=(frame_index, frame_index + 1))
        else:
            images = [cv2.imdecode(data, flags)]
    except cv2.error as error:
        raise create_decode_error(path) from error
    if not images or images[0] is None:
        raise create_decode_error(path)
    return images[0]


def _decode_heif(path: Path, frame_index: int) -> np.ndarray:
    """libheif applies the rotation and the crop, and scales deeper samples to 16 bits."""
    import pillow_heif

    try:
        pixels = np.asarray(pillow_heif.open_heif(path, convert_hdr_to_8bit=False)[frame_index])
    except (ValueError, EOFError, SyntaxError, RuntimeError) as error:
        raise create_decode_error(path) from error
    return _swap_red_and_blue(np.atleast_3d(pixels))


def _decode_avif(path: Path) -> np.ndarray:
    """Pillow decodes only 8 bits. OpenCV neither scales deeper samples nor applies the rotation."""
    pixels = np.atleast_3d(decode_with_opencv(path, cv2.IMREAD_UNCHANGED))
    if pixels.dtype == np.uint16:
        data = path.read_bytes()
        flags = data[data.index(_AV1_CONFIGURATION_BOX) + len(_AV1_CONFIGURATION_BOX) + 2]
        depth = 12 if flags & _TWELVE_BIT_FLAG else 10
        pixels = pixels << (16 - depth) | pixels >> (2 * depth - 16)
    with open_header(path) as image:
        # Pillow reports the container's rotation and mirroring as this tag.
        orientation = image.getexif().get(Base.Orientation, 1)
    mirrored = pixels[:, ::-1] if orientation in (2, 4, 5, 7) else pixels
    return np.rot90(mirrored, {3: 2, 4: 2, 5: 1, 6: 3, 7: 3, 8: 1}.get(orientation, 0))


def _swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    channel_count = pixels.shape[-1]
    if channel_count < 3:
        return pixels if channel_count == 1 else pixels[..., [0, 0, 0, 1]]
    return pixels[..., _RGBA_TO_BGRA[:channel_count]]
