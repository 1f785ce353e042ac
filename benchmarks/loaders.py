"""The rate at which one core loads each recipe's training examples from videos."""

import argparse
import time
from itertools import count

import jax
import numpy as np

from jaxcam.registry import get_system_spec
from jaxcam.training.config import Config, read_config


def measure_loader_rate(config: Config, seconds: float) -> float:
    """Returns examples per CPU second of all threads, in the second of two periods.

    The first fills the caches, so the pool of decoded video should be small.
    """
    system = get_system_spec(config.system).import_training_system()
    task = system.build_task(config, config.build_stages()[-1].task)
    batches = (np.arange(start, start + config.batch) for start in count(0, config.batch))

    def measure_period() -> float:
        start_s, example_count = time.process_time(), 0
        while (elapsed_s := time.process_time() - start_s) < seconds:
            jax.block_until_ready(task.load_batch(next(batches), False))
            example_count += config.batch
        return example_count / elapsed_s

    measure_period()
    return measure_period()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="training videos")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seconds", type=float, default=10, help="CPU time of each period")
    options = parser.parse_args()
    print("| Recipe | Examples/s a core |\n| --- | --- |")
    for recipe in options.recipes:
        key = "videos" if read_config(recipe).system == "stabilization" else "data"
        config = read_config(recipe, [f"task.{key}={options.directory}", *options.set])
        print(f"| {recipe} | {measure_loader_rate(config, options.seconds):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
