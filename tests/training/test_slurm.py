"""The Slurm launcher, with stub commands that simulate task 1 of a two-task step."""

import os
import subprocess
from pathlib import Path

import pytest

LAUNCHER = Path(__file__).parents[2] / "train/slurm.sh"
STUBS = {
    "srun": 'while [[ $1 != bash ]]; do shift; done; exec "$@"',
    "scontrol": '[[ $1 == show ]] && printf "node3\\nnode4\\n" || echo "scontrol $*"',
    "jaxcam": 'echo "gpus=$JAX_LOCAL_DEVICE_IDS jaxcam $*"; exit "${EXIT_CODE:-0}"',
}
SLURM_VARIABLES = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "node[3-4]",
    "SLURM_JOB_NUM_NODES": "1",
    "SLURMD_NODENAME": "node3",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_GTIDS": "0,1",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
}


@pytest.fixture
def launch(tmp_path):
    for name, script in STUBS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def run_launcher(arguments="focus --workdir run", **variables):
        environment = SLURM_VARIABLES | variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = [LAUNCHER, *arguments.split()]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run_launcher


@pytest.mark.parametrize(("node_count", "host"), [("1", "127.0.0.1"), ("2", "node3")])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("focus --workdir run", "train focus --workdir run"), ("focus logs -o out",) * 2],
)
def test_task_receives_explicit_cluster_options(launch, arguments, expected, node_count, host):
    options = f"--coordinator {host}:20007 --processes 2 --process-id 1"
    result = launch(arguments, SLURM_JOB_NUM_NODES=node_count)
    assert result.stdout == f"gpus= jaxcam {expected} {options}\n"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_GPUS_ON_NODE": "4"}, "2,3"),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GTIDS": "1", "SLURM_LOCALID": "0"}, "0,1"),
        ({"CUDA_VISIBLE_DEVICES": "1", "SLURM_GPUS_PER_TASK": "1"}, ""),
        ({"CUDA_VISIBLE_DEVICES": "1", "SLURM_GPUS_ON_NODE": "2"}, ""),
    ],
)
def test_unbound_gpus_are_divided_among_tasks(launch, variables, expected):
    assert launch(**variables).stdout.startswith(f"gpus={expected} jaxcam")


def test_uneven_gpu_division_is_rejected(launch):
    result = launch(CUDA_VISIBLE_DEVICES="0,1,2")
    assert (result.returncode, result.stdout) == (2, "")
    assert "3 GPUs on node3 cannot be divided among 2 tasks" in result.stderr


@pytest.mark.parametrize("exit_code", [0, 1, 143])
def test_only_terminated_run_is_requeued(launch, exit_code):
    result = launch(EXIT_CODE=str(exit_code))
    assert result.returncode == exit_code
    assert ("scontrol requeue 7" in result.stdout) == (exit_code == 143)
