"""Selects the EXIF data of a source image that is true of an output, and encodes it."""

import logging
import struct
from pathlib import Path

from PIL import Image
from PIL.ExifTags import IFD, Base

from jaxcam.errors import JaxcamError
from jaxcam.io.image_headers import open_header
from jaxcam.io.location import contains_location, warn_location_omitted

_log = logging.getLogger(__name__)

# An allowlist, because this directory also has a TIFF's layout, XMP and IPTC.
_KEPT_MAIN_TAGS = (
    *(Base.ImageDescription, Base.Make, Base.Model, Base.Software, Base.DateTime, Base.Artist),
    *(Base.Copyright, Base.XResolution, Base.YResolution, Base.ResolutionUnit),
    *(Base.ExposureTime, Base.FNumber, Base.ISOSpeedRatings, Base.FocalLength),
)
_SUBJECT_AREA_TAG = 0x9214
# A maker note can contain a location and absolute offsets. The rest describe the source's pixels.
_OMITTED_EXIF_TAGS = (
    *(Base.MakerNote, IFD.Interop, _SUBJECT_AREA_TAG, Base.SubjectLocation),
    *(Base.CompressedBitsPerPixel, Base.ComponentsConfiguration),
)
_GPS_LATITUDE_TAG = 2
_GEOTIFF_KEYS_TAG = 34735
_EXIF_PREFIX = b"Exif\0\0"
_TIFF_HEADER = b"II*\0"
_TIFF_HEADER_SIZE = 8
_ENTRY_SIZE = 12


def read_output_exif(
    source: Path, page: int | None, shape_hw: tuple[int, ...], *, keep_location: bool
) -> Image.Exif | None:
    """Returns the EXIF data for an upright output of `shape_hw`, or None if `source` has none."""
    try:
        with open_header(source, page) as image:
            main, details, gps = _read_directories(image, source)
            xmp = image.info.get("xmp") or b""
            if image.format == "TIFF":
                # ImageJ and OME describe the layout of the file here.
                main.pop(Base.ImageDescription, None)
        has_other_location = _GEOTIFF_KEYS_TAG in main or _is_location_text(xmp)
        main = {tag: value for tag, value in main.items() if tag in _KEPT_MAIN_TAGS}
        details = {tag: value for tag, value in details.items() if tag not in _OMITTED_EXIF_TAGS}
        if not keep_location:
            has_comment = _remove_location_text(main) | _remove_location_text(details)
            if _GPS_LATITUDE_TAG in gps or has_comment or has_other_location:
                warn_location_omitted(source)
            gps = {}
        elif has_other_location and _GPS_LATITUDE_TAG not in gps:
            _log.warning("%s: its location is in XMP or GeoTIFF tags, which are omitted", source)
        return _build_exif(main, details, gps, shape_hw)
    except JaxcamError:
        _log.warning("%s has damaged EXIF data, which is omitted", source)
        return None


def encode_exif(exif: Image.Exif) -> bytes:
    """Returns `exif` as the TIFF structure that JPEG, PNG and WebP embed."""
    return exif.tobytes().removeprefix(_EXIF_PREFIX)


def add_exif_to_tiff(tiff: bytes, exif: Image.Exif) -> bytes:
    """Appends a directory with the entries of both, since tifffile writes no EXIF directory.

    `tiff` is a little-endian classic TIFF of one page.
    """
    tiff += bytes(len(tiff) % 2)
    appended = exif.tobytes(len(tiff))[len(_EXIF_PREFIX) + _TIFF_HEADER_SIZE :]
    data = tiff + appended + bytes(len(appended) % 2)
    (first_offset,) = struct.unpack_from("<I", tiff, len(_TIFF_HEADER))
    entries = _read_entries(data, first_offset) | _read_entries(data, len(tiff))
    directory = [struct.pack("<H", len(entries)), *(entries[tag] for tag in sorted(entries))]
    header = _TIFF_HEADER + struct.pack("<I", len(data))
    return b"".join([header, data[_TIFF_HEADER_SIZE:], *directory, bytes(4)])


def _read_entries(data: bytes, offset: int) -> dict[int, bytes]:
    """Returns the encoded entries of the directory at `offset`, by tag."""
    (count,) = struct.unpack_from("<H", data, offset)
    starts = range(offset + 2, offset + 2 + count * _ENTRY_SIZE, _ENTRY_SIZE)
    return {struct.unpack_from("<H", data, i)[0]: data[i : i + _ENTRY_SIZE] for i in starts}


def _read_directories(image: Image.Image, path: Path) -> tuple[dict, dict, dict]:
    """Returns the main, EXIF and GPS directories."""
    # PNG's own method decodes every pixel, to reach a chunk that may follow them.
    is_absent = image.format == "PNG" and b"eXIf" not in path.read_bytes()
    exif = Image.Image.getexif(image) if is_absent else image.getexif()
    return dict(exif), dict(exif.get_ifd(IFD.Exif)), dict(exif.get_ifd(IFD.GPSInfo))


def _is_location_text(value: object) -> bool:
    # Removing NUL bytes also decodes the ASCII characters of UTF-16.
    text = value.decode("latin_1").replace("\0", "") if isinstance(value, bytes) else value
    return isinstance(text, str) and contains_location(text)


def _remove_location_text(directory: dict) -> bool:
    """Returns whether any entry was removed."""
    tags = [tag for tag, value in directory.items() if _is_location_text(value)]
    for tag in tags:
        del directory[tag]
    return bool(tags)


def _build_exif(
    main: dict, details: dict, gps: dict, shape_hw: tuple[int, ...]
) -> Image.Exif | None:
    if not (main or details or gps):
        return None
    exif = Image.Exif()
    exif.endian = "<"
    exif.update(main)
    exif[Base.Orientation] = 1
    if details:
        height, width = shape_hw
        exif[IFD.Exif] = details | {Base.ExifImageWidth: width, Base.ExifImageHeight: height}
    if gps:
        exif[IFD.GPSInfo] = gps
    try:
        exif.tobytes()
    # Pillow raises many exception types for a value that does not fit its tag.
    except Exception as error:
        raise JaxcamError("invalid EXIF data") from error
    return exif
