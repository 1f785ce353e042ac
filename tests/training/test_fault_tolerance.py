"""`jaxcam train` under signals. Clusters use explicit loopback addresses, without detection."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.unoptimized]

TOY_SCRIPT = Path(__file__).with_name("toy.py")
RECIPE = """
system = "toy"
steps = 24
batch = 16
accumulate = 2
average = 0.5
log_every = 1
evaluate_every = 8
checkpoint_every = 4
optimizer.learning_rate = 0.05

[[phases]]
start = 0.5
task.adversarial = 0.1
"""
# Delays the run, so that a signal arrives before it finishes.
DELAY_OPTIONS = "--set", "task.load_delay_s=0.25"


class ProcessRunner:
    """Starts training processes in `directory`. A run's `name` is its workdir."""

    def __init__(self, directory):
        self.directory, self.processes = directory, []
        (directory / "toy.toml").write_text(RECIPE)

    def build_environment(self, device_count):
        return os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": "cpu"}

    def start_process(self, command, device_count=1, **environment):
        process = subprocess.Popen(
            command,
            cwd=self.directory,
            env=self.build_environment(device_count) | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def start_training(self, name, *options, **settings):
        return self.start_process(
            [sys.executable, TOY_SCRIPT, "toy.toml", "--workdir", name, *options], **settings
        )

    def start_two_processes(self, name, *options):
        cluster = "--coordinator", f"127.0.0.1:{find_free_port()}", "--processes", "2"
        return [
            self.start_training(name, *options, *cluster, "--process-id", i, device_count=2)
            for i in "01"
        ]

    def wait_for_checkpoint(self, name, step):
        deadline, checkpoints = time.monotonic() + 120, self.directory / name / "checkpoints"
        while not any(
            int(path.name) >= step for path in checkpoints.glob("*") if path.name.isdecimal()
        ):
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def read_losses(self, name):
        rows = [
            json.loads(x)
            for x in (self.directory / name / "metrics.jsonl").read_text().splitlines()
        ]
        assert [row["step"] for row in rows] == list(range(1, 25))
        return [row["loss"] for row in rows] + [rows[-1]["validation/loss"]]

    def read_weights(self, name):
        return (self.directory / name / "weights.safetensors").read_bytes()


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_exit(process, exit_code=0):
    """Returns the output. An `exit_code` of None expects any failure."""
    output, _ = process.communicate(timeout=180)
    assert process.returncode == exit_code if exit_code is not None else process.returncode, output
    return output


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    runner = ProcessRunner(tmp_path_factory.mktemp("faults"))
    wait_for_exit(runner.start_training("uninterrupted"))
    yield runner
    for process in runner.processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


@pytest.fixture(scope="module")
def two_process_run(runner):
    for process in runner.start_two_processes("two_process_run"):
        wait_for_exit(process)
    return "two_process_run"


def test_losses_match_across_device_and_process_counts(runner, two_process_run):
    wait_for_exit(runner.start_training("four", device_count=4))
    for name in ("four", two_process_run):
        np.testing.assert_allclose(
            runner.read_losses(name), runner.read_losses("uninterrupted"), rtol=2e-3
        )


def test_resume_after_sigkill_is_bit_identical(runner):
    wait_for_exit(runner.start_training("killed", KILL_DURING_SAVE="8"), -signal.SIGKILL)
    assert any("tmp" in path.name for path in (runner.directory / "killed/checkpoints").iterdir())
    second = runner.start_training("killed", *DELAY_OPTIONS)
    runner.wait_for_checkpoint("killed", 12)
    second.kill()
    assert "resumed from step 4" in wait_for_exit(second, -signal.SIGKILL)
    assert "resumed from step" in wait_for_exit(runner.start_training("killed"))
    assert runner.read_weights("killed") == runner.read_weights("uninterrupted")
    assert runner.read_losses("killed") == runner.read_losses("uninterrupted")


def test_lease_conflict_sigterm_save_and_resume_on_other_device_count(runner):
    first = runner.start_training("stopped", *DELAY_OPTIONS, "--set", "checkpoint_every=3")
    runner.wait_for_checkpoint("stopped", 3)
    first.send_signal(signal.SIGSTOP)
    assert f"(process {first.pid} on" in wait_for_exit(runner.start_training("stopped"), 1)
    first.terminate()
    first.send_signal(signal.SIGCONT)
    step = wait_for_exit(first, 143).split("stopped after saving step ")[1].split(";")[0]
    assert f"resumed from step {step}\n" in wait_for_exit(
        runner.start_training("stopped", device_count=4)
    )
    np.testing.assert_allclose(
        runner.read_losses("stopped"), runner.read_losses("uninterrupted"), rtol=2e-3
    )


@pytest.mark.parametrize("killed_index", [0, 1])
def test_resume_after_killing_one_of_two_processes_is_bit_identical(
    runner, two_process_run, killed_index
):
    name = f"killed{killed_index}"
    processes = runner.start_two_processes(name, *DELAY_OPTIONS)
    runner.wait_for_checkpoint(name, 8)
    processes[killed_index].kill()
    for process in processes:
        wait_for_exit(process, None)
    outputs = [wait_for_exit(process) for process in runner.start_two_processes(name)]
    assert "resumed from step" in outputs[0]
    assert runner.read_weights(name) == runner.read_weights(two_process_run)


def test_local_launcher_forwards_sigterm_and_run_saves(runner):
    command = runner.directory / "bin/jaxcam"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nshift\nexec "{sys.executable}" "{TOY_SCRIPT}" "$@"\n')
    command.chmod(0o755)
    launcher = runner.start_process(
        [
            TOY_SCRIPT.parents[2] / "train/local.sh",
            "2",
            "toy.toml",
            "--workdir",
            "local",
            *DELAY_OPTIONS,
            "--set",
            "steps=9999",
        ],
        PATH=f"{command.parent}:{os.environ['PATH']}",
        PORT=str(find_free_port()),
    )
    runner.wait_for_checkpoint("local", 4)
    launcher.terminate()
    step = wait_for_exit(launcher, 143).split("stopped after saving step ")[1].split(";")[0]
    assert (runner.directory / "local/checkpoints" / step).is_dir()
