"""The interpolate and extrapolate commands, with stubs for the network."""

import struct
import zlib
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.interpolation import inference, pipeline
from tests.commands import dispatch_command, run_main
from tests.media import make_numbered_frames, make_video, probe_media


class RepeatingSynthesizer:
    can_extrapolate = False

    def synthesize_frames(self, requests):
        for request in requests:
            yield request.context, iter([request.pair[0].planes for _ in request.times])


@pytest.fixture(autouse=True)
def settings(monkeypatch, tmp_path):
    """The (quality, dtype) of each call to a stub."""
    calls = []

    def blend_images(a, b, t, quality, weights, dtype):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        calls.append((quality, dtype))
        return np.rint((1 - t) * a + t * b).astype(a.dtype)

    def create_synthesizer(video, model, quality, dtype, times_per_pair):
        calls.append((quality, dtype))
        return RepeatingSynthesizer()

    monkeypatch.setattr(pipeline, "create_synthesizer", create_synthesizer)
    monkeypatch.setattr(inference, "interpolate", blend_images)
    monkeypatch.setattr(inference, "extrapolate", partial(blend_images, t=2.0))
    monkeypatch.chdir(tmp_path)
    for name, level in (("a.png", 40), ("b.png", 120)):
        cv2.imwrite(name, np.full((6, 8, 3), (level, 10, 20), np.uint8))
    return calls


def run_command(line):
    return dispatch_command(*line.split())


def read_image(path):
    return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)


def test_failed_video_does_not_stop_the_batch(capsys, caplog, settings):
    make_video("in.mp4", make_numbered_frames(10))
    assert run_command("interpolate gone.avi in.mp4 -o out --fps 59.94 --dtype bfloat16") == 1
    assert settings == [("fast", "bfloat16")]
    assert capsys.readouterr().out == "out/in.mp4: 20 frames at 59.94 fps\n"
    assert caplog.messages == ["gone.avi does not exist"]
    assert len(probe_media("out/in.mp4").frames) == 20


@pytest.mark.parametrize(
    ("line", "blue"), [("interpolate", 80), ("interpolate --time 0.25", 60), ("extrapolate", 200)]
)
def test_image_pair_produces_one_image(line, blue, settings):
    assert run_command(f"{line} a.png b.png -o c.png") == 0
    assert (read_image("c.png") == (blue, 10, 20)).all()
    assert settings == [("best", "float32")]
    with pytest.raises(JaxcamError, match="--force"):
        run_command(f"{line} a.png b.png -o c.png")
    assert run_command(f"{line} a.png b.png -o c.png --force --dtype bfloat16") == 0
    assert settings[1:] == [("best", "bfloat16")]


def test_factor_writes_numbered_images_to_a_directory():
    run_command("interpolate a.png b.png -o out --factor 4")
    blues = {path.name: read_image(path)[0, 0, 0] for path in Path("out").iterdir()}
    assert blues == {"01.png": 60, "02.png": 80, "03.png": 100}


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3), (6, 8, 4)])
def test_bit_depth_and_channels_are_preserved(shape, dtype, suffix):
    image = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    cv2.imwrite(f"in.{suffix}", image)
    run_command(f"interpolate in.{suffix} in.{suffix} -o c.png")
    np.testing.assert_array_equal(read_image("c.png"), read_image(f"in.{suffix}"), strict=True)


def test_mixed_formats_are_promoted(caplog):
    cv2.imwrite("grey.png", np.full((6, 8), 100, np.uint8))
    cv2.imwrite("rgba16.png", np.full((6, 8, 4), (100, 300, 500, 1), np.uint16))
    run_command("interpolate grey.png rgba16.png -o c.png")
    assert (read_image("c.png") == (12900, 13000, 13100, 32768)).all()
    run_command("interpolate grey.png rgba16.png -o c.bmp")
    assert (read_image("c.bmp") == (50, 51, 51)).all()
    assert len(caplog.messages) == 2


@pytest.mark.parametrize("channels", [3, 4])
def test_exif_orientation_is_applied(channels):
    image = np.random.default_rng(0).integers(255, size=(6, 8, channels), dtype=np.uint8)
    png = cv2.imencode(".png", image)[1].tobytes()
    # One tag: orientation 6, a clockwise rotation.
    chunk = b"eXIfMM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, 6, 0, 0)
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("in.png").write_bytes(png[:33] + chunk + png[33:])
    run_command("interpolate in.png in.png -o c.png")
    np.testing.assert_array_equal(read_image("c.png"), np.rot90(image, -1))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("interpolate a.png small.png -o c.png", "a.png is 8x6, but small.png is 4x3"),
        ("extrapolate a.png gone.png -o c.png", "gone.png does not exist"),
        ("extrapolate a.png b.png -o b.png --force", "never overwritten"),
        ("interpolate a.png b.png -o a.png --force", "never overwritten"),
        ("interpolate a.png b.png -o c.mp4", "must end in"),
        ("interpolate a.png -o c.png", "exactly two"),
        ("interpolate a.png b.png -o c.png --time nan", "from 0 to 1"),
        ("interpolate a.png b.png -o c.png --factor 3", "need a directory"),
        ("interpolate a.png b.png -o out --factor 2.5", "integer"),
        ("interpolate a.png b.png -o c.png --fps 60", "for videos"),
        ("interpolate in.mp4 -o out.mp4 --time 0.5", "for two images"),
    ],
)
def test_invalid_arguments_raise_before_inference(line, message, settings):
    cv2.imwrite("small.png", np.zeros((3, 4), np.uint8))
    with pytest.raises(JaxcamError, match=message):
        run_command(line)
    assert not settings


def test_invalid_factor_prints_one_error_for_all_inputs():
    result = run_main("interpolate", "a.mp4", "b.mp4", "-o", "out", "--factor", "0")
    assert result.returncode == 1
    assert result.stderr == "jaxcam: factor must be from 1 to 100, got 0\n"


def test_range_is_written_as_a_sequence_that_a_batch_records():
    Path("in").mkdir()
    make_video("in/a.mp4", make_numbered_frames(12), options={"crf": "0"})
    line = "interpolate in -o out --format png --factor 1 --start 0.2 --end"
    assert run_main(*line.split(), "0.3").returncode == 0
    images = [cv2.imread(f"out/a/{number:06}.png") for number in (1, 2, 3)]
    np.testing.assert_allclose(images, make_numbered_frames(12)[6:9], atol=2)
    assert "already up to date" in run_main(*line.split(), "0.3").stderr
    assert "with other options" in run_main(*line.split(), "0.25").stderr
    assert run_main(*line.split(), "0.25", "--force").returncode == 0
    assert sorted(path.name for path in Path("out/a").iterdir()) == ["000001.png", "000002.png"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.png b.png -o c.png --start 1", "--start applies only to video"),
        ("in.mp4 -o out.mp4 --folder-fps 24", "--folder-fps .* is a video"),
        ("in.mp4 -o out.mp4 --format png", "--format needs a directory"),
        ("in.mp4 -o out --format gif", "--format must be one of"),
    ],
)
def test_option_that_would_be_ignored_is_rejected(line, message):
    make_video("in.mp4", make_numbered_frames(2))
    with pytest.raises(JaxcamError, match=message):
        run_command(f"interpolate {line}")


def test_videos_beside_thumbnails_are_processed_or_named():
    Path("card").mkdir()
    for name in ("a.png", "b.png"):
        Path(name).rename(f"card/{name}")
    Path("card/notes.dat").write_bytes(bytes(range(256)))
    make_video(Path("card/clip.mp4"), make_numbered_frames(3))
    assert "card/clip.mp4" in run_main("interpolate", "card", "-o", "images.mp4").stderr
    Path("card/clip.mp4").rename("card/clip.insv")
    assert (
        run_main("interpolate", "card", "-o", "out").stdout == "out/clip.mp4: 6 frames at 60 fps\n"
    )
