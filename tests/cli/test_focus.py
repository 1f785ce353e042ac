"""`jaxcam focus`, and training, evaluating and profiling its model."""

import json

import cv2
import numpy as np
import pytest

from jaxcam import load, smooth_lens
from jaxcam.focus.evaluation import PAPER_MODELS
from tests.commands import run_main

pytestmark = pytest.mark.unoptimized

MOTOR_STEPS = np.round(500 + 10 * np.sin(np.arange(120) / 2)).astype(int)
SCALE_OPTION = "--steps-per-dioptre", "32"


@pytest.fixture(autouse=True)
def lens_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()
    for name in "ab":
        rows = "".join(f"{frame / 60:.3f},{code}\n" for frame, code in enumerate(MOTOR_STEPS))
        (tmp_path / f"logs/{name}.csv").write_text(f"time_s,lens position\n{rows}")


def run_command(*arguments, status=0):
    result = run_main(*arguments)
    assert result.returncode == status, result.stderr
    return result.stderr if status else result.stdout


def test_command_matches_smooth_lens_and_refuses_to_overwrite():
    run_command("focus", "logs/a.csv", "-o", "out.csv", "--plot", *SCALE_OPTION)
    table = np.genfromtxt("out.csv", delimiter=",", names=True)
    np.testing.assert_array_equal(table["position"], MOTOR_STEPS)
    np.testing.assert_array_equal(
        table["smoothed"], smooth_lens(MOTOR_STEPS, 60, steps_per_dioptre=32, step=1)
    )
    assert cv2.imread("out.png").std() > 0
    assert "--force" in run_command("focus", "logs/a.csv", "-o", "out.csv", *SCALE_OPTION, status=1)
    assert "is an input" in run_command(
        "focus", "logs/a.csv", "-o", "logs/a.csv", "--force", status=1
    )


def test_dtype_option_reaches_the_network():
    for dtype in ("float32", "bfloat16"):
        options = "--dtype", dtype, "--step", "1e-3", *SCALE_OPTION
        run_command("focus", "logs/a.csv", "-o", f"{dtype}.csv", *options)
    exact, rounded = (
        np.genfromtxt(f"{dtype}.csv", delimiter=",", names=True)["smoothed"]
        for dtype in ("float32", "bfloat16")
    )
    assert 0 < np.abs(exact - rounded).max() < 1


def test_fine_tuning_on_logs_lowers_loss_and_exports_weights():
    overrides = ["steps=30", "batch=4", "task.logs=logs", "task.teacher=moving_average"]
    overrides += ["task.steps_per_dioptre=32", "task.frames=60", "optimizer.learning_rate=1e-3"]
    options = [argument for override in overrides for argument in ("--set", override)]
    output = run_command(
        "train", "focus", "--workdir", "run", "--init", "focus_blstm10_sg", *options
    )
    before, after = (float(line.split()[2].rstrip(",")) for line in output.splitlines()[:2])
    assert after < before
    assert load("run/weights.safetensors").config == load("focus_blstm10_sg").config


@pytest.mark.slow
def test_config_profile_reports_collectives():
    small_options = "--batch", "4", "--set", "task.frames=16", "--set", "task.controllers=['peak']"
    output = run_command("profile", "--config", "focus", *small_options, "--seconds", "0", "--json")
    (step,) = json.loads(output)["profiles"]
    assert (step["devices"], step["items"]) == (4, 4)
    assert 0 < step["collective_share"] < 1


@pytest.fixture
def small_evaluation(monkeypatch):
    """Two of the paper's eight models, since each compiles once for each data set."""
    for name in set(PAPER_MODELS) - {"MA, ULSTM-20", "SG, BLSTM-40"}:
        monkeypatch.delitem(PAPER_MODELS, name)


def test_evaluation_reports_logs_and_simulated_scenes_separately(small_evaluation):
    simulation = "--scenes", "1", "--frames", "20"
    output = run_command(
        "eval", "focus", "--log", "logs/a.csv", *SCALE_OPTION, *simulation, "-o", "plot.png"
    )
    log_section, simulated = output.split("## ")[1:]
    assert log_section.startswith("Real log")
    assert "/ n/a" in log_section
    assert simulated.startswith("1 simulated")
    assert "| SG, BLSTM-40 " in simulated
    assert cv2.imread("plot.png").std() > 0


@pytest.mark.slow
def test_evaluation_on_a_focal_stack_runs_every_paper_model(tmp_path):
    (tmp_path / "stack").mkdir()
    texture = np.random.default_rng(0).integers(0, 256, (60, 80), np.uint8)
    for k in range(12):
        cv2.imwrite(f"stack/{k}.png", cv2.GaussianBlur(texture, (0, 0), 0.3 + 0.3 * abs(k - 7)))
    output = run_command("eval", "focus", "--stack", "stack")
    assert output.startswith("## Real stack")
    assert all(f"| {name} " in output for name in PAPER_MODELS)
    # With a static subject, all travel is hunting.
    row = next(line for line in output.splitlines() if line.startswith("| global "))
    assert float(row.split("|")[2]) > 64
