"""The real commands on many inputs. Only `focus` runs its network."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jaxcam.cli.batch_options import _get_recorded_options
from jaxcam.cli.main import build_parser
from tests.commands import dispatch_command
from tests.homography.fakes import build_translation, make_fake_estimator, render_scene, save_image
from tests.jobs.files import read_files, read_summary_field, write_files

LAUNCHERS = Path(__file__).parents[2] / "train"


def run_command(line):
    dispatch_command(*line.split(), "--summary", "s.json")
    return read_summary_field()


def install_scripts(**scripts):
    for name, script in scripts.items():
        write_files({f"bin/{name}": f"#!/bin/sh\n{script}\n"})
        Path(f"bin/{name}").chmod(0o755)
    return os.environ | {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}


@pytest.fixture
def fake_stabilizer(monkeypatch):
    from jaxcam import composition
    from jaxcam.io.outputs import write_atomically
    from jaxcam.stabilization import pipeline

    def write_source_name(source, target, *, force, **_):
        with write_atomically(target, force=force) as partial:
            partial.write_text(str(source))
        return [pipeline.Shot(0, 1, 1.0)]

    monkeypatch.setattr(composition, "stabilize_video", write_source_name)


def test_directory_is_an_image_sequence_without_videos_or_with_a_file_output(fake_stabilizer):
    write_files({"frames/1.png": "", "mixed/1.png": "", "mixed/deep/a.avi": ""})
    for status in ("done", "skipped"):
        assert run_command("stabilize frames mixed -o out") == [status] * 2
    assert read_files("out") == {"frames.mp4": b"frames", "deep/a.mp4": b"mixed/deep/a.avi"}
    write_files({"frames/2.png": ""})
    assert run_command("stabilize frames mixed -o out") == ["failed", "skipped"]
    run_command("stabilize mixed -o one/clip.mp4")
    assert list(Path("one").iterdir()) == [Path("one/clip.mp4")]
    assert read_files("one") == {"clip.mp4": b"mixed"}


@pytest.mark.parametrize(
    ("extra_options", "sidecar", "status"),
    [
        ("", "in/A.GCSV", "failed"),
        ("", "in/gyro_log.txt", "failed"),
        ("", "in/b.gcsv", "skipped"),
        ("--no-gyro --no-network", "in/a.gcsv", "skipped"),
        ("--gyro logs/gyro.csv", "logs/gyro.csv", "failed"),
        ("--gyro logs/gyro.csv", "logs/clip_timestamps.csv", "failed"),
        ("--gyro logs", "logs/frame.txt", "failed"),
        ("--lens lens.json", "lens.json", "failed"),
    ],
)
def test_changed_sidecar_invalidates_the_output(fake_stabilizer, extra_options, sidecar, status):
    write_files({"in/a.mp4": "", sidecar: "1", "logs/gyro.csv": "1"})
    assert run_command(f"stabilize in -o out {extra_options}") == ["done"]
    write_files({sidecar: "2"})
    assert run_command(f"stabilize in -o out {extra_options}") == [status]


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("extrapolate", [".png"]),
        ("interpolate", [".png"]),
        ("interpolate --factor 3", ["/01.png", "/02.png"]),
        ("align", ["/a.png", "/b.png", "/matrices.json"]),
    ],
)
def test_list_line_is_one_job(monkeypatch, line, names):
    fake_inference = SimpleNamespace(
        interpolate=lambda a, b, **_: a,
        extrapolate=lambda a, b, **_: a,
    )
    monkeypatch.setitem(sys.modules, "jaxcam.interpolation.inference", fake_inference)
    fake_estimator = make_fake_estimator(build_translation(1, 0))
    monkeypatch.setattr("jaxcam.homography.estimator.estimate_pairs", fake_estimator)
    for name in "ab":
        save_image(Path(f"in/x/{name}.png"), render_scene())
    write_files({"in/list.txt": "x/a.png\tgone.png\nx/a.png\tx/b.png\n"})
    for status in ("done", "skipped"):
        assert run_command(f"{line} --list in/list.txt -o out") == ["failed", status]
        assert sorted(read_files("out")) == [f"x/a-b{name}" for name in names]


@pytest.mark.parametrize(
    ("arguments_text", "expected"),
    [("focus --workdir run", "train focus --workdir run"), ("focus logs -o out",) * 2],
)
@pytest.mark.parametrize("launcher", ["local.sh 1", "tpu_vm.sh name zone"])
def test_launchers_distinguish_training_from_other_commands(launcher, arguments_text, expected):
    echo = 'echo "$@"'
    environment = install_scripts(jaxcam='echo jaxcam "$@"', gcloud=echo)
    script, *arguments = f"{launcher} {arguments_text}".split()
    output = subprocess.check_output([LAUNCHERS / script, *arguments], env=environment, text=True)
    assert f"jaxcam {expected} --" in output


@pytest.mark.slow
def test_outputs_are_identical_across_device_and_process_counts():
    for number, positions in enumerate(np.random.default_rng(0).uniform(1, 3, (6, 40))):
        write_files(
            {f"logs/{number % 2}/{number}.csv": "\n".join(["position", *map(str, positions)])}
        )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    environment = install_scripts(jaxcam=f'exec "{sys.executable}" -m jaxcam "$@"') | {"PORT": port}

    def run_focus(launcher_command, extra_options, devices):
        arguments = [*launcher_command, "focus", "logs", *extra_options.split()]
        variables = environment | {"JAX_NUM_CPU_DEVICES": str(devices)}
        subprocess.run(arguments, env=variables, check=True, timeout=300)

    run_focus(["jaxcam"], "-o one --jobs 1", 1)
    run_focus(["jaxcam"], "-o four --jobs 4", 4)
    run_focus([LAUNCHERS / "local.sh", "2"], "-o two --summary s.json", 1)
    assert len(read_files("one")) == 6
    assert read_files("one") == read_files("four") == read_files("two")
    assert read_files("one/.jaxcam") == read_files("two/.jaxcam")
    assert [read_summary_field(summary=f"s.{number}-of-2.json") for number in range(2)] == [
        ["done"] * 3
    ] * 2


def test_camera_card_converts_its_videos_and_names_its_thumbnails(fake_stabilizer, caplog):
    videos = ["a.MXF", "b.wmv", "c.VOB", "d.flv", "e.mpeg"]
    write_files({f"card/{name}": "" for name in [*videos, "a.jpg", "b.jpg"]})
    assert run_command("stabilize card -o out") == ["done"] * 5
    assert caplog.messages[0].endswith("card/a.jpg, card/b.jpg")


def test_location_option_is_recorded_only_if_set(fake_stabilizer, monkeypatch):
    recorded = []
    monkeypatch.setattr(
        "jaxcam.jobs.manifest.build_provenance", lambda options, _: recorded.append(options) or {}
    )
    for extra_options in ([], ["--keep-location"]):
        dispatch_command("stabilize", "none.mp4", "-o", "out/", "--no-network", *extra_options)
    assert [options.get("keep_location") for options in recorded] == [None, True]


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("stabilize", "codec crf preset crop fps strength tripod gyro lens flow"),
        ("interpolate", "codec crf preset factor fps time slow folder_fps quality"),
        ("extrapolate", "quality"),
        ("align", "reference crop pictures codec crf preset"),
        ("focus", "plot strength step steps_per_dioptre column fps"),
    ],
)
def test_default_options_are_recorded_as_in_the_first_release(command, names):
    options = build_parser().parse_args([command, "-o", "out"])
    assert set(_get_recorded_options(options)) == set(names.split())
