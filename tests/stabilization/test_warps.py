"""Saved warps, and the other results of `jaxcam stabilize`. OpenCV is the maps' oracle."""

from dataclasses import replace

import cv2
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcam
from jaxcam.stabilization.metrics import measure_motion
from tests.commands import run_main
from tests.media import make_video, probe_media, to_grey

LOSSLESS = {"codec": "ffv1", "pix_fmt": "yuv420p"}


def remap_frames(frames, warps, interpolation=cv2.INTER_CUBIC):
    maps = (warps.compute_map(index, frames.shape[2:0:-1]) for index in range(len(frames)))
    options = {"borderMode": cv2.BORDER_REPLICATE}
    return np.stack(
        [
            cv2.remap(x, xy, None, interpolation, **options)
            for x, xy in zip(frames, maps, strict=True)
        ]
    )


def read_lumas(path):
    return np.stack([x.to_ndarray()[: x.height] for x in probe_media(path).frames])


def measure_error(first, second):
    return np.abs(first.astype(float) - second).mean(axis=(1, 2)).max()


def add_bars(frames):
    barred = np.maximum(frames, 40)
    barred[:, :22] = barred[:, -22:] = 0
    return barred


@pytest.fixture(scope="module")
def saved(tmp_path_factory, shaky):
    """A directory with in.mkv, out.mkv and its warps w.npz."""
    directory = tmp_path_factory.mktemp("saved")
    source = make_video(directory / "in.mkv", shaky[:30], sound="flac", **LOSSLESS)
    options = "--codec", "ffv1", "--save-warps", directory / "w.npz"
    assert run_main("stabilize", source, "-o", directory / "out.mkv", *options).returncode == 0
    return directory


@pytest.fixture(scope="module")
def warps(saved):
    return jaxcam.load_warps(saved / "w.npz")


def test_saved_maps_reproduce_the_result(saved, warps):
    source, result = read_lumas(saved / "in.mkv"), read_lumas(saved / "out.mkv")
    assert measure_error(remap_frames(source, warps), result) < 0.3 < measure_error(source, result)
    np.testing.assert_allclose(warps.times_s, np.arange(30) / 30, atol=1e-3)


def test_labels_keep_their_values_at_another_resolution(warps):
    labels = np.random.default_rng(0).integers(0, 99, (30, 360, 640), np.uint8)
    result = warps.warp_frames(labels.astype(np.int64) << 40, "nearest")
    expected = remap_frames(labels, warps, cv2.INTER_NEAREST).astype(np.int64) << 40
    assert result.dtype == np.int64 and (result == expected).mean() > 0.999


def test_points_invert_the_map(warps):
    source_xy = warps.compute_map(7)[[0, 90, 179], [0, 100, 319]]
    result = warps.warp_points(7, [*source_xy, (-50, 0), (np.nan, 0)])
    expected = [(0, 0), (100, 90), (319, 179), (np.nan, np.nan), (np.nan, np.nan)]
    np.testing.assert_allclose(result, expected, atol=1e-3)


def test_frames_that_do_not_fit_the_warps_are_rejected(warps, saved, tmp_path):
    for shape, message in [((29, 180, 320), r"\[30, H, W\]"), ((30, 180, 180), "aspect ratio")]:
        with pytest.raises(jaxcam.JaxcamError, match=message):
            warps.warp_frames(np.zeros(shape, np.uint8))
    with pytest.raises(jaxcam.JaxcamError, match='need method="nearest"'):
        warps.warp_frames(np.zeros((30, 180, 320), bool))
    with pytest.raises(jaxcam.JaxcamError, match="cannot take crop, tripod"):
        jaxcam.stabilize_video(saved / "in.mkv", "o.mp4", apply_warps=warps, crop=1, tripod=True)
    with pytest.raises(jaxcam.JaxcamError, match=r"w\.npz exists"):
        jaxcam.stabilize_video(saved / "in.mkv", tmp_path / "o.mp4", save_warps=saved / "w.npz")


def test_invalid_files_are_rejected(warps, saved, tmp_path):
    np.savez(tmp_path / "other.npz", x=1)
    (tmp_path / "truncated.npz").write_bytes((saved / "w.npz").read_bytes()[:9000])
    replace(warps, step=1).save(tmp_path / "step.npz")
    for path in [saved / "in.mkv", *tmp_path.iterdir()]:
        with pytest.raises(jaxcam.JaxcamError, match="is not a file of saved warps"):
            jaxcam.load_warps(path)


@pytest.mark.slow
def test_camera_path_is_the_true_motion(shaky):
    angles, shifts = np.random.default_rng(0).normal(0, [[0.004], [1.5]], (2, 30))
    frames = []
    for angle, shift in zip(angles - angles[0], shifts - shifts[0], strict=True):
        matrix = cv2.getRotationMatrix2D((159.5, 89.5), np.degrees(angle), 1)
        matrix[0, 2] -= shift
        frames.append(cv2.warpAffine(shaky[0], matrix, (320, 180), borderMode=cv2.BORDER_REFLECT))
    warps = jaxcam.estimate_warps(np.stack(frames), crop=0.9)
    for axis, expected in ((0, shifts - shifts[0]), (2, angles - angles[0])):
        assert np.diff(warps.camera_path[:, axis] - expected).std() < 0.1 * np.diff(expected).std()
        assert np.diff(warps.stabilized_path[:, axis]).std() < 0.1 * np.diff(expected).std()


@pytest.mark.slow
def test_master_copy_gets_the_warps_of_its_proxy(saved, warps, shaky, tmp_path):
    frames = np.stack(
        [cv2.resize(x, (640, 360), interpolation=cv2.INTER_CUBIC) for x in shaky[:30]]
    )
    master = make_video(tmp_path / "master.mkv", frames, **LOSSLESS)
    options = "--apply-warps", saved / "w.npz", "--codec", "ffv1"
    assert run_main("stabilize", master, "-o", tmp_path / "o.mkv", *options).returncode == 0
    expected = remap_frames(read_lumas(master), warps)
    assert measure_error(read_lumas(tmp_path / "o.mkv"), expected) < 0.3
    assert measure_error(warps.warp_frames(read_lumas(master)), expected) < 0.3
    reduced = np.stack([cv2.resize(x, (320, 180)) for x in probe_media(tmp_path / "o.mkv").rgb])
    assert measure_error(reduced, probe_media(saved / "out.mkv").rgb) < 2.5
    failure = run_main("stabilize", master, "-o", tmp_path / "p.mkv", *options, "--end", 0.5)
    assert "for 30 frames, but the video has 15" in failure.stderr


def test_comparison_has_the_source_on_the_left(saved, tmp_path):
    jaxcam.stabilize_video(saved / "in.mkv", tmp_path / "o.mkv", compare=True, codec="ffv1")
    expected = np.dstack([read_lumas(saved / name) for name in ("in.mkv", "out.mkv")])
    np.testing.assert_array_equal(read_lumas(tmp_path / "o.mkv"), expected)


@pytest.mark.slow
def test_comparison_of_rotated_video_at_another_size(shaky, tmp_path):
    source = make_video(tmp_path / "in.mov", shaky[:3], rotation=[-90])
    jaxcam.stabilize_video(source, tmp_path / "o.mov", compare=True, size=(100, 160), crop=1)
    displayed = np.rot90(probe_media(tmp_path / "o.mov").rgb[0], -1)
    expected = cv2.resize(np.rot90(shaky[0], -1), (90, 160), interpolation=cv2.INTER_AREA)
    assert displayed.shape == (160, 190, 3)
    assert np.abs(displayed[:, :90].astype(int) - expected).mean() < 8


@pytest.mark.slow
def test_factor_and_slow_equal_two_lossless_passes(saved, tmp_path):
    options = "--factor", 2, "--slow", 1.5, "--codec", "ffv1"
    assert (
        run_main("stabilize", saved / "in.mkv", "-o", tmp_path / "one.mkv", *options).returncode
        == 0
    )
    jaxcam.interpolate_video(
        saved / "out.mkv", tmp_path / "two.mkv", factor=2, slow=1.5, codec="ffv1"
    )
    one, two = (probe_media(tmp_path / name) for name in ("one.mkv", "two.mkv"))
    assert len(one.rgb) == 90 and one.sound_packets == two.sound_packets
    np.testing.assert_array_equal(one.times_s, two.times_s)
    np.testing.assert_array_equal(one.rgb, two.rgb)


@pytest.mark.slow
def test_batch_saves_warps_beside_each_output(saved, tmp_path):
    arguments = "stabilize", saved / "in.mkv", "-o", tmp_path, "--save-warps"
    assert "needs a file for -o" in run_main(*arguments, "w.npz").stderr
    assert run_main(*arguments).returncode == 0
    assert len(jaxcam.load_warps(tmp_path / "in.mkv.warps.npz")) == 30
    assert "up to date" in run_main(*arguments).stderr


def test_letterbox_bars_stay_in_place(shaky, tmp_path):
    source = make_video(tmp_path / "in.mkv", add_bars(shaky[:30]), **LOSSLESS)
    jaxcam.stabilize_video(source, tmp_path / "o.mkv", codec="ffv1", save_warps=tmp_path / "w.npz")
    before, after = read_lumas(source), read_lumas(tmp_path / "o.mkv")
    assert (after[:, :22] == 16).all() and (after[:, -22:] == 16).all()
    assert after[:, 22:-22].min() > 30
    jitters = [measure_motion(list(x[:, 22:-22].copy()), 30).jitter for x in (before, after)]
    assert jitters[1] < 0.2 * jitters[0]
    # OpenCV's kernel reads into the bars at the image's edge.
    remapped = remap_frames(before, jaxcam.load_warps(tmp_path / "w.npz"))
    assert measure_error(remapped, after) < 0.4


@pytest.mark.slow
def test_arrays_keep_their_bars_unless_resized(shaky):
    frames = add_bars(shaky[:30])
    result = jaxcam.stabilize(frames)
    assert not result[:, :22].any() and not result[:, -22:].any()
    assert (
        measure_motion(to_grey(result[:, 22:-22]), 30).jitter
        < 0.2 * measure_motion(to_grey(frames[:, 22:-22]), 30).jitter
    )
    np.testing.assert_array_equal(jaxcam.stabilize(jnp.asarray(frames)), result)
    assert jaxcam.stabilize(frames, size=(100, 180)).min() > 15
