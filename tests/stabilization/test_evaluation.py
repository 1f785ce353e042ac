import json
import math
import tracemalloc

import cv2
import numpy as np
import pytest

import jaxcam
from jaxcam.errors import JaxcamError
from jaxcam.io.video.clip import ReadOptions
from jaxcam.stabilization.evaluation import sensorflow
from jaxcam.stabilization.evaluation.dataset import find_clips, find_results
from jaxcam.stabilization.evaluation.scores import compute_angular_velocity, score_videos
from jaxcam.stabilization.evaluation.videos import GreyVideo, open_result
from jaxcam.stabilization.metrics import measure_motion
from tests.commands import dispatch_command
from tests.media import make_numbered_frames, make_video

LOSSLESS = {"qp": "0", "preset": "ultrafast"}
CENTRED = np.array([[1, 0, -159.5], [0, 1, -119.5], [0, 0, 1]])


def render_scene():
    """Tiles of random brightness, 320x240."""
    rng, image = np.random.default_rng(0), np.full((240, 320), 128, np.uint8)
    for x, y, width, height, level in rng.integers(
        [0, 0, 8, 8, 30], [310, 230, 40, 40, 220], (70, 5)
    ):
        image[y : y + height, x : x + width] = level
    return cv2.GaussianBlur(image, (0, 0), 1)


SCENE = render_scene()


def warp_scene(matrix):
    """The scene under a homography about its centre."""
    warp = np.linalg.inv(CENTRED) @ matrix @ CENTRED
    return cv2.warpPerspective(SCENE, warp, (320, 240), None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)


def transform_scene(x, y=0.0, zoom=1.0, roll=0.0):
    cos, sin = zoom * math.cos(roll), zoom * math.sin(roll)
    return warp_scene([[cos, -sin, x], [sin, cos, y], [0, 0, 1]])


def write_video(path, frames, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    rgb = np.repeat(np.stack(frames)[..., None], 3, axis=-1)
    return make_video(path, rgb, options=LOSSLESS, **options)


def run_evaluation(capsys, *arguments):
    assert dispatch_command("eval", "stabilization", *arguments) == 0
    return capsys.readouterr().out


def test_low_frequency_fraction_counts_15_bins_including_dc():
    def create_cosine(cycles):
        return np.cos(2 * np.pi * cycles * np.arange(200) / 200)

    # Powers of 1, 1 and 4: a cosine puts half of its amplitude in the lower half.
    assert sensorflow.compute_low_frequency_fraction(
        1 + 2 * create_cosine(14) + 4 * create_cosine(15)
    ) == pytest.approx(2 / 6)


def test_stability_is_mean_over_x_y_and_roll():
    phase = 2 * np.pi * np.arange(49) / 48
    tracker = sensorflow.StabilityTracker()
    for slow, fast in zip(np.sin(2 * phase), np.sin(20 * phase), strict=True):
        tracker.add_frame(transform_scene(8 * slow, 3 * fast, roll=0.02 * slow))
    assert tracker.compute_stability() == pytest.approx(2 / 3, abs=0.02)


def test_view_scores_of_known_crop_and_shear_with_dropped_frames():
    sheared = warp_scene([[1.25, 0.25, 0], [0, 1.25, 0], [0, 0, 1]])
    results = [
        transform_scene(3, zoom=1.1),
        sheared,
        transform_scene(0, zoom=0.9),
        np.zeros_like(SCENE),
    ]
    distortion, cropping, dropped = sensorflow.score_view([SCENE] * 4, results)
    # A shear of s has singular values sqrt(1 + s^2 / 4) + s / 2 and its inverse.
    assert distortion == pytest.approx((math.sqrt(1.01) + 0.1) ** -2, abs=0.02)
    assert cropping == pytest.approx((1 / 1.1 + 1 / math.hypot(1.25, 0.25)) / 2, abs=0.01)
    assert dropped == 2
    assert math.isnan(sensorflow.score_view([SCENE], results[2:3]).cropping)


def test_scores_of_rotated_resized_10_bit_result(tmp_path, capsys):
    source = write_video(tmp_path / "in.mp4", [transform_scene(2 * (i % 2)) for i in range(5)])
    stabilized = [
        cv2.resize(transform_scene(0.5 * (i % 2), zoom=1.25), (480, 360)) for i in range(5)
    ]
    stored = [np.rot90(frame, -1) for frame in stabilized]
    result = write_video(tmp_path / "out.mp4", stored, pix_fmt="yuv420p10le", rotation=(90,))
    plot = tmp_path / "plot.png"
    report = json.loads(run_evaluation(capsys, source, result, "--json", "--plot", plot))
    before, (after,) = report["source"], report["results"]
    assert before["acceleration_px_s2"] == pytest.approx(4 * 30**2, rel=0.03)
    assert after["acceleration_px_s2"] == pytest.approx(30**2, rel=0.1)
    assert [after["cropping"], after["view_kept"]] == pytest.approx([0.8, 0.8], abs=0.02)
    assert min(after["distortion"], after["stretch"]) > 0.98
    assert (after["frames"], after["dropped_frames"], after["untracked_frames"]) == (5, 0, 0)
    assert cv2.imread(str(plot)).std() > 10


@pytest.mark.parametrize(
    ("rotation", "expected"),
    [((90,), np.rot90(SCENE)), ((180,), SCENE[::-1, ::-1]), ((0, True), SCENE[:, ::-1])],
)
def test_frames_are_read_in_display_orientation(tmp_path, rotation, expected):
    (frame,) = GreyVideo(write_video(tmp_path / "in.mp4", [SCENE], rotation=rotation)).read_frames()
    np.testing.assert_allclose(frame.astype(int), expected, atol=2)


def test_angular_velocity_is_independent_of_zoom(tmp_path):
    rate, lens = np.array([0.2, -0.3, 0.1]), np.diag([400.0, 400, 1])

    def write_clip(name, zoom):
        rotations = [cv2.Rodrigues(rate * i / 30)[0] for i in range(5)]
        enlarged = np.diag([zoom, zoom, 1]) @ lens
        return write_video(
            tmp_path / name, [warp_scene(enlarged @ r.T @ np.linalg.inv(lens)) for r in rotations]
        )

    clips = score_videos(write_clip("in.mp4", 1), [write_clip("out.mp4", 1.3)])
    for scored in clips:
        actual = compute_angular_velocity(scored, clips[0].video, 400)
        np.testing.assert_allclose(np.nanmean(actual, axis=0), rate, atol=0.01)


def test_static_clip_has_undefined_stability(tmp_path, capsys):
    still = write_video(tmp_path / "still.mp4", [SCENE] * 4)
    row = run_evaluation(capsys, still, still).splitlines()[5]
    assert [cell.strip() for cell in row.split("|")[2:7]] == [
        "undefined",
        "1.000",
        "1.000",
        "4",
        "0",
    ]


def test_memory_does_not_grow_with_length(tmp_path):
    def measure_peak_bytes(count):
        video = GreyVideo(write_video(tmp_path / f"{count}.mp4", [SCENE] * count))
        tracemalloc.start()
        measure_motion(video.read_resized_frames(), 30)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(25) - measure_peak_bytes(5) < 640 * 480


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([SCENE] * 4, "in.mp4 has 3 frames, but .*out.mp4 has 4"),
        ([np.zeros_like(SCENE)] * 3, "out.mp4: no three consecutive frames"),
        (
            [np.random.default_rng(0).integers(0, 255, (240, 320), np.uint8)] * 3,
            "out.mp4: no result",
        ),
    ],
)
def test_unscorable_videos_raise_jaxcam_error(tmp_path, frames, message):
    source, result = (
        write_video(tmp_path / "in.mp4", [SCENE] * 3),
        write_video(tmp_path / "out.mp4", frames),
    )
    with pytest.raises(JaxcamError, match=message):
        score_videos(source, [result])


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [root / name for name in names]


def test_clips_are_categorized_and_paired_with_results(tmp_path):
    clips = ["Driving/1.mp4", "People/1.mp4", "People/running.mp4", "s2_runing/a.MP4", "s3/a.mp4"]
    create_files(
        tmp_path / "test", *clips, "s3/a_gimbal.mp4", "Gimbal/b.mp4", "s3/._a.mp4", "s3/gyro.txt"
    )
    create_files(tmp_path, "training/s1_running/a.mp4")
    names = ["Driving/1.mkv", "People/1.mp4", "running.mp4", "s2_runing_stab.mp4", "s3/0.png"]
    *videos, image = create_files(tmp_path / "test/out", *names)
    dataset_clips = find_clips(tmp_path, tmp_path / "test/out")
    assert [e.category for e in dataset_clips] == [
        "Parallax",
        "People",
        "People",
        "Running",
        "Other",
    ]
    assert find_results(dataset_clips, tmp_path / "test/out") == [*videos, image.parent]
    videos[2].unlink()
    with pytest.raises(JaxcamError, match="People/running"):
        find_results(dataset_clips, tmp_path / "test/out")


def test_directory_scores_are_averaged_by_category_and_over_clips(tmp_path, capsys, monkeypatch):
    crops = {"a_running": 0.9, "b_running": 0.8, "c_people": 0.7}
    for name in crops:
        write_video(tmp_path / name / "video.mp4", [transform_scene(i) for i in range(3)])

    def write_zoomed_video(source, target, *, weights, **_):
        assert weights == "mine"
        write_video(target, [transform_scene(0, zoom=1 / crops[source.parent.name])] * 3)

    monkeypatch.setitem(vars(jaxcam), "stabilize_video", write_zoomed_video)
    categories = json.loads(run_evaluation(capsys, tmp_path, "--weights", "mine", "--json"))[
        "categories"
    ]
    actual = {name: scores["result"]["cropping"] for name, scores in categories.items()}
    assert actual == pytest.approx({"People": 0.7, "Running": 0.85, "All": 0.8}, abs=0.01)
    assert (categories["All"]["result"]["frames"], categories["All"]["result"]["stability"]) == (
        9,
        None,
    )


def test_image_sequences_are_clips_named_after_their_directories(tmp_path):
    for name in ("running/a", "running/b"):
        (tmp_path / name).mkdir(parents=True)
        for index in range(3):
            (tmp_path / name / f"{index}.png").touch()
    clips = [(clip.name, clip.category) for clip in find_clips(tmp_path)]
    assert clips == [("running/a", "Running"), ("running/b", "Running")]
    assert [clip.name for clip in find_clips(tmp_path / "running/a")] == ["a"]


def test_range_applies_to_a_result_unless_it_is_the_excerpt(tmp_path):
    frames = make_numbered_frames(12)
    make_video(tmp_path / "whole.mp4", frames, options=LOSSLESS)
    make_video(tmp_path / "excerpt.mp4", frames[3:9], options=LOSSLESS)
    options = ReadOptions(start=0.09, end=0.29)
    source = GreyVideo(tmp_path / "whole.mp4", options)
    for name in ("whole.mp4", "excerpt.mp4"):
        result = open_result(tmp_path / name, source, options)
        levels = [frame.mean() for frame in result.read_frames()]
        np.testing.assert_allclose(levels, frames[3:9, 0, 0, 0], atol=2)
