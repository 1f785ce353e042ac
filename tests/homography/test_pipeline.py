import json
import struct
import zlib
from itertools import combinations_with_replacement

import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.homography.coverage import Rectangle, find_common_rectangle
from jaxcam.homography.pipeline import OutputOptions, run_image_pipeline
from jaxcam.homography.warping import FrameWarper, PlaneFormat
from tests.homography.fakes import (
    PERSPECTIVE,
    build_translation,
    load_image,
    make_fake_estimator,
    render_scene,
    save_image,
)

pytestmark = pytest.mark.unoptimized


def warp_image(image, matrix, window, **plane_format):
    warper = FrameWarper(window, [PlaneFormat(**plane_format)], is_single_frame=True)
    [(_, [warped])] = warper.warp_frames([(None, [image], matrix)])
    return warped


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_output_keeps_bit_depth_and_channels(tmp_path, channels, dtype, suffix):
    a = save_image(tmp_path / "a.jpg", render_scene())
    b = save_image(tmp_path / f"b{suffix}", render_scene(PERSPECTIVE, (70, 90), channels, dtype))
    output = OutputOptions(directory=tmp_path / "out", crop=True)
    x, y, width, height = run_image_pipeline([a, b], make_fake_estimator(PERSPECTIVE), output).crop
    window = np.s_[y : y + height, x : x + width]
    assert width * height > 0.75 * 96 * 64
    np.testing.assert_array_equal(load_image(tmp_path / "out/a.png"), load_image(a)[window])
    actual = load_image(tmp_path / "out" / b.name)
    expected = render_scene(channels=channels, dtype=dtype)[window]
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    error = np.abs(actual.astype(float) - expected) / np.iinfo(dtype).max
    assert error.mean() < 0.003
    assert error.max() < 0.04


@pytest.mark.parametrize("sign", [1, -1])
def test_uncovered_pixels_are_transparent_black(sign):
    matrix, expected = build_translation(5, -3), render_scene(channels=4)
    actual = warp_image(render_scene(matrix, channels=4), sign * matrix, Rectangle(0, 0, 96, 64))
    expected[:3] = expected[:, -5:] = 0
    np.testing.assert_array_equal(actual, expected)


def test_warp_matches_opencv_cubic_and_saturates_at_the_white_level():
    plane = 1023 * np.random.default_rng(0).integers(2, size=(70, 90), dtype=np.uint16)
    actual = warp_image(plane, PERSPECTIVE, Rectangle(8, 0, 70, 56), white_level=1023)
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    expected = cv2.warpPerspective(plane, PERSPECTIVE, (78, 56), flags=flags)[:, 8:]
    assert expected.max() > 1100
    np.testing.assert_allclose(actual, np.minimum(expected, 1023), atol=1)


@pytest.mark.parametrize("multiple", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_common_rectangle_matches_exhaustive_search(seed, multiple):
    sigmas = [[0.1, 0.1, 1], [0.1, 0.1, 1], [0.005, 0.005, 0]]
    matrices = np.eye(3) + np.random.default_rng(seed).normal(0, sigmas, (3, 3, 3))
    pixels = np.stack(np.meshgrid(np.arange(15.0), np.arange(12.0)), axis=-1)
    mapped = np.array([cv2.perspectiveTransform(pixels, matrix) for matrix in matrices])
    is_covered = ((mapped >= -0.5) & (mapped <= (14.5, 11.5))).all(axis=(0, 3))
    expected_area = max(
        (bottom - top) * (right - left)
        for top, bottom in combinations_with_replacement(range(0, 13, multiple), 2)
        for left, right in combinations_with_replacement(range(0, 16, multiple), 2)
        if is_covered[top:bottom, left:right].all()
    )
    # A matrix and its negative are the same mapping.
    footprints = [(matrix, (12, 15)) for matrix in (matrices[0], -matrices[1], matrices[2])]
    x, y, width, height = find_common_rectangle(footprints, (12, 15), multiple=multiple)
    assert is_covered[y : y + height, x : x + width].sum() == width * height == expected_area


def test_disjoint_images_cannot_be_cropped():
    footprints = [(build_translation(x, 0), (10, 10)) for x in (6, -6)]
    with pytest.raises(JaxcamError, match="no common area"):
        find_common_rectangle(footprints, (10, 10))


def test_untrusted_image_is_excluded_from_outputs_and_crop(tmp_path, caplog):
    sources = [save_image(tmp_path / f"{name}.png", render_scene()) for name in "abc"]
    directory, estimate = tmp_path / "out", make_fake_estimator(None, build_translation(2, 0))
    run_image_pipeline(sources, estimate, OutputOptions(directory=directory, crop=True))
    assert sorted(path.name for path in directory.iterdir()) == ["a.png", "c.png", "matrices.json"]
    report = json.loads((directory / "matrices.json").read_text())
    assert report["crop"] == {"x": 0, "y": 0, "width": 94, "height": 64}
    assert [record["trusted"] for record in report["images"]] == [True, False, True]
    assert report["images"][1]["output"] is None
    assert ["b.png does not match" in line for line in caplog.messages] == [True]


def test_duplicate_names_get_an_index_prefix(tmp_path):
    names = "x/a.png", "y/a.png", "y/A.jpg"
    sources = [save_image(tmp_path / name, render_scene()) for name in names]
    estimate = make_fake_estimator(*[PERSPECTIVE] * 4)
    report = run_image_pipeline(sources, estimate, OutputOptions(directory=tmp_path / "out"))
    assert [view.output.name for view in report.views] == ["0-a.png", "1-a.png", "2-A.png"]
    with pytest.raises(JaxcamError, match="several images"):
        run_image_pipeline(sources, estimate, OutputOptions(), reference="a.png")
    report = run_image_pipeline(sources, estimate, OutputOptions(), reference=str(sources[1]))
    assert report.reference_index == 1


def test_exif_orientation_is_applied(tmp_path):
    upright = render_scene(channels=4)
    png = cv2.imencode(".png", np.rot90(upright))[1].tobytes()
    # One tag, orientation 6: rotate clockwise.
    chunk = b"eXIfMM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, 6, 0, 0)
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "b.png").write_bytes(png[:33] + chunk + png[33:])
    sources = [save_image(tmp_path / "a.png", upright), tmp_path / "b.png"]
    run_image_pipeline(
        sources, make_fake_estimator(np.eye(3)), OutputOptions(file=tmp_path / "c.png")
    )
    np.testing.assert_array_equal(load_image(tmp_path / "c.png"), upright)


def test_corrupt_image_leaves_no_outputs(tmp_path):
    sources = [save_image(tmp_path / f"{name}.png", render_scene()) for name in "abc"]
    sources[2].write_text("no image")
    output = OutputOptions(directory=tmp_path / "out")
    with pytest.raises(JaxcamError, match="not an image"):
        run_image_pipeline(sources, make_fake_estimator(PERSPECTIVE), output)
    assert not output.directory.exists()
