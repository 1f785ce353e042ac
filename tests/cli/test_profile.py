"""`jaxcam profile`."""

import gzip
import json

import cv2
import pytest

from tests.commands import run_main

pytestmark = pytest.mark.unoptimized

SMALL_OPTIONS = "--size", "40x24", "--batch", "2", "--seconds", "0"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_profile(*arguments):
    return run_main("profile", *arguments)


def test_output_files_and_comparison_with_a_saved_run(tmp_path):
    files = "--hlo", "hlo", "--trace", "traces", "--plot", "roof.png"
    first = run_profile("lstm", "census_transform", *SMALL_OPTIONS, "--json", *files)
    assert first.returncode == 0, first.stderr
    run = json.loads(first.stdout)
    lstm, census = run["profiles"]
    assert lstm["matrix_flops"] == lstm["analytic_flops"] == 2 * 20 * 2 * 2 * 32 * 128
    assert census["settings"] == {"batch": 2, "size": "40x24", "dtype": "float32"}
    assert census["bytes"] == 2 * 40 * 24 * (3 + 1) * 4
    assert lstm["operations"][0]["name"] in (tmp_path / "hlo/lstm.hlo").read_text()
    (trace,) = (tmp_path / "traces/lstm").rglob("perfetto_trace.json.gz")
    assert json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert cv2.imread("roof.png").std() > 0

    # PowerShell's redirection writes UTF-16.
    lstm["time"] |= {"median_s": 1e3, "low_s": 1e3}
    (tmp_path / "old.json").write_text(json.dumps(run), encoding="utf-16")
    second = run_profile("lstm", "remap", *SMALL_OPTIONS, "--compare", "old.json")
    compared = [line.split()[1] for line in second.stdout.splitlines() if "compared" in line]
    assert float(compared[0].removesuffix("x")) > 1000
    assert "the saved run has no profile" in second.stdout


def test_list_shows_defaults_and_descriptions():
    lstm, step = run_profile("--list", "lstm", "focus_step").stdout.splitlines()
    assert lstm.split()[:4] == ["lstm", "batch=4096", "dtype=float32", "Bidirectional"]
    assert step.index("The recipe's") == lstm.index("Bidirectional")


@pytest.mark.slow
def test_models_table_reports_scaling_across_devices():
    result = run_profile(
        "--models", "focus_ulstm20_ma", "--dtype", "float32", "--seconds=0", "--json"
    )
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)["profiles"]
    cases = [(row["kind"], row["devices"], row["batch"]) for row in rows]
    assert cases == [(kind, count, count) for kind in ("forward", "step") for count in (1, 4)]
    for single_device, four_devices in (rows[:2], rows[2:]):
        ratio = single_device["time"]["median_s"] / four_devices["time"]["median_s"]
        assert single_device["scaling_efficiency"] is None
        assert four_devices["scaling_efficiency"] == pytest.approx(ratio)
        assert 0 < single_device["utilization"] < 1
    assert result.stderr.splitlines()[-1].split()[:4] == [
        "focus_ulstm20_ma",
        "step",
        "float32",
        "4",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["remp"], "did you mean remap?"),
        (["--size", "big"], "like 1920x1080"),
        (["--models", "--grad"], "cannot be combined"),
        (["--batch", "0"], "positive integer"),
        (["remap", "--size", "90000x90000"], "the maximum is"),
        (["lstm", "--dtype", "uint8"], "floating-point"),
        (["census_match", "--grad"], "no gradient"),
        (["--compare", "existing.png"], "not the output of"),
        (["remap", "--target", "h1000"], "did you mean h100"),
        (["--plot", "existing.png"], "--force"),
    ],
)
def test_invalid_arguments_print_one_error_line(tmp_path, arguments, message):
    (tmp_path / "existing.png").write_text("original")
    result = run_profile(*arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert (tmp_path / "existing.png").read_text() == "original"
