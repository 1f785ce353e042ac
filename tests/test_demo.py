"""Each system's part of `jaxcam demo`, and the command that combines them."""

import re
from importlib import import_module
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from jaxcam import registry
from jaxcam.demo.panels import DemoResult
from jaxcam.stabilization.metrics import measure_motion
from tests.commands import run_main
from tests.media import probe_media, to_grey


def run_demo(system, directory):
    demo = import_module(f"jaxcam.demo.{system}")
    result = demo.run_demo(directory, seed=0, force=False)
    assert {path.name for path in directory.iterdir()} == set(demo.FILES)
    assert [(x.dtype, x.shape[2]) for x in result.before_and_after.values()] == [(np.uint8, 3)] * 2
    return result


def test_stabilization_demo_reduces_jitter(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcam.demo.stabilization._FRAMES", 40)
    run_demo("stabilization", tmp_path)
    left, right = np.split(probe_media(tmp_path / "stabilization.mp4").rgb, 2, axis=2)
    assert (
        measure_motion(to_grey(right), 30).jitter < 0.15 * measure_motion(to_grey(left), 30).jitter
    )
    assert cv2.imread(str(tmp_path / "stabilization_path.png")).std() > 10
    _, flow, fused = np.split(probe_media(tmp_path / "stabilization_gyro.mp4").rgb, 3, axis=2)
    margins = (np.abs(np.diff(clip[:, 60:, :12].astype(int), axis=0)) for clip in (flow, fused))
    # The median, because the subject enters the margin in a few frames.
    flow_change, fused_change = (np.median(margin.mean(axis=(1, 2, 3))) for margin in margins)
    assert fused_change < 0.5 * flow_change


@pytest.mark.unoptimized
def test_interpolation_demo_halves_the_largest_frame_difference(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcam.demo.interpolation._SOURCE_FRAMES", 3)
    run_demo("interpolation", tmp_path)
    clips = np.split(probe_media(tmp_path / "slow_motion.mp4").rgb.astype(int), 2, axis=2)
    repeated, interpolated = (np.abs(np.diff(clip, axis=0)).mean(axis=(1, 2, 3)) for clip in clips)
    assert interpolated.max() < 0.5 * repeated.max()


@pytest.mark.unoptimized
def test_homography_demo_aligns_the_plane(tmp_path):
    run_demo("homography", tmp_path)
    *overlays, mask = np.split(cv2.imread(str(tmp_path / "alignment.png")).astype(int), 3, 1)
    on_plane = mask[..., 2] - mask[..., 1] < 30
    before, after = ((abs(x[..., 0] - x[..., 1]) > 10)[on_plane].mean() for x in overlays)
    assert 0.3 < on_plane.mean() < 0.8
    assert after < 0.2 * before


@pytest.mark.unoptimized
def test_focus_demo_halves_lens_travel(tmp_path):
    hunting, smoothed = map(float, re.findall(r"[\d.]+", run_demo("focus", tmp_path).summary))
    assert smoothed < 0.5 * hunting


def test_command_combines_every_system_and_overwrites_nothing(tmp_path, monkeypatch):
    def make_stub(system):
        def run_stub(directory, *, seed, force):
            (directory / system).touch()
            image = np.zeros((4, 4, 3), np.uint8)
            return DemoResult({"before": image, "after": image}, f"{system} {seed}")

        return SimpleNamespace(FILES=[system], run_demo=run_stub)

    monkeypatch.setattr("jaxcam.demo.overview._DEMOS", list(map(make_stub, registry.SYSTEMS)))
    result = run_main("demo", "-o", tmp_path, "--seed", "3")
    assert result.returncode == 0, result.stderr
    paths = [str(tmp_path / name) for name in (*registry.SYSTEMS, "overview.jpg")]
    assert result.stdout.splitlines() == paths + [f"{system} 3" for system in registry.SYSTEMS]
    assert cv2.imread(paths[-1]).shape == (2 * 184, 4 * 324, 3)
    assert "exists" in run_main("demo", "-o", tmp_path).stderr
