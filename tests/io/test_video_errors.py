"""Invalid videos and output options give an error that names the cause, and leave no file."""

import av
import cv2
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.io.video.encoders import Encoding
from jaxcam.io.video.reader import open_clip
from jaxcam.io.video.writer import open_writer
from tests.media import make_numbered_frames, make_video


def read_all_frames(path):
    return list(open_clip(path).read_frames())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.mp4", None, "does not exist"),
        ("empty.mp4", b"", "is empty"),
        ("notes.mp4", b"shopping list\n" * 50, "not a video"),
        ("notes.txt", b"shopping list\n" * 500, "no video|not a video"),
    ],
)
def test_non_video_file_is_rejected(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(JaxcamError, match=message):
        open_clip(tmp_path / name)


def test_audio_only_file_is_rejected(tmp_path):
    with av.open(str(tmp_path / "song.wav"), "w") as output:
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        frame.sample_rate = 8000
        output.mux(output.add_stream("pcm_s16le", 8000, layout="mono").encode(frame))
    with pytest.raises(JaxcamError, match="no video"):
        open_clip(tmp_path / "song.wav")


@pytest.mark.parametrize("kept_fraction", [0.5, 0.9])
@pytest.mark.parametrize(
    ("name", "muxer"),
    [
        ("in.mp4", {}),
        ("in.mp4", {"movflags": "faststart"}),
        ("in.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("in.mkv", {}),
        ("in.avi", {}),
        ("in.ts", {}),
        ("in.flv", {}),
    ],
)
def test_truncated_video_is_rejected(tmp_path, shaky, name, muxer, kept_fraction):
    options = {"preset": "ultrafast"}
    path = make_video(tmp_path / name, shaky[:30], muxer=muxer, options=options)
    assert len(read_all_frames(path)) == 30
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size) | 1])
    with pytest.raises(JaxcamError, match="truncated"):
        read_all_frames(path)


def test_live_recording_of_unknown_length_is_not_truncated(tmp_path):
    assert (
        len(
            read_all_frames(
                make_video(tmp_path / "in.mkv", make_numbered_frames(5), muxer={"live": "1"})
            )
        )
        == 5
    )


def test_invalid_image_directory_is_rejected(tmp_path):
    with pytest.raises(JaxcamError, match="no images"):
        open_clip(tmp_path)
    cv2.imwrite(str(tmp_path / "1.png"), make_numbered_frames(1, 64)[0])
    cv2.imwrite(str(tmp_path / "2.png"), make_numbered_frames(1, 60)[0])
    with pytest.raises(JaxcamError, match=r"2\.png is 60x36.*1\.png is 64x36"):
        read_all_frames(tmp_path)
    (tmp_path / "2.png").write_bytes(b"")
    with pytest.raises(JaxcamError, match=r"2\.png is empty"):
        read_all_frames(tmp_path)


@pytest.mark.parametrize(
    ("name", "encoding", "force", "message"),
    [
        ("out.xyz", Encoding(), False, r"\.mp4"),
        ("out.mp4", Encoding(codec="nonesuch"), False, "no video encoder"),
        ("out.mp4", Encoding(codec="aac"), False, "no video encoder"),
        ("out.webm", Encoding(codec="libx264"), False, "webm cannot store"),
        ("out.mp4", Encoding(preset="quick"), False, "no preset"),
        ("out.mp4", Encoding(crf=99), False, "crf"),
        ("old.mp4", Encoding(), False, "exists"),
        ("in.mp4", Encoding(), True, "is an input"),
        ("link.mp4", Encoding(), True, "is an input"),
        ("old.mp4/out.mp4", Encoding(), False, "cannot write"),
    ],
)
def test_invalid_output_is_rejected_on_entry(tmp_path, name, encoding, force, message):
    source = make_video(tmp_path / "in.mp4", make_numbered_frames(2))
    (tmp_path / "old.mp4").write_bytes(b"existing")
    (tmp_path / "link.mp4").symlink_to(source)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    clip = open_clip(source)
    writer = open_writer(tmp_path / name, clip.format, encoding, source=clip, force=force)
    with pytest.raises(JaxcamError, match=message):
        writer.__enter__()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def make_moving_frames(count):
    texture = np.random.default_rng(0).integers(0, 255, (64, 96, 3), np.uint8)
    return np.stack([np.roll(texture, index, 1) for index in range(count)])


def remux_video(source, target, edit_packets):
    with av.open(str(source)) as container, av.open(str(target), "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        for packet in edit_packets([packet for packet in container.demux() if packet.size]):
            packet.stream = stream
            output.mux(packet)
    return target


@pytest.mark.parametrize("packet_index", [5, 10, 11])
@pytest.mark.parametrize(
    ("codec", "offset", "damage"),
    [("libx264", 0, b"\x7f"), ("libx265", 4, b"\x7e"), ("libvpx-vp9", 0, b"\0")],
)
def test_undecodable_frame_is_an_error(tmp_path, codec, offset, damage, packet_index):
    options = {"x265-params": "log-level=none"} if codec == "libx265" else {}
    path = make_video(tmp_path / "in.mp4", make_moving_frames(12), codec=codec, options=options)
    with av.open(str(path)) as container:
        start = list(container.demux())[packet_index].pos + offset
    data = path.read_bytes()
    path.write_bytes(data[:start] + damage + data[start + 1 :])
    with pytest.raises(JaxcamError, match=r"damaged near frame \d+"):
        read_all_frames(path)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".raw"])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_cut_at_an_open_gop_is_not_damage(tmp_path, codec, suffix):
    parameters = (
        "keyint=10:min-keyint=10:open-gop=1:bframes=3:b-adapt=0:scenecut=0:repeat-headers=1"
    )
    parameters += ":log-level=none" * (codec == "libx265")
    options = {f"{codec[3:]}-params": parameters}
    source = make_video(tmp_path / "in.mp4", make_moving_frames(24), codec=codec, options=options)

    def drop_first_gop(packets):
        return packets[[index for index, p in enumerate(packets) if p.is_keyframe][1] :]

    suffix = suffix.replace("raw", f"h{codec[4:]}")
    path = remux_video(source, tmp_path / f"cut{suffix}", drop_first_gop)
    with av.open(str(path)) as container:
        expected_count = sum(1 for _ in container.decode(video=0))
    assert len(read_all_frames(path)) == expected_count


def test_skipped_frame_without_timestamps_is_an_error(tmp_path):
    frames = make_moving_frames(12)
    path = make_video(tmp_path / "in.avi", frames, codec="mpeg4", options={"bf": "2"})
    with av.open(str(path)) as container:
        start = list(container.demux())[5].pos
    data = path.read_bytes()
    start = data.index(b"\0\0\1\xb6", start) + 4
    # A B-frame whose time is outside its references' is skipped without an error.
    path.write_bytes(data[:start] + b"\xbe" + data[start + 1 :])
    with av.open(str(path)) as container:
        assert sum(1 for _ in container.decode(video=0)) < 12
    with pytest.raises(JaxcamError, match="damaged near frame 5"):
        read_all_frames(path)
