"""Compares the training loop's throughput with that of its compiled step, in alternating rounds."""

import argparse
import json
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import jax

from jaxcam.registry import get_system_spec
from jaxcam.training.config import read_config
from jaxcam.training.loop import run_training
from jaxcam.training.profiling import build_step_workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="focus")
    parser.add_argument("--steps", type=int, default=50, help="steps per logging interval")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    interval = options.steps
    config = read_config(options.config, [f"steps={3 * interval}", f"log_every={interval}"])
    system = get_system_spec(config.system).import_training_system()
    train_step, (state, batch), *_ = build_step_workload(system, config)
    state, _ = jax.block_until_ready(train_step(state, batch))

    step_rates, rows = [], []
    for _ in range(options.rounds):
        with TemporaryDirectory() as workdir:
            run_training(system, config, workdir)
            # The first row includes compilation.
            rows += map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines()[1:])
        start_s = time.perf_counter()
        for _ in range(2 * interval):
            state, _ = train_step(state, batch)
        jax.block_until_ready(state)
        step_rates.append(2 * interval * config.batch / (time.perf_counter() - start_s))

    step_rate = median(step_rates)
    loop_rate = median(row["examples_per_s"] for row in rows)
    input_wait = median(row["input_wait_share"] for row in rows)
    print(f"compiled step: {step_rate:.0f} examples/s")
    print(
        f"loop: {loop_rate:.0f} examples/s, {loop_rate / step_rate:.3f} of the compiled step's; "
        f"{input_wait:.1%} waiting for input"
    )


if __name__ == "__main__":
    main()
