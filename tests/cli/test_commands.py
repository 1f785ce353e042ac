"""`jaxcam stabilize`: its output, its errors, its cache and its response to signals."""

import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import termios
import time
from contextlib import redirect_stderr

import numpy as np
import pytest

import jaxcam
from tests.commands import dispatch_command, run_main
from tests.media import make_video, probe_media

COMMAND = [sys.executable, "-m", "jaxcam"]


@pytest.fixture(autouse=True)
def clip(tmp_path, shaky, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_video(tmp_path / "in.mp4", shaky[:30])


@pytest.fixture
def private_cache(clip, tmp_path_factory, monkeypatch):
    """A copy of the run's cache, with the programs for `clip`, that no other worker writes to."""
    directory = tmp_path_factory.mktemp("private")
    jaxcam.stabilize_video(clip, directory / "out.mp4")
    ignore = shutil.ignore_patterns(".*.partial")
    shutil.copytree(os.environ["JAX_COMPILATION_CACHE_DIR"], directory / "cache", ignore=ignore)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(directory / "cache"))
    return directory / "cache"


def run_subprocess(*arguments, **options):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **options)


def list_files(directory):
    return sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
    )


def test_clip_length_adds_no_cache_entries(tmp_path, private_cache, shaky):
    first = run_subprocess("stabilize", "in.mp4", "-o", "new/é: 1%d.mp4", "--crop", "0.9")
    assert (first.stdout, first.stderr) == ("new/é: 1%d.mp4: 30 frames, crop 0.900\n", "")
    assert list_files(tmp_path) == ["in.mp4", "new/é: 1%d.mp4"]
    entries = list_files(private_cache)
    assert any("estimate_flow" in name for name in entries)

    make_video(tmp_path / "longer.mp4", shaky[:47])
    assert run_subprocess("stabilize", "longer.mp4", "-o", "out.mkv").returncode == 0
    assert list_files(private_cache) == entries


@pytest.mark.unoptimized
def test_default_cache_is_written_repaired_and_optional(tmp_path, monkeypatch):
    (tmp_path / "lens.csv").write_text("position\n1\n2\n1.5\n")
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"):
        monkeypatch.delenv(name)

    def smooth_log(**environment):
        arguments = "focus", "lens.csv", "-o", "out.csv", "--force"
        result = run_subprocess(*arguments, env=os.environ | environment)
        assert (result.returncode, result.stderr) == (0, "")
        return (tmp_path / "out.csv").read_text()

    home = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "home"))
    expected = smooth_log(**home)
    entries = list(tmp_path.glob("home/**/jaxcam/xla/*-cache"))
    assert entries
    for entry in entries:
        entry.write_bytes(b"damaged")
    assert smooth_log(**home) == expected
    assert all(entry.read_bytes() != b"damaged" for entry in entries[0].parent.iterdir())
    # Permissions would not stop a test that runs as root.
    assert smooth_log(JAX_COMPILATION_CACHE_DIR="lens.csv/cache") == expected


def test_missing_input_does_not_abort_other_inputs(tmp_path):
    result = run_main("stabilize", "gone.avi", "in.mp4", "-o", "out")
    assert (result.returncode, result.stderr) == (1, "jaxcam: gone.avi does not exist\n")
    assert len(probe_media(tmp_path / "out/in.mp4").frames) == 30


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in.mp4"], "-o/--output"),
        (["in.mp4", "-o", "out.mp4", "--crop", "90"], "got 90"),
        (["in.mp4", "-o", ".", "--force"], "is an input"),
        (["in.mp4", "in.avi", "-o", "out"], "both"),
        (["in.mp4", "in.avi", "-o", "out.mp4"], "directory"),
    ],
)
def test_invalid_arguments_print_one_error_line(tmp_path, arguments, cause):
    result = run_main("stabilize", *arguments)
    assert result.returncode != 0
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert list_files(tmp_path) == ["in.mp4"]


@pytest.mark.filterwarnings("ignore:os.fork")
def test_write_failure_preserves_existing_output(tmp_path, private_cache):
    (tmp_path / "out.mp4").write_bytes(b"precious")
    result = run_subprocess(
        *("stabilize", "in.mp4", "-o", "out.mp4", "--force", "--crf", "0"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000)),
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "cannot write" in line
    assert list_files(tmp_path) == ["in.mp4", "out.mp4"]
    assert (tmp_path / "out.mp4").read_bytes() == b"precious"


@pytest.mark.parametrize(
    ("signal_number", "min_size"), [(signal.SIGINT, 0), (signal.SIGTERM, 10_000)]
)
def test_signal_removes_the_partial_output(tmp_path, shaky, signal_number, min_size):
    make_video(tmp_path / "in.mp4", np.tile(shaky, (8, 1, 1, 1)), options={"preset": "ultrafast"})
    command = [*COMMAND, "stabilize", "in.mp4", "-o", "out.mp4", "--crf", "0", "--preset", "slow"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while not any(path.stat().st_size >= min_size for path in tmp_path.glob(".*.partial")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal_number)
        assert process.communicate()[1] == "jaxcam: interrupted\n"
    assert process.returncode == 130
    assert list_files(tmp_path) == ["in.mp4"]


def test_progress_bar_is_shown_on_a_terminal():
    primary_fd, secondary_fd = pty.openpty()
    termios.tcsetwinsize(secondary_fd, (24, 80))
    with open(secondary_fd, "w", closefd=False) as stderr, redirect_stderr(stderr):
        assert dispatch_command("stabilize", "in.mp4", "-o", "out.mp4") == 0
    os.set_blocking(primary_fd, False)
    output = os.read(primary_fd, 4096).decode(errors="replace")
    os.close(primary_fd)
    os.close(secondary_fd)
    assert "/30" in output
