import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import jaxcam
from jaxcam.errors import JaxcamError
from jaxcam.interpolation.benchmark_layouts import is_vimeo_directory, list_vimeo_triplets
from jaxcam.interpolation.evaluation import evaluate, repeat_last
from jaxcam.interpolation.metrics import MAX_PSNR, compute_psnr, compute_ssim
from tests.commands import dispatch_command
from tests.media import make_numbered_frames, make_video

LAYOUTS = {
    "vimeo": ("Vimeo-90K", "sequences/{}/1/im1", "sequences/{}/1/im2", "sequences/{}/1/im3"),
    "vimeo test": ("Vimeo-90K", "target/{}/1/im1", "target/{}/1/im2", "target/{}/1/im3"),
    "vimeo separate": ("Vimeo-90K", "input/{}/1/im1", "target/{}/1/im2", "input/{}/1/im3"),
    "middlebury": (
        "Middlebury",
        "other-data/{}/frame10",
        "other-gt-interp/{}/frame10i11",
        "other-data/{}/frame11",
    ),
    "scenes": ("Middlebury", "{}/frame10", "{}/frame10i11", "{}/frame11"),
    "ucf": ("UCF101", *(f"ucf101_interp_ours/{{}}/frame_{n}" for n in ("00", "01_gt", "02"))),
}


def create_flat_image(level, size=8):
    return np.full((size, size, 3), level, np.uint8)


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), image)


def write_benchmark(directory, variant):
    """The inputs' mean has an error of 1 level in scene a and 10 in b; the last frame has 51."""
    layout, *names = LAYOUTS[variant]
    for scene, levels in {"a": (1, 50, 101), "b": (19, 50, 101)}.items():
        for name, level in zip(names, levels, strict=True):
            save_image(directory / f"{name.format(scene)}.png", create_flat_image(level))
    if variant.startswith("vimeo"):
        (directory / "tri_testlist.txt").write_bytes(b"a/1\r\nb/1\r\n\r\n")
    return layout


def test_psnr_and_ssim_match_reference_implementations():
    rng = np.random.default_rng(0)
    target = rng.integers(0, 200, (17, 23, 3), np.uint8)
    image = target + rng.integers(0, 56, target.shape, np.uint8)
    assert compute_psnr(image, target) == pytest.approx(cv2.PSNR(image, target))

    def blur_volume(volume):
        return gaussian_filter(volume, 1.5, radius=5, mode="nearest")

    a, b = image / 255, target / 255
    variances = blur_volume(a * a) - blur_volume(a) ** 2 + blur_volume(b * b) - blur_volume(b) ** 2
    brightness = (2 * blur_volume(a) * blur_volume(b) + 1e-4) / (
        blur_volume(a) ** 2 + blur_volume(b) ** 2 + 1e-4
    )
    structure = (2 * (blur_volume(a * b) - blur_volume(a) * blur_volume(b)) + 9e-4) / (
        variances + 9e-4
    )
    assert compute_ssim(image, target) == pytest.approx((brightness * structure).mean())
    assert (compute_psnr(target, target), compute_ssim(target, target)) == pytest.approx(
        (MAX_PSNR, 1)
    )


@pytest.mark.parametrize("variant", LAYOUTS)
def test_benchmark_layout_is_detected_and_scored(tmp_path, variant):
    expected = write_benchmark(tmp_path, variant)
    layout, frames, scores = evaluate(tmp_path, repeat_last)
    assert (layout, frames, is_vimeo_directory(tmp_path)) == (expected, 2, expected == "Vimeo-90K")
    assert scores["model"].absolute_error == 51
    assert scores["mean of both"].psnr == pytest.approx(20 * np.log10(255) - 10)


def test_video_holds_out_every_other_frame(tmp_path):
    frames = np.stack([create_flat_image(10 * i) for i in range(8)])
    video = make_video(tmp_path / "in.mkv", frames, codec="ffv1", pix_fmt="bgr0")
    inputs = []

    def extrapolate_linearly(a, b):
        inputs.append((a[0, 0, 0], b[0, 0, 0]))
        return 2 * b - a

    assert evaluate(video, extrapolate_linearly).scores["mean of both"].exact_frames == 3
    _, count, scores = evaluate(video, extrapolate_linearly, extrapolate=True, frames=2)
    assert inputs == [(0, 20), (20, 40), (40, 60), (0, 10), (20, 30)]
    assert (count, scores["model"].exact_frames, scores["repeat last"].absolute_error) == (2, 2, 10)


def test_numbered_16_bit_frames_are_read_as_video(tmp_path):
    for number in range(9, 12):
        save_image(tmp_path / f"frame{number}.png", create_flat_image(number) * np.uint16(257))
    layout, frames, scores = evaluate(tmp_path, repeat_last)
    assert (layout, frames, scores["model"].absolute_error) == ("video", 1, 1)


def test_invalid_datasets_and_predictions_raise(tmp_path):
    write_benchmark(tmp_path, "scenes")
    save_image(tmp_path / "b/frame11.png", create_flat_image(0, size=9))
    with pytest.raises(JaxcamError, match="differ in size: 8x8, 8x8, 9x9"):
        evaluate(tmp_path, repeat_last)
    (tmp_path / "b/frame10i11.png").unlink()
    with pytest.raises(JaxcamError, match="b has no frame10i11"):
        evaluate(tmp_path, repeat_last)
    with pytest.raises(JaxcamError, match="fewer than three"):
        evaluate(
            make_video(tmp_path / "in.mp4", np.stack([create_flat_image(0, 16)] * 2)), repeat_last
        )
    with pytest.raises(JaxcamError, match="no tri_trainlist"):
        list_vimeo_triplets(tmp_path, "train")
    with pytest.raises(ValueError, match="must be uint8"):
        evaluate(tmp_path / "a", lambda a, b: a / 255)


def test_benchmark_layouts_do_not_import_av():
    code = "import sys, jaxcam.interpolation.benchmark_layouts; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_command_passes_options_to_the_model(tmp_path, monkeypatch, capsys):
    write_benchmark(tmp_path, "ucf")
    calls = []

    def run_evaluation(*arguments):
        assert dispatch_command("eval", "interpolation", tmp_path, *arguments) == 0
        return capsys.readouterr().out

    def predict_frame(a, b, **options):
        calls.append(options)
        return create_flat_image(50)

    for name in ("interpolate", "extrapolate"):
        monkeypatch.setitem(vars(jaxcam), name, predict_frame)
    assert "model: 1 exact frames" in run_evaluation("--frames", "1")
    options = "--quality", "fast", "--weights", "mine", "--dtype", "bfloat16"
    report = json.loads(run_evaluation("--extrapolate", "--json", *options))
    assert report["scores"]["model"] == report["scores"]["repeat last"]
    assert calls[0] == {"t": 0.5, "quality": "best", "weights": None, "dtype": "float32"}
    assert calls[1:] == [{"quality": "fast", "weights": "mine", "dtype": "bfloat16"}] * 2


def test_directory_of_clips_is_scored_in_a_range_without_pairing_across_clips(tmp_path):
    frames = make_numbered_frames(9)
    make_video(tmp_path / "video.mp4", frames, options={"crf": "0"})
    (tmp_path / "sequence").mkdir()
    for index, frame in enumerate(frames[:8]):
        cv2.imwrite(str(tmp_path / f"sequence/{index}.png"), frame)
    layout, frame_count, scores = evaluate(tmp_path, repeat_last)
    assert (layout, frame_count) == ("2 videos", 4 + 3)
    # Brightness is linear in time within a clip.
    assert scores["mean of both"].absolute_error < 1.5
    assert evaluate(tmp_path, repeat_last, start=0.09, end=0.19).frames == 2
