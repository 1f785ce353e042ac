"""Numbered images as the output of a video command."""

from fractions import Fraction
from itertools import islice

import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.io.video.encoders import Encoding
from jaxcam.io.video.reader import open_clip
from jaxcam.io.video.writer import open_writer
from tests.media import make_numbered_frames, make_video, probe_media

RAMP = np.linspace(0, 1, 36 * 64).reshape(36, 64, 1) * [200, 90, -150] + [30, 60, 220]
FRAMES = np.stack([RAMP - 5 * index for index in range(4)]).astype(np.uint8)


def write_sequence(source, pattern, frame_count=None, force=False, **encoding):
    clip = open_clip(source)
    with open_writer(pattern, clip.format, Encoding(**encoding), source=clip, force=force) as write:
        for frame in islice(clip.read_frames(), frame_count):
            write(frame)
    return [cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in list_files(pattern.parent)]


def list_files(directory):
    return sorted(directory.iterdir())


@pytest.mark.parametrize(
    ("suffix", "pix_fmt", "dtype"),
    [
        (".png", "yuv420p", np.uint8),
        (".tif", "yuv420p10le", np.uint16),
        (".jpg", "yuv420p10le", np.uint8),
    ],
)
def test_images_have_the_colours_and_depth_of_the_video(tmp_path, caplog, suffix, pix_fmt, dtype):
    source = make_video(tmp_path / "in.mp4", FRAMES, pix_fmt=pix_fmt, context={"colorspace": 1})
    images = np.stack(write_sequence(source, tmp_path / f"out/f_%03d{suffix}"))
    assert [path.stem for path in list_files(tmp_path / "out")] == [f"f_00{n}" for n in range(1, 5)]
    assert images.dtype == dtype
    rgb = images[..., ::-1] * (255 / np.iinfo(dtype).max)
    assert np.abs(rgb - probe_media(source).rgb).mean() < 1.5
    assert len(caplog.records) == caplog.text.count("writing 8") == (suffix == ".jpg")


def test_images_are_upright_with_square_pixels(tmp_path):
    context = {"sample_aspect_ratio": Fraction(3, 2)}
    source = make_video(tmp_path / "in.mp4", FRAMES, rotation=(90,), context=context)
    expected = np.rot90(cv2.resize(probe_media(source).rgb[0], (96, 36)))
    image = write_sequence(source, tmp_path / "out/%d.png")[0]
    assert np.abs(image[..., ::-1].astype(int) - expected).mean() < 1


def test_image_directory_round_trips_exactly_with_alpha(tmp_path):
    images = np.random.default_rng(0).integers(0, 2**16, (2, 9, 11, 4), np.uint16)
    for index, image in enumerate(images):
        cv2.imwrite(str(tmp_path / f"{index}.png"), image)
    np.testing.assert_array_equal(write_sequence(tmp_path, tmp_path / "out/%d.png"), images)
    with pytest.raises(JaxcamError, match="among the input images"):
        write_sequence(tmp_path, tmp_path / "new%d.png", force=True)


def test_omitted_audio_and_variable_rate_are_reported(tmp_path, caplog):
    source = make_video(tmp_path / "in.mp4", FRAMES, sound="aac", stamps=[0, 1000, 2000, 9000])
    write_sequence(source, tmp_path / "out/%d.png")
    assert "cannot store the audio tracks" in caplog.text
    assert "cannot store the variable frame rate" in caplog.text


def test_force_replaces_the_whole_sequence_and_nothing_else(tmp_path):
    source, pattern = make_video(tmp_path / "in.mp4", FRAMES), tmp_path / "out/%02d.png"
    write_sequence(source, pattern)
    (tmp_path / "out/2019.png").write_bytes((tmp_path / "out/01.png").read_bytes())
    with pytest.raises(JaxcamError, match=r"01\.png exists"):
        write_sequence(source, pattern)
    write_sequence(source, pattern, frame_count=2, force=True)
    assert [path.stem for path in list_files(pattern.parent)] == ["01", "02", "2019"]


def test_failure_leaves_the_previous_sequence(tmp_path):
    pattern = tmp_path / "out/%d.png"
    before = write_sequence(make_video(tmp_path / "in.mp4", FRAMES), pattern)
    (tmp_path / "in").mkdir()
    for index, width in enumerate((64, 64, 32)):
        cv2.imwrite(str(tmp_path / f"in/{index}.png"), make_numbered_frames(1, width)[0])
    with pytest.raises(JaxcamError, match="is 32x36"):
        write_sequence(tmp_path / "in", pattern, force=True)
    after = [cv2.imread(str(path)) for path in list_files(pattern.parent)]
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize(
    ("name", "encoding", "message"),
    [("%d.png", {"crf": 10}, "apply to video files"), ("one.png", {}, "%04d")],
)
def test_invalid_sequence_is_rejected(tmp_path, name, encoding, message):
    source = make_video(tmp_path / "in.mp4", FRAMES)
    with pytest.raises(JaxcamError, match=message):
        write_sequence(source, tmp_path / name, **encoding)
