"""Location is omitted by default. Other metadata is kept, or its loss is reported."""

import struct
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

import jaxcam
from jaxcam.io.location import is_location_tag
from jaxcam.io.video.encoders import Encoding
from jaxcam.io.video.reader import open_clip
from jaxcam.io.video.writer import open_writer
from tests.io.test_round_trip import SUFFIXES, assert_frames_close, transcode_video
from tests.media import make_numbered_frames, make_video, probe_media

LOCATION = "+48.8577+002.2950/"
APPLE_TAGS = {
    "com.apple.quicktime.make": "Apple",
    "com.apple.quicktime.model": "iPhone 15",
    "com.apple.quicktime.creationdate": "2024-01-24T15:50:14+0100",
}
FRAMES = make_numbered_frames(3)


def merge_tracks(target, *sources, stream_tags=None, chapter_tags=None):
    containers = [av.open(str(source)) for source in sources]
    with av.open(str(target), "w") as output:
        if chapter_tags:
            span = {"id": 1, "start": 0, "end": 50, "time_base": Fraction(1, 1000)}
            output.set_chapters([span | {"metadata": chapter_tags}])
        streams = [output.add_stream_from_template(c.streams[0], opaque=True) for c in containers]
        for stream in streams:
            stream.metadata.update(stream_tags or {})
        for container, stream in zip(containers, streams, strict=True):
            with container:
                for packet in container.demux():
                    if packet.size:
                        packet.stream = stream
                        output.mux(packet)
    return target


def encode_box(box_type, body):
    return (8 + len(body)).to_bytes(4) + box_type + body


def add_sample_entry_boxes(path, boxes):
    """For a file with one track, whose `moov` is last."""
    data = bytearray(path.read_bytes())
    offset = data.rindex(b"moov")
    for box_type in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        offset = data.index(box_type, offset)
        size = int.from_bytes(data[offset - 4 : offset])
        data[offset - 4 : offset] = (size + len(boxes)).to_bytes(4)
    offset = data.index(b"avcC", offset) - 4
    path.write_bytes(data[:offset] + boxes + data[offset:])
    return path


def make_spherical_video(path):
    pose = encode_box(b"prhd", struct.pack(">4i", 0, 90 << 16, -10 << 16, 5 << 16))
    bounds = encode_box(b"equi", struct.pack(">5I", 0, 1 << 20, 2 << 20, 3 << 20, 4 << 20))
    sv3d = encode_box(b"svhd", bytes(5)) + encode_box(b"proj", pose + bounds)
    boxes = encode_box(b"st3d", bytes([0, 0, 0, 0, 1])) + encode_box(b"sv3d", sv3d)
    return add_sample_entry_boxes(make_video(path, FRAMES), boxes)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("key", ["location", "com.apple.quicktime.location.ISO6709"])
def test_location_is_kept_only_on_request(tmp_path, caplog, suffix, key):
    muxer = {} if key == "location" else {"movflags": "use_metadata_tags"}
    source = make_video(tmp_path / "in.mp4", FRAMES, tags={key: LOCATION}, muxer=muxer)
    assert not [name for name in transcode_video(source, suffix).tags if "location" in name]
    assert caplog.text.count("--keep-location") == 1
    (tmp_path / f"copy{suffix}").unlink()
    caplog.clear()
    tags = transcode_video(source, suffix, keep_location=True).tags
    assert tags[key.lower()].startswith("+48.857")
    assert not caplog.text


def test_location_in_streams_chapters_and_subtitles_is_omitted(tmp_path, caplog):
    for name, text in (("gps", "[latitude: 48.8577] [longitude: 2.295]"), ("speech", "hello")):
        (tmp_path / f"{name}.srt").write_text(f"1\n00:00:00,010 --> 00:00:00,050\n{text}\n")
    parts = make_video(tmp_path / "plain.mp4", FRAMES), *tmp_path.glob("*.srt")
    tags = {"GPSLatitude": "48.8577", "comment": f"at {LOCATION}", "title": "Tower"}
    source = merge_tracks(tmp_path / "in.mkv", *parts, stream_tags=tags, chapter_tags=tags)
    transcode_video(source, ".mkv")
    data = (tmp_path / "copy.mkv").read_bytes()
    assert (b"48.8577" in data, b"hello" in data, b"Tower" in data) == (False, True, True)
    assert "can reveal a location" in caplog.text
    (tmp_path / "copy.mkv").unlink()
    transcode_video(source, ".mkv", keep_location=True)
    assert b"[latitude: 48.8577]" in (tmp_path / "copy.mkv").read_bytes()


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("RECORDING_LOCATION", "Paris", True),
        ("comment", "48.85770, 2.29500", True),
        ("xmp", '<x exif:GPSLatitude="48,51.4N"/>', True),
        ("title", "Long take at the location", False),
        ("com.apple.quicktime.creationdate", "2024-01-24T15:50:14+0100", False),
        ("bit_allocation", "1.5", False),
    ],
)
def test_location_tag_detection(key, value, expected):
    assert is_location_tag(key, value) == expected


def test_data_track_omission_is_reported(tmp_path, caplog):
    with (
        av.open(str(make_video(tmp_path / "plain.mp4", FRAMES))) as plain,
        av.open(str(tmp_path / "in.ts"), "w") as output,
    ):
        video = output.add_stream_from_template(plain.streams[0])
        telemetry = av.Packet(b"GPS5 48.8577")
        telemetry.stream, telemetry.time_base = output.add_data_stream("klv"), Fraction(1, 30)
        telemetry.pts = telemetry.dts = 0
        output.mux(telemetry)
        for packet in plain.demux():
            if packet.size:
                packet.stream = video
                output.mux(packet)
    transcode_video(tmp_path / "in.ts", ".mp4")
    assert b"48.8577" not in (tmp_path / "copy.mp4").read_bytes()
    assert "data tracks" in caplog.text


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_apple_tags_are_preserved(tmp_path, suffix):
    tags, muxer = APPLE_TAGS | {"title": "Café"}, {"movflags": "use_metadata_tags"}
    source = make_video(tmp_path / "in.mov", FRAMES, tags=tags, muxer=muxer, sound="aac")
    after = transcode_video(source, suffix)
    assert tags.items() <= after.tags.items()
    assert_frames_close(after.rgb, FRAMES)
    assert b" " * 50 not in (tmp_path / f"copy{suffix}").read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_spherical_and_stereo_metadata_is_preserved(tmp_path, caplog, suffix):
    source = make_spherical_video(tmp_path / "in.mp4")
    before, after = probe_media(source).side_data, transcode_video(source, suffix).side_data
    assert after["STEREO3D"] == before["STEREO3D"]
    assert (after["SPHERICAL"], caplog.text) == (before["SPHERICAL"], "")
    assert b" " * 50 not in (tmp_path / f"copy{suffix}").read_bytes()


def test_stabilizing_spherical_or_stereo_video_is_rejected(tmp_path):
    with pytest.raises(jaxcam.JaxcamError, match="360-degree"):
        jaxcam.stabilize_video(make_spherical_video(tmp_path / "in.mp4"), tmp_path / "out.mp4")
    source = make_video(tmp_path / "in.mkv", FRAMES, tags={"stereo_mode": "left_right"})
    with pytest.raises(jaxcam.JaxcamError, match="is stereo video"):
        jaxcam.stabilize_video(source, tmp_path / "out.mp4")


@pytest.mark.parametrize(("left", "top"), [(6, 2), (5, 3)])
def test_clean_aperture_is_applied(tmp_path, left, top):
    frames = FRAMES.copy()
    frames[:, top : top + 28, left : left + 48] = np.arange(48)[:, None] * 5
    # The size and the offset of the centre, as rationals.
    clap = struct.pack(">8i", 48, 1, 28, 1, left - 8, 1, top - 4, 1)
    source = make_video(tmp_path / "in.mp4", frames, options={"crf": "1"})
    add_sample_entry_boxes(source, encode_box(b"clap", clap))
    expected = frames[:, top : top + 28, left : left + 48]
    assert_frames_close(transcode_video(source, ".mp4").rgb, expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_alpha_is_preserved_or_reported(tmp_path, caplog, suffix):
    rgba = np.full((36, 64, 4), (200, 80, 40, 255), np.uint8)
    rgba[:, :32, 3] = 60
    with av.open(str(tmp_path / "in.mov"), "w") as output:
        stream = output.add_stream("png", 30, width=64, height=36, pix_fmt="rgba")
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(rgba, "rgba")), *stream.encode()])
    after = transcode_video(tmp_path / "in.mov", suffix)
    assert ("cannot store transparency" in caplog.text) == (suffix == ".mp4")
    if suffix == ".webm":
        # PyAV's default VP9 decoder ignores alpha, so this also tests the reader's choice.
        after = transcode_video(tmp_path / "copy.webm", ".mov")
    if suffix != ".mp4":
        assert_frames_close(after.first.to_ndarray(format="rgba")[None], rgba[None], tolerance=4)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("source_suffix", [".mp4", ".mkv"])
def test_second_video_track_is_copied_or_reported(tmp_path, caplog, source_suffix, suffix):
    second = make_numbered_frames(9, 32, 24)
    parts = make_video(tmp_path / "a.mp4", FRAMES), make_video(tmp_path / "b.mp4", second)
    after = transcode_video(merge_tracks(tmp_path / f"in{source_suffix}", *parts), suffix)
    assert_frames_close(after.rgb, FRAMES)
    if suffix == ".webm":
        assert "cannot store video track 1" in caplog.text
        return
    with av.open(str(tmp_path / f"copy{suffix}")) as result:
        assert result.streams.best("video").index == 0
        frames = list(result.decode(video=1))
    assert_frames_close(np.stack([frame.to_ndarray(format="rgb24") for frame in frames]), second)
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(9) / 30, atol=1e-3)


@pytest.mark.parametrize("suffix", [".mov", ".mkv"])
@pytest.mark.parametrize(
    ("rate", "slowdown", "expected"),
    [(30, 1, "01:02:03:15"), (60, 1, "01:02:03:30"), (50, 1, None), (30, 2, None)],
)
def test_timecode_is_converted_or_reported(tmp_path, caplog, suffix, rate, slowdown, expected):
    source = make_video(tmp_path / "in.mov", FRAMES, tags={"timecode": "01:02:03:15"})
    clip, target = open_clip(source), tmp_path / f"out{suffix}"
    video = replace(clip.format, rate=Fraction(rate), tick_s=Fraction(1, rate))
    with open_writer(
        target, video, Encoding(), source=clip, slowdown=Fraction(slowdown)
    ) as write_frame:
        for index, frame in enumerate(clip.read_frames()):
            write_frame(frame._replace(pts=index, duration=1))
    with av.open(str(target)) as result:
        tags = {key.lower(): value for key, value in result.streams[0].metadata.items()}
    assert tags.get("timecode") == expected
    assert len(caplog.records) == caplog.text.count("timecode 01:02:03:15") == (expected is None)
