"""The properties that are preserved by decoding a video and encoding it again."""

import os
import struct
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from jaxcam.io.video.encoders import Encoding
from jaxcam.io.video.planes import get_planes
from jaxcam.io.video.reader import open_clip
from jaxcam.io.video.writer import open_writer
from jaxcam.jobs.workers import run_in_workers
from tests.media import make_numbered_frames, make_video, probe_media

SUFFIXES = [".mp4", ".mov", ".mkv", ".webm"]


def transcode_video(source, suffix, fps=None, keep_location=False, **encoding):
    clip, target = open_clip(source, fps=fps), source.parent / f"copy{suffix}"
    with open_writer(
        target,
        clip.format,
        Encoding(**encoding),
        source=clip,
        keep_location=keep_location,
    ) as write:
        for frame in clip.read_frames():
            write(frame)
    return probe_media(target)


def assert_frames_close(result, expected, tolerance=3):
    assert result.shape == expected.shape
    assert np.abs(result.astype(int) - expected).mean(axis=(1, 2)).max() < tolerance


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("rotation", [(90,), (180,), (0, True)])
def test_variable_rate_rotation_audio_and_tags_are_preserved(tmp_path, suffix, rotation):
    source = make_video(
        tmp_path / "in.mp4",
        make_numbered_frames(12),
        stamps=[0, 5530, 6530, 7531, 8000, 9000, 12000, 13000, 14000, 15000, 15500, 16500],
        rotation=rotation,
        sound="aac",
        tags={"creation_time": "2021-03-04T05:06:07.000000Z"},
    )
    before, after = probe_media(source), transcode_video(source, suffix)
    assert_frames_close(after.rgb, before.rgb)
    has_exact_times = suffix in (".mp4", ".mov")
    np.testing.assert_allclose(
        after.times_s, before.times_s, atol=1e-9 if has_exact_times else 1e-3
    )
    assert after.duration_s == pytest.approx(before.duration_s, abs=2e-3)
    assert after.side_data["DISPLAYMATRIX"] == before.side_data["DISPLAYMATRIX"]
    assert after.tags["creation_time"] == before.tags["creation_time"]
    assert after.beep_s == pytest.approx(0.2, abs=3e-3)
    assert suffix == ".webm" or after.sound_packets == before.sound_packets


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("sound", ["flac", "pcm_s16le", "libopus"])
def test_delayed_audio_stays_in_sync_when_reencoded(tmp_path, suffix, sound):
    source = make_video(
        tmp_path / "in.mkv", make_numbered_frames(15), sound=sound, sound_start_s=0.1
    )
    assert transcode_video(source, suffix).beep_s == pytest.approx(
        probe_media(source).beep_s, abs=3e-3
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_trimmed_start_keeps_remaining_audio(tmp_path, suffix):
    source = make_video(
        tmp_path / "in.mp4", make_numbered_frames(40), sound="aac", sound_start_s=-0.6
    )
    assert probe_media(source).beep_s == pytest.approx(0, abs=3e-3)
    after = transcode_video(source, suffix)
    assert after.times_s[0] == 0
    assert after.beep_s < 3e-3


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_metadata_is_preserved(tmp_path, suffix, transfer):
    display = "G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50)"
    tags = {"color_primaries": 9, "colorspace": 9, "color_trc": transfer, "color_range": 1}
    source = make_video(
        tmp_path / "in.mp4",
        make_numbered_frames(3, 96, 64),
        codec="libx265",
        pix_fmt="yuv420p10le",
        options={"x265-params": f"log-level=none:master-display={display}:max-cll=1000,400"},
        context=tags,
    )
    after = transcode_video(source, suffix)
    assert after.first.format.name == "yuv420p10le"
    assert {name: getattr(after.first, name) for name in tags} == tags
    assert struct.unpack("2I", after.side_data["CONTENT_LIGHT_LEVEL"]) == (1000, 400)
    ratios = np.frombuffer(after.side_data["MASTERING_DISPLAY_METADATA"], np.int32)[:20]
    expected = [0.68, 0.32, 0.265, 0.69, 0.15, 0.06, 0.3127, 0.329, 0.005, 1000]
    np.testing.assert_allclose(ratios[::2] / ratios[1::2], expected, atol=1e-4)


def test_lossy_output_is_independent_of_the_worker_count(tmp_path, shaky):
    sources = []
    for name in "abc":
        (tmp_path / name).mkdir()
        sources.append(make_video(tmp_path / name / "in.mp4", shaky[:4, :256, :64]))
    transcode_video(sources[2], ".mp4")
    run_in_workers(2, lambda index: transcode_video(sources[index], ".mp4") and None, 2)
    assert len({source.with_stem("copy").read_bytes() for source in sources}) == 1


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_full_range_is_preserved(tmp_path, suffix):
    source = make_video(
        tmp_path / "in.avi", make_numbered_frames(4), codec="mjpeg", pix_fmt="yuvj422p"
    )
    after = transcode_video(source, suffix)
    assert after.first.color_range == 2
    assert_frames_close(after.rgb, make_numbered_frames(4))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_pixel_aspect_keeps_the_displayed_shape(tmp_path, suffix):
    context = {"sample_aspect_ratio": Fraction(3, 2)}
    after = transcode_video(
        make_video(tmp_path / "in.mp4", make_numbered_frames(3), context=context), suffix
    )
    assert after.first.width * after.aspect == 96
    assert suffix == ".webm" or after.first.width == 64


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("count", "width", "height"), [(1, 161, 121), (2, 3, 5)])
def test_odd_sizes_and_short_clips_are_preserved(tmp_path, suffix, count, width, height):
    frames = make_numbered_frames(count, width, height)
    source = make_video(tmp_path / "in.webm", frames, codec="libvpx-vp9")
    assert_frames_close(transcode_video(source, suffix).rgb, frames)


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("in.avi", "rawvideo", "bgr24"),
        ("in.avi", "rawvideo", "uyvy422"),
        ("in.mov", "png", "rgb48be"),
        ("in.mkv", "ffv1", "gray"),
        ("in.mkv", "rawvideo", "nv12"),
        ("in.h264", "libx264", "yuv420p"),
    ],
)
def test_other_pixel_formats_keep_colours_and_orientation(tmp_path, name, codec, pix_fmt):
    frames = make_numbered_frames(5)
    frames[:, :18] = 200, 80, 40
    source = make_video(tmp_path / name, frames, codec=codec, pix_fmt=pix_fmt)
    after = transcode_video(source, ".mp4")
    assert_frames_close(after.rgb, probe_media(source).rgb)
    np.testing.assert_allclose(np.diff(after.times_s), 1 / 30, atol=1e-3)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_repeated_and_backward_timestamps_lose_no_frame(tmp_path, suffix):
    timestamps = [0, 2000, 3000, 1000, 5000, 5000, 6000, 7000]
    source = make_video(tmp_path / "in.mp4", make_numbered_frames(8), stamps=timestamps)
    assert (np.diff(probe_media(source).times_s) <= 0).sum() == 2
    after = transcode_video(source, suffix)
    assert_frames_close(after.rgb, make_numbered_frames(8))
    np.testing.assert_allclose(after.times_s, np.arange(8) / 30, atol=1e-3)


def test_edit_list_ending_mid_frame_keeps_duration(tmp_path):
    source = make_video(
        tmp_path / "in.mp4", make_numbered_frames(12), muxer={"movie_timescale": "1000"}
    )
    data = bytearray(source.read_bytes())
    struct.pack_into(">I", data, data.index(b"elst") + 12, 310)
    source.write_bytes(data)
    after = transcode_video(source, ".mp4")
    assert len(after.frames) == 10
    assert after.duration_s == pytest.approx(0.31, abs=1e-3)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_non_utf8_tag_is_tolerated(tmp_path, suffix):
    source = make_video(
        tmp_path / "in.avi", make_numbered_frames(4), codec="mpeg4", tags={"title": "cafe!"}
    )
    source.write_bytes(source.read_bytes().replace(b"cafe!", b"caf\xe9!"))
    after = transcode_video(source, suffix)
    assert_frames_close(after.rgb, make_numbered_frames(4))
    assert after.tags["title"][:3] == "caf"


def test_frame_rate_follows_timestamps_over_header(tmp_path):
    timestamps = np.cumsum(np.random.default_rng(0).integers(2700, 3300, 40)).tolist()
    source = make_video(tmp_path / "in.mkv", make_numbered_frames(40), stamps=timestamps)
    assert open_clip(source).format.rate == pytest.approx(10, rel=0.1)


def test_concatenated_transport_streams_of_two_sizes_are_continuous(tmp_path):
    parts = [
        make_video(tmp_path / f"{width}.ts", make_numbered_frames(30, width), sound="mp2")
        for width in (64, 96)
    ]
    (joined := tmp_path / "in.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    before, after = probe_media(parts[0]), transcode_video(joined, ".mp4")
    assert_frames_close(after.rgb, np.tile(make_numbered_frames(30), (2, 1, 1, 1)))
    np.testing.assert_allclose(np.diff(after.times_s), 1 / 30, atol=1e-3)
    assert after.sound_packets == 2 * before.sound_packets
    lag_s = before.beep_s - before.times_s[0]
    assert after.beep_s - after.times_s[0] == pytest.approx(lag_s, abs=1e-3)


def test_interlaced_video_is_deinterlaced(tmp_path):
    frames = np.full((6, 64, 128, 3), 40, np.uint8)
    for field in range(12):
        frames[field // 2, 1 - field % 2 :: 2, 8 * field : 8 * field + 24] = 200
    source = make_video(tmp_path / "in.mkv", frames, options={"x264-params": "bff=1", "crf": "1"})
    assert probe_media(source).first.interlaced_frame
    assert_frames_close(
        transcode_video(source, ".mp4").rgb[1:-1], frames[1:-1, 1::2].repeat(2, axis=1)
    )


def test_subtitles_and_chapters_are_copied(tmp_path):
    (tmp_path / "in.srt").write_text("1\n00:00:00,100 --> 00:00:00,200\nhello\n")
    chapter = {"id": 1, "start": 0, "end": 200, "time_base": Fraction(1, 1000), "metadata": {}}
    with (
        av.open(str(make_video(tmp_path / "plain.mkv", make_numbered_frames(9)))) as plain,
        av.open(str(tmp_path / "in.srt")) as text,
        av.open(str(tmp_path / "in.mkv"), "w") as output,
    ):
        output.set_chapters([chapter | {"metadata": {"title": "Start"}}])
        streams = [
            output.add_stream_from_template(c.streams[0], opaque=True) for c in (plain, text)
        ]
        for container, stream in zip((plain, text), streams, strict=True):
            for packet in container.demux():
                if packet.size:
                    packet.stream = stream
                    output.mux(packet)
    transcode_video(tmp_path / "in.mkv", ".mkv")
    with av.open(str(tmp_path / "copy.mkv")) as result:
        assert result.chapters()[0]["metadata"] == {"title": "Start"}
        packet = next(result.demux(subtitles=0))
        assert (bytes(packet), packet.pts, packet.duration) == (b"hello", 100, 100)


@pytest.mark.parametrize(("dtype", "pix_fmt"), [(np.uint8, "yuv420p"), (np.uint16, "yuv420p10le")])
def test_image_directory_is_read_in_natural_order(tmp_path, dtype, pix_fmt):
    (directory := tmp_path / "frames é").mkdir()
    frames = make_numbered_frames(12)
    frames[..., 0] = 200
    for index, rgb in enumerate(frames):
        pixels = rgb[..., ::-1].astype(dtype) * (np.iinfo(dtype).max // 255)
        cv2.imencode(".png", pixels)[1].tofile(
            directory / f"shot{index}.{'PNG' if index else 'png'}"
        )
    for ignored_name in ("._shot0.png", "Thumbs.db"):
        (directory / ignored_name).write_bytes(b"junk")
    after = transcode_video(directory, ".mp4", fps=24000 / 1001)
    assert after.first.format.name == pix_fmt
    assert_frames_close(after.rgb, frames)
    np.testing.assert_allclose(after.times_s, np.arange(12) * 1001 / 24000, atol=1e-9)


def test_codec_and_crf_options_are_applied(tmp_path, shaky):
    source = make_video(tmp_path / "in.mp4", shaky[:5])
    np.testing.assert_array_equal(
        transcode_video(source, ".mp4", crf=0).rgb, probe_media(source).rgb
    )
    assert transcode_video(source, ".mov", codec="hevc", preset="ultrafast").codec == "hevc"


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
def test_crf_0_is_lossless_in_every_default_codec(tmp_path, shaky, suffix, pix_fmt):
    source = make_video(tmp_path / "in.mkv", shaky[:2, :64, :96], codec="ffv1", pix_fmt=pix_fmt)
    after, before = transcode_video(source, suffix, crf=0), probe_media(source)
    for new, old in zip(after.frames, before.frames, strict=True):
        for planes in zip(get_planes(new), get_planes(old), strict=True):
            np.testing.assert_array_equal(*planes)


def test_range_and_depth_changes_keep_brightness(tmp_path):
    pixel_formats = "yuv420p", "yuvj420p", "yuv422p10le"
    parts = [
        make_video(
            tmp_path / f"{pixel_format}.ts",
            make_numbered_frames(9),
            pix_fmt=pixel_format,
            context={"colorspace": 1},
        )
        for pixel_format in pixel_formats
    ]
    (joined := tmp_path / "in.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert_frames_close(
        transcode_video(joined, ".mp4").rgb, np.tile(make_numbered_frames(9), (3, 1, 1, 1))
    )


@pytest.mark.skipif(sys.platform != "linux", reason="queries the Linux scheduler")
def test_av1_encoder_keeps_caller_scheduling_policy(tmp_path):
    transcode_video(
        make_video(tmp_path / "in.mkv", make_numbered_frames(2, 64, 64), pix_fmt="yuv420p10le"),
        ".webm",
    )
    assert os.sched_getscheduler(0) != os.SCHED_FIFO


def test_output_is_independent_of_uninitialized_memory(tmp_path, shaky):
    source = make_video(tmp_path / "in.mp4", shaky[:12, :170, :304])
    code = f"from {__name__} import *; transcode_video(Path(sys.argv[1]), '.mp4')"
    results = set()
    for fill_byte in ("1", "200"):
        environment = os.environ | {"MALLOC_PERTURB_": fill_byte}
        command, root = [sys.executable, "-c", code, source], Path(__file__).parents[2]
        subprocess.run(command, env=environment, cwd=root, check=True)
        results.add((tmp_path / "copy.mp4").read_bytes())
        (tmp_path / "copy.mp4").unlink()
    assert len(results) == 1
