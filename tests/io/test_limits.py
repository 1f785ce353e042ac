"""Oversized input is rejected before decoding, and no file makes a reader open another."""

import os
import socket
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from jaxcam import JaxcamError
from jaxcam.io import limits
from jaxcam.io.gyro.profiles import read_lens_profile
from jaxcam.io.gyro.reading import read_gyro
from jaxcam.io.images import read_channels, read_image
from jaxcam.io.lens_logs import read_lens_log
from jaxcam.io.video.reader import open_clip
from jaxcam.io.weights import read_weights
from jaxcam.jobs.list_files import read_list_file
from tests.commands import run_main
from tests.media import make_numbered_frames, make_video

READER_LIMITS = [
    (read_gyro, "a.gcsv", limits.LOG),
    (read_gyro, "a.gpmf", limits.LOG),
    (read_lens_log, "a.csv", limits.RECORDS),
    (read_lens_profile, "a.json", limits.SETTINGS),
    (read_list_file, "a.txt", limits.LIST),
    (read_weights, "a.safetensors", limits.WEIGHTS),
]


@pytest.mark.parametrize(("read", "name", "limit"), READER_LIMITS)
def test_file_one_byte_over_limit_is_rejected(tmp_path, read, name, limit):
    (path := tmp_path / name).touch()
    os.truncate(path, limit.maximum + 1)
    with pytest.raises(JaxcamError, match=f"is over {limit}"):
        read(path)


@pytest.mark.parametrize("read", [open_clip, read_image, read_gyro, read_lens_log, read_weights])
def test_pipe_is_rejected_without_blocking(tmp_path, read):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(JaxcamError, match="is a pipe"):
        read(tmp_path / "pipe")


def test_oversized_image_header_is_rejected(tmp_path):
    data = cv2.imencode(".png", make_numbered_frames(1)[0])[1].tobytes()
    header = b"IHDR" + struct.pack(">II", 100_000, 100_000) + data[24:29]
    (tmp_path / "a.png").write_bytes(
        data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]
    )
    with pytest.raises(JaxcamError, match=r"100000x100000.*500 megapixels"):
        read_image(tmp_path / "a.png")
    with pytest.raises(JaxcamError, match=r"100000x100000.*160 megapixels"):
        open_clip(tmp_path)


def test_oversized_video_frames_are_rejected(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W16000 H12000 F30:1 C420\nFRAME\n" + bytes(999))
    with pytest.raises(JaxcamError, match=r"16000x12000.*160 megapixels"):
        open_clip(tmp_path / "a.y4m")


PLAYLISTS = {
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n",
    "concat": "ffconcat version 1.0\nfile '{}'\n",
    "dash": '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static"><Period>'
    '<AdaptationSet mimeType="video/mp4"><Representation id="1"><BaseURL>{}</BaseURL>'
    "</Representation></AdaptationSet></Period></MPD>",
}


@pytest.fixture
def unvisited_address():
    """The address of a local server that must receive no connection."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("name", ["in.m3u8", "in.mp4"])
@pytest.mark.parametrize("playlist_format", PLAYLISTS)
def test_playlist_opens_no_url_or_other_file(tmp_path, unvisited_address, playlist_format, name):
    make_video(tmp_path / "private.ts", make_numbered_frames(5))
    for entry in (f"http://{unvisited_address}/a.ts", "private.ts"):
        (tmp_path / name).write_text(PLAYLISTS[playlist_format].format(entry))
        with pytest.raises(JaxcamError, match=r"not a video|no video"):
            open_clip(tmp_path / name)


def test_url_like_name_is_opened_as_file(tmp_path, unvisited_address, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = make_video(tmp_path / "in.mp4", make_numbered_frames(5)).rename(
        f"tcp:{unvisited_address}"
    )
    assert len(list(open_clip(path).read_frames())) == 5


def test_tiff_alpha_is_not_premultiplied(tmp_path):
    rgba = np.random.default_rng(0).integers(256, size=(5, 7, 4), dtype=np.uint8)
    Image.fromarray(rgba).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(read_channels(tmp_path / "a.tif"), rgba)


@pytest.mark.parametrize(
    ("arguments", "name", "limit"),
    [
        ("focus a.csv", "a.csv", limits.RECORDS),
        ("stabilize in.mp4 --no-network", "in.gcsv", limits.LOG),
        ("stabilize in.mp4 --no-network --gyro a.csv", "a.csv", limits.LOG),
        ("stabilize in.mp4 --no-network --lens a.json", "a.json", limits.SETTINGS),
    ],
)
def test_batch_checks_size_before_hashing(tmp_path, monkeypatch, arguments, name, limit):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxcam.jobs.digests.hash_file", lambda path: pytest.fail(f"hashed {path}"))
    (tmp_path / name).touch()
    os.truncate(name, limit.maximum + 1)
    result = run_main(*arguments.split(), "-o", "out/")
    assert result.returncode != 0
    assert result.stderr.splitlines()[0].endswith(f"{name} is over {limit}")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.parametrize(
    ("arguments", "size", "message"),
    [
        ("focus a.csv -o b.csv", None, "jump by up to 120000 s"),
        ("train a.toml --workdir out", 3 * 10**9, f"is over {limits.SETTINGS}"),
        ("focus a.csv -o out/", 200 * 10**9, f"is over {limits.RECORDS}"),
    ],
)
def test_command_refuses_in_one_line_under_a_memory_cap(tmp_path, arguments, size, message):
    path = tmp_path / arguments.split()[1]
    path.write_text("time_s,dioptres\n0,1\n0.0001,1.1\n0.0002,1.2\n120000,2\n")
    if size:
        os.truncate(path, size)
    # The CPU limit ends a run that hashes the file. Each BLAS thread reserves address space.
    script = f'ulimit -v 2500000 -t 60; OPENBLAS_NUM_THREADS=1 exec "$0" -m jaxcam {arguments}'
    command = ["bash", "-c", script, sys.executable]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert [message in line for line in result.stderr.splitlines()] == [True]
