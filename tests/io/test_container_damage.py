"""Frames that a damaged container hides are reported, and valid irregular files are not."""

import av
import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.io.video.clip import ReadOptions
from jaxcam.io.video.reader import open_clip
from tests.media import make_video

FRAMES = np.random.default_rng(0).integers(0, 255, (60, 32, 48, 3), np.uint8)
INTRA = {"g": "1", "preset": "ultrafast"}
PACKET_BYTES = 188


def list_packet_positions(path):
    with av.open(str(path)) as container:
        return [packet.pos for packet in container.demux(video=0) if packet.size]


def replace_bytes(path, start, stop, content):
    """Requires that FFmpeg then demuxes fewer frames, without an error."""
    data = path.read_bytes()
    path.write_bytes(data[:start] + content + data[stop:])
    assert len(list_packet_positions(path)) < len(FRAMES)


def count_frames(path, *bounds_s):
    return sum(1 for _ in open_clip(path, options=ReadOptions(*bounds_s)).read_frames())


@pytest.mark.parametrize(
    ("name", "muxer"), [("in.mkv", {}), ("in.mkv", {"live": "1"}), ("in.ts", {}), ("in.m2ts", {})]
)
def test_overwritten_packets_are_an_error_only_within_the_range(tmp_path, caplog, name, muxer):
    path = make_video(tmp_path / name, FRAMES, options=INTRA, muxer=muxer, sound="aac")
    start, stop = list_packet_positions(path)[30:33:2]
    replace_bytes(path, start, stop, bytes(stop - start))
    for bounds_s in [(), (0.5, 1.5)]:
        with pytest.raises(
            JaxcamError, match=r"damaged near frame (29|30): its container has lost"
        ):
            count_frames(path, *bounds_s)
    assert count_frames(path, 0, 0.5) == 15
    assert count_frames(path, 1.8) == 6
    assert not caplog.records


@pytest.mark.parametrize(("offset", "content"), [(-3, b"\x91"), (-2, b"\x7f"), (0, b"\x95")])
def test_corrupt_id_size_or_track_of_a_matroska_block_is_an_error(tmp_path, offset, content):
    path = make_video(tmp_path / "in.mkv", FRAMES, options=INTRA)
    position = list_packet_positions(path)[-1] + offset
    replace_bytes(path, position, position + 1, content)
    with pytest.raises(JaxcamError, match="its container has lost"):
        count_frames(path)


def test_removed_transport_packets_are_an_error(tmp_path):
    path = make_video(tmp_path / "in.ts", FRAMES, options={"g": "30", "bf": "0"})
    start, stop = list_packet_positions(path)[20:22]
    replace_bytes(path, start - PACKET_BYTES, stop + PACKET_BYTES, b"")
    with pytest.raises(JaxcamError, match="damaged near frame 19"):
        count_frames(path)


def test_gap_that_no_counter_reveals_is_reported_at_a_constant_rate(tmp_path, caplog):
    stamps = [1000 * (index + 3 * (index > 20)) for index in range(len(FRAMES))]
    assert count_frames(make_video(tmp_path / "in.ts", FRAMES, stamps=stamps)) == len(FRAMES)
    assert "near frame 20, and may lack frames" in caplog.text


def test_undecodable_first_key_frame_is_reported(tmp_path, caplog):
    path = make_video(tmp_path / "in.mkv", FRAMES, options={"g": "20", "sc_threshold": "0"})
    data, position = bytearray(path.read_bytes()), list_packet_positions(path)[0]
    data[position + 4 : position + 900] = bytes(896)
    path.write_bytes(data)
    assert count_frames(path) == 40
    assert "first 20 frames cannot be decoded" in caplog.text


@pytest.mark.parametrize("name", ["in.mkv", "in.ts"])
def test_variable_rate_is_not_damage(tmp_path, caplog, name):
    stamps = [1000 * (index + 2 * (index // 5)) for index in range(len(FRAMES))]
    assert count_frames(make_video(tmp_path / name, FRAMES, stamps=stamps)) == len(FRAMES)
    assert not caplog.records


def test_joined_transport_streams_are_not_damage(tmp_path, caplog):
    path = make_video(tmp_path / "in.ts", FRAMES[:25], sound="aac")
    path.write_bytes(2 * path.read_bytes())
    assert count_frames(path) == 50
    assert not caplog.records
