"""HEIC, AVIF, multi-page files and EXIF data, against Pillow and the formats' own libraries."""

import av
import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageOps
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational

from jaxcam import JaxcamError
from jaxcam.io.image_headers import count_pages
from jaxcam.io.image_writer import write_image
from jaxcam.io.images import read_channels, read_image, read_luma
from jaxcam.io.video.reader import open_clip
from tests.io.test_round_trip import assert_frames_close, transcode_video

LATITUDE = 48.0, 51.0, 27.0
ROWS, COLUMNS = np.indices((48, 64))
RGBA = np.dstack([5 * ROWS, 3 * COLUMNS, 0 * ROWS + 40, 2 * (ROWS + COLUMNS)]).astype(np.uint8)
RGB = np.ascontiguousarray(RGBA[..., :3])


def build_exif(orientation=1):
    exif = Image.Exif()
    exif.update({Base.Make: "Canon", Base.Orientation: orientation})
    exif[IFD.Exif] = {
        Base.ExposureTime: IFDRational(1, 250),
        Base.ExposureBiasValue: IFDRational(-2, 3),
        Base.ExifImageWidth: 64,
        Base.MakerNote: b"private",
    }
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: LATITUDE}
    return exif


def save_image(path, pixels, orientation=1):
    image, exif = Image.fromarray(pixels), build_exif(orientation).tobytes()
    if path.suffix == ".heic":
        heif = pillow_heif.from_bytes(image.mode, image.size, image.tobytes())
        heif.save(path, quality=95, exif=exif)
    else:
        image.save(path, exif=exif, **({} if path.suffix == ".tif" else {"quality": 95}))
    return path


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
@pytest.mark.parametrize(
    ("orientation", "pixels"),
    [(1, RGBA), (6, RGBA), (1, RGB[..., 0]), *((n, RGB) for n in range(2, 9))],
)
def test_heic_and_avif_are_read_upright(tmp_path, suffix, orientation, pixels):
    path = save_image(tmp_path / f"a{suffix}", pixels, orientation)
    image = Image.fromarray(pixels)
    image.getexif()[Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(image)
    assert_frames_close(read_channels(path)[None], np.atleast_3d(upright)[None])
    assert_frames_close(read_image(path)[None], np.array(upright.convert("RGB"))[None])
    assert_frames_close(read_luma(path)[None], np.array(upright.convert("L"))[None])


@pytest.mark.parametrize("name", ["10.heic", "10.avif", "12.avif"])
def test_high_depth_is_scaled_to_16_bits(tmp_path, name):
    path, depth, pixels = tmp_path / name, int(name[:2]), RGB.astype(np.uint16) * 257
    if path.suffix == ".heic":
        pillow_heif.from_bytes("RGB;16", (64, 48), pixels.tobytes()).save(path, quality=95)
    else:
        cv2.imwrite(str(path), pixels[..., ::-1] >> (16 - depth), [cv2.IMWRITE_AVIF_DEPTH, depth])
    assert_frames_close(read_image(path)[None], pixels[None], tolerance=3 * 257)


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_truncated_heic_or_avif_is_rejected(tmp_path, suffix):
    path = save_image(tmp_path / f"a{suffix}", RGB)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(JaxcamError, match="truncated or damaged"):
        read_image(path)


@pytest.mark.parametrize("suffix", [".tif", ".png", ".webp"])
@pytest.mark.parametrize("pixels", [RGB, RGBA | 1])
def test_every_page_is_read_and_none_is_ignored(tmp_path, suffix, pixels):
    path, pages = tmp_path / f"a{suffix}", [np.roll(pixels, 9 * index, 0) for index in range(3)]
    first, *others = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=others, lossless=True)
    np.testing.assert_array_equal([read_channels(path, i) for i in range(count_pages(path))], pages)
    for read in (read_channels, read_image, read_luma, lambda path: open_clip(path.parent)):
        with pytest.raises(JaxcamError, match="has 3 pages"):
            read(path)


def test_tiff_thumbnail_is_not_a_page(tmp_path):
    pixels = RGB.astype(np.uint16) * 257
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(pixels)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), pixels)


@pytest.mark.parametrize("keep_location", [False, True])
@pytest.mark.parametrize(
    ("source_suffix", "suffix"),
    [(".jpg", ".tif"), (".heic", ".png"), (".avif", ".webp"), (".tif", ".jpg"), (".png", ".tif")],
)
def test_exif_is_copied_and_made_true(tmp_path, caplog, source_suffix, suffix, keep_location):
    source, target = save_image(tmp_path / f"a{source_suffix}", RGB, 6), tmp_path / f"b{suffix}"
    write_image(target, RGB[:20, :30], metadata_source=source, keep_location=keep_location)
    assert ("--keep-location" in caplog.text) != keep_location
    with Image.open(target) as result:
        exif = result.getexif()
        assert (exif[Base.Make], exif[Base.Orientation]) == ("Canon", 1)
        assert exif.get_ifd(IFD.Exif) == {
            Base.ExposureTime: pytest.approx(1 / 250),
            Base.ExposureBiasValue: pytest.approx(-2 / 3),
            Base.ExifImageWidth: 30,
            Base.ExifImageHeight: 20,
        }
        latitude = exif.get_ifd(IFD.GPSInfo).get(GPS.GPSLatitude)
        assert latitude == (LATITUDE if keep_location else None)
        assert_frames_close(np.array(result)[None], RGB[None, :20, :30])


def test_location_in_xmp_or_a_comment_is_omitted(tmp_path, caplog):
    exif = Image.Exif()
    exif.update({Base.Make: "Canon", Base.ImageDescription: "at 48.85770, 2.29500"})
    for name, metadata in (("a", {"exif": exif}), ("b", {"xmp": b'exif:GPSLatitude="48.85770N"'})):
        Image.fromarray(RGB).save(source := tmp_path / f"{name}.jpg", **metadata)
        write_image(target := tmp_path / f"{name}.png", RGB, metadata_source=source)
        assert b"48.8577" not in target.read_bytes()
        assert f"{source} records a location" in caplog.text


def test_image_directory_keeps_alpha(tmp_path):
    (directory := tmp_path / "frames").mkdir()
    Image.fromarray(RGBA).save(directory / "0.png")
    Image.fromarray(RGB).save(directory / "1.png")
    transcode_video(directory, ".mkv")
    with av.open(str(tmp_path / "copy.mkv")) as result:
        first, second = (frame.to_ndarray(format="rgba") for frame in result.decode(video=0))
    np.testing.assert_array_equal(first, RGBA)
    np.testing.assert_array_equal(second, np.dstack([RGB, np.full_like(ROWS, 255)]))
