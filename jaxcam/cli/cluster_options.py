"""The options that join several processes into one run."""

import argparse

from jaxcam.errors import JaxcamError


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts").add_argument
    add("--distributed", action="store_true", help="let JAX detect the Slurm job or TPU slice")
    add("--coordinator", metavar="HOST:PORT", help="process 0's address; nothing is detected")
    add("--processes", type=int, metavar="N", help="the process count, with --coordinator")
    add("--process-id", type=int, metavar="I", help="this process's index, with --coordinator")


def parse_cluster_options(
    options: argparse.Namespace,
) -> tuple[str | None, int | None, int | None] | None:
    """Returns the arguments of `join_cluster`, or None for a single process."""
    cluster = options.coordinator, options.processes, options.process_id
    is_set = [value is not None for value in cluster]
    if any(is_set) and not all(is_set):
        raise JaxcamError("--coordinator, --processes and --process-id must be given together")
    if all(is_set) and not 0 <= options.process_id < options.processes:
        raise JaxcamError(f"--process-id must be from 0 to {options.processes - 1}")
    if all(is_set) and not options.coordinator.rpartition(":")[2].isdecimal():
        raise JaxcamError(f"--coordinator takes HOST:PORT, got {options.coordinator!r}")
    return cluster if options.distributed or all(is_set) else None
