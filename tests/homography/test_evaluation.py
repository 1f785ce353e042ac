import json

import numpy as np
import pytest

from jaxcam import JaxcamError
from jaxcam.homography.evaluation import evaluate_estimators
from jaxcam.homography.evaluation_pairs import open_evaluation_set
from jaxcam.homography.metrics import (
    compute_mask_iou,
    compute_point_matching_error,
    compute_transfer_error,
)
from jaxcam.synthetic.planes import CATEGORIES
from tests.commands import dispatch_command
from tests.homography.fakes import build_translation, make_alignment, render_scene, save_image
from tests.media import make_video

SHAPE_HW = 64, 96


@pytest.fixture(autouse=True)
def no_feature_matches(monkeypatch):
    def match_images(a, b):
        assert (a.ndim, a.dtype) == (2, np.float32)
        assert 0 <= b.min() < b.max() <= 1

    monkeypatch.setattr("jaxcam.homography.evaluation.match_images", match_images)


@pytest.fixture
def ca_directory(tmp_path):
    """Three regular pairs that move 5 pixels, and one in low light that moves 10."""
    lines = []
    (tmp_path / "Coordinate-v2").mkdir()
    for n, (video, step) in enumerate([("0000011", 1)] * 3 + [("0000085", 2)]):
        a, b = (f"{video}_{10001 + n + gap}.jpg" for gap in (0, 3))
        for name in (a, b):
            save_image(tmp_path / "Test" / video / name, render_scene())
        points = [[(x, 9.5), (x + 3 * step, 9.5 + 4 * step)] for x in range(6)]
        np.save(tmp_path / "Coordinate-v2" / f"{a}_{b}.npy", {"matche_pts": points})
        lines.append(f"{video}/{a} {video}/{b}\n")
    (tmp_path / "Test_List.txt").write_text("".join(lines))
    return tmp_path


def test_point_error_uses_six_points_and_the_flow_of_their_pixels():
    matches = np.array([[[10.5, 0], [21, 0]]] * 6 + [[[0, 0], [50, 50]]])
    assert compute_point_matching_error(np.diag([2.0, 1, 1]), matches, SHAPE_HW) == pytest.approx(
        0.5
    )


def test_transfer_error_covers_only_the_shared_area():
    assert compute_transfer_error(
        build_translation(3, 4), np.eye(3), SHAPE_HW, SHAPE_HW
    ) == pytest.approx(5)
    # The error is x, whose mean is 24 over the left half, which is visible in b.
    error = compute_transfer_error(np.diag([2.0, 1, 1]), np.eye(3), SHAPE_HW, (64, 48))
    assert error == pytest.approx(24, abs=1)


@pytest.mark.parametrize(
    "matrix", [np.zeros((3, 3)), np.full((3, 3), np.nan), build_translation(1e9, 0)]
)
def test_error_of_a_degenerate_matrix_is_the_diagonal(matrix):
    assert compute_transfer_error(matrix, np.eye(3), SHAPE_HW, SHAPE_HW) == pytest.approx(
        np.hypot(*SHAPE_HW)
    )


def test_mask_iou():
    assert compute_mask_iou(np.array([[0.9, 0.6, 0.4, 0]]), np.array([[0, 1, 1, 0]])) == 1 / 3


def test_ca_averages_the_categories_unweighted(ca_directory):
    def estimate_alignment(a, b):
        assert a.shape == b.shape == (360, 640, 3)
        return make_alignment(a, build_translation(3, 4))

    layout, pairs, scores = evaluate_estimators(ca_directory, {"model": estimate_alignment})
    assert (layout, pairs) == ("CA-Unsupervised", 4)
    assert scores["identity"][:3] == ({"RE": 5, "LL": 10}, 7.5, 5)
    assert scores["model"][:3] == ({"RE": 0, "LL": 5}, 2.5, 0)
    assert [row.given_up for row in scores.values()] == [0, 4, 0]
    assert scores["model"].mask_iou is None


def test_subset_samples_every_group(ca_directory):
    assert [pair.group for pair in open_evaluation_set(ca_directory, 2).pairs] == ["RE", "LL"]
    assert open_evaluation_set(ca_directory, 99).pair_count == 4


def test_missing_file_raises_before_any_pair_is_read(ca_directory):
    (ca_directory / "Test/0000085/0000085_10007.jpg").unlink()
    with pytest.raises(JaxcamError, match=r"10007\.jpg does not exist"):
        open_evaluation_set(ca_directory)


def test_sequence_is_scored_from_its_first_image(tmp_path):
    for number in (1, 2):
        save_image(tmp_path / "v_a" / f"{number}.ppm", render_scene())
    np.savetxt(tmp_path / "v_a/H_1_2", build_translation(3, 4))
    scores = evaluate_estimators(
        tmp_path, {"model": lambda a, b: make_alignment(a, build_translation(3, 4))}
    ).scores
    assert scores["identity"].groups == {"viewpoint": pytest.approx(5)}
    assert scores["model"].mean == 0


def test_synthetic_scenes_from_videos_are_deterministic_and_score_masks(tmp_path):
    make_video(tmp_path / "a.mp4", np.stack([render_scene()] * 2))
    plane_masks = {
        pair.a.tobytes(): pair.plane_mask for pair in open_evaluation_set(tmp_path, 5).pairs
    }

    def estimate_true_mask(a, b):
        return make_alignment(a, np.eye(3))._replace(mask=plane_masks[a.tobytes()])

    scores = evaluate_estimators(tmp_path, {"oracle": estimate_true_mask}, max_pair_count=5).scores
    assert tuple(scores["oracle"].groups) == CATEGORIES
    assert 0.8 < scores["identity"].mask_iou < scores["oracle"].mask_iou == 1


def test_unknown_directory_layout_raises(tmp_path):
    with pytest.raises(JaxcamError, match="no videos, and is not laid out"):
        open_evaluation_set(tmp_path)


def test_command_prints_one_row_per_stage(ca_directory, monkeypatch, capsys):
    def estimate_alignment(a, b, weights, stages, dtype):
        return make_alignment(a, build_translation(3, 4) if stages == "both" else np.eye(3))

    def run_command(*arguments):
        assert dispatch_command("eval", "homography", *arguments) == 0
        return capsys.readouterr().out

    monkeypatch.setattr("jaxcam.homography.inference.estimate_homography", estimate_alignment)
    assert "| both | 0.000 | 5.000 | 2.500 | 0.000 |" in " ".join(
        run_command(str(ca_directory)).split()
    )
    scores = json.loads(run_command(str(ca_directory), "--json", "--stages", "network", "both"))[
        "scores"
    ]
    assert [row["mean"] for row in scores.values()] == [7.5, 7.5, 7.5, 2.5]
    assert "Mask IoU" in run_command("--pairs", "1")
