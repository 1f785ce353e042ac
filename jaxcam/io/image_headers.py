"""Reads image headers with Pillow, since OpenCV exposes none before allocating the pixels."""

import re
import warnings
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import BinaryIO, NamedTuple

from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base

from jaxcam.errors import JaxcamError
from jaxcam.io.inputs import check_file, wrap_read_errors
from jaxcam.io.limits import Limit

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "PPM", "JPEG2000", "AVIF")
# ImageJ writes a stack of over 4 GB as one page, followed by the pixels of the others.
_IMAGEJ_COUNT = re.compile(r"ImageJ=.*\nimages=(\d+)")
_pillow_settings_lock = Lock()


def create_decode_error(path: Path) -> JaxcamError:
    return JaxcamError(f"{path} is not an image of 8 or 16 bits, or is truncated or damaged")


class ImageHeader(NamedTuple):
    """Describes one page of a file."""

    format: str
    page_count: int
    frame_index: int
    """The page's index among all of the file's images, which can include thumbnails."""
    has_alpha: bool
    is_8_bit_tiff_with_alpha: bool


def read_header(path: Path, limit: Limit, page: int | None = None) -> ImageHeader:
    """Rejects a `page` over `limit`. If `page` is None, the file must have only one."""
    with open_header(path, page) as image:
        page_count = len(_get_frame_indices(path, image))
        if page is None and page_count > 1:
            raise JaxcamError(f"{path} has {page_count} pages or frames; expected a single image")
        limit.check_pixels(path, *image.size)
        bits = getattr(image, "tag_v2", {}).get(Base.BitsPerSample, ())
        header = ImageHeader(
            image.format or "",
            page_count,
            image.tell(),
            image.has_transparency_data,
            image.mode in ("RGBA", "LA") and set(bits) == {8},
        )
        # On a damaged PNG, libpng would print to stderr.
        if image.format == "PNG" and page_count == 1:
            image.verify()
        return header


def count_pages(path: Path) -> int:
    """Counts the pages of a TIFF, the images of a HEIF file, or the frames of an animation."""
    with open_header(path) as image:
        return len(_get_frame_indices(path, image))


def read_icc_profile(path: Path, page: int | None = None) -> bytes:
    """Returns the ICC profile, or no bytes if there is none."""
    with open_header(path, page) as image:
        return image.info.get("icc_profile") or b""


def _get_frame_indices(path: Path, image: Image.Image) -> Sequence[int]:
    """Returns the index of each page among the file's images."""
    if image.format != "TIFF":
        # A JPEG's further images are previews, gain maps and depth maps.
        return range(1 if image.format == "MPO" else getattr(image, "n_frames", 1))
    if getattr(image, "is_animated", False):
        status = path.stat()
        return _list_tiff_pages(path.absolute(), status.st_mtime_ns, status.st_size)
    match = _IMAGEJ_COUNT.match(str(image.getexif().get(Base.ImageDescription)))
    if match and int(match[1]) > 1:
        raise JaxcamError(f"{path} has {match[1]} pages but one header; save it as a BigTIFF")
    return [0]


@lru_cache(maxsize=16)
def _list_tiff_pages(path: Path, _modified_ns: int, _size: int) -> list[int]:
    """Cached, since reading each page of a stack would parse the headers of all."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        pages = (page.aspage() for page in file.pages)
        return [i for i, page in enumerate(pages) if not (page.is_reduced or page.is_mask)] or [0]


def _open_image(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        from pillow_heif import HeifImageFile

        # Registering the plugin would change Pillow for the whole process.
        file.seek(0)
        return HeifImageFile(file)


@contextmanager
def open_header(path: Path, page: int | None = None) -> Generator[Image.Image, None, None]:
    """Opens `page`, counted from 0, or else the first. Any error becomes a JaxcamError."""
    check_file(path)
    # Pillow's limit is below a phone's 200 megapixels. It and the warning filters are global.
    with (
        wrap_read_errors(path),
        path.open("rb") as file,
        _pillow_settings_lock,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module=r"PIL\.")
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            with _open_image(file) as image:
                if (index := _get_frame_indices(path, image)[page or 0]) != image.tell():
                    image.seek(index)
                yield image
        except JaxcamError:
            raise
        # Pillow's parsers raise many exception types.
        except Exception as error:
            raise create_decode_error(path) from error
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit
