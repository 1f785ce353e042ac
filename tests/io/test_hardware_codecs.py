from dataclasses import replace

import av
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.io.images import get_rgb_format
from jaxcam.io.video import reader
from jaxcam.io.video.clip import Colour, ReadOptions
from jaxcam.io.video.encoders import Encoding, build_encoder_options, choose_pixel_format
from jaxcam.io.video.planes import convert_frames, get_planes
from jaxcam.io.video.reader import open_clip
from jaxcam.io.video.writer import open_writer
from tests.media import make_numbered_frames, make_video

pytestmark = pytest.mark.skipif(
    "h264_nvenc" not in av.codecs_available, reason="PyAV has no NVENC on this platform"
)
VIDEO = get_rgb_format(np.zeros((256, 256, 3), np.uint8), 30)


@pytest.mark.parametrize("name", ["h264_nvenc", "hevc_nvenc", "av1_nvenc"])
@pytest.mark.parametrize(
    ("crf", "key", "expected"), [(None, "cq", "19"), (23, "cq", "23"), (0, "tune", "lossless")]
)
def test_crf_maps_to_options_that_nvenc_declares(name, crf, key, expected):
    codec = av.Codec(name, "w")
    options = build_encoder_options(codec, Encoding(name, crf), VIDEO)
    assert options[key] == expected
    assert options.keys() <= {option.name for option in codec.create().supported_options.private}


def test_missing_device_is_named_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    writer = open_writer(tmp_path / "out.mp4", VIDEO, Encoding("h264_nvenc"))
    with pytest.raises(JaxcamError, match="hardware encoder h264_nvenc: no device"), writer:
        pass
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("hwaccel", "message"),
    [("cuda", "cannot decode with cuda: no device"), ("nonesuch", "hwaccel must be a device type")],
)
def test_missing_decoding_device_is_named(tmp_path, monkeypatch, hwaccel, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    source = make_video(tmp_path / "in.mp4", make_numbered_frames(2))
    with pytest.raises(JaxcamError, match=message):
        open_clip(source, options=ReadOptions(hwaccel=hwaccel))


def test_codec_without_a_hardware_decoder_is_decoded_in_software(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reader, "check_decoding_device", lambda _: None)
    source = make_video(tmp_path / "in.avi", make_numbered_frames(2), codec="ffvhuff")
    assert len(list(open_clip(source, options=ReadOptions(hwaccel="cuda")).read_frames())) == 2
    assert "cuda cannot decode the codec or size" in caplog.text


@pytest.mark.parametrize(
    ("pixel_format", "downloaded_format", "depth", "colour_range"),
    [("yuv420p", "nv12", 8, 1), ("yuvj420p", "nv12", 8, 2), ("yuv420p10le", "p010le", 10, 1)],
)
def test_frames_downloaded_from_a_decoder_convert_exactly(
    pixel_format, downloaded_format, depth, colour_range
):
    rng = np.random.default_rng(0)
    luma, u, v = (rng.integers(0, 2**depth, (side, side)) for side in (64, 32, 32))
    frame = av.VideoFrame(64, 64, downloaded_format)
    frame.color_range = colour_range
    # P010 stores its bits at the top of 16.
    for plane, values in zip(frame.planes, (luma, np.dstack([u, v])), strict=True):
        plane.update((values << (-depth % 8)).astype(np.min_scalar_type(2**depth - 1)).tobytes())
    video = replace(
        VIDEO, width=64, height=64, pixel_format=pixel_format, colour=Colour(colour_range)
    )
    [converted] = convert_frames([frame], video)
    assert all(map(np.array_equal, get_planes(converted), (luma, u, v)))


@pytest.mark.parametrize(("dtype", "expected"), [(np.uint8, "yuv420p"), (np.uint16, "p010le")])
def test_nvenc_gets_420_from_rgb_images(dtype, expected):
    video = get_rgb_format(np.zeros((256, 256, 3), dtype), 30)
    assert choose_pixel_format(av.Codec("hevc_nvenc", "w"), video, "mp4") == expected
