"""A command that converts its inputs to uppercase, through the real commands' job layer."""

import argparse
import os
import signal
import sys
import time
from itertools import count
from pathlib import Path
from unittest import mock

from jaxcam import JaxcamError
from jaxcam.cli.batch_options import (
    add_batch_options,
    collect_single_entries,
    expand_entries,
    run_jobs,
)
from jaxcam.io.outputs import write_atomically
from jaxcam.jobs import digests
from jaxcam.jobs.job import Job, JobResult
from jaxcam.runtime.prefetch import prefetch_in_thread


def convert_to_uppercase(job):
    text = job.sources[0].read_text()
    if text == "bad":
        raise JaxcamError(f"{job.sources[0]} is bad")
    for target in job.targets:
        with write_atomically(target, force=job.force) as temporary_path:
            temporary_path.write_text(text.upper())
            if target.suffix == os.environ.get("KILL_AT"):
                signal.raise_signal(signal.SIGKILL)
            if text == "endless":
                with prefetch_in_thread(time.sleep(0.01) or n for n in count()) as ticks:
                    sum(ticks)
        if text == "bug":
            raise KeyError("two\nlines")
    return JobResult(str(job.targets[0]), "doubtful" if text == "doubtful" else None)


def run_fake_command(line, convert=convert_to_uppercase):
    parser = argparse.ArgumentParser()
    parser.add_argument("sources", nargs="*", type=Path)
    parser.add_argument("-o", "--output")
    parser.add_argument("--force", action="store_true")
    parser.add_argument("--twice", action="store_true")
    parser.add_argument("--table", type=Path)
    parser.add_argument("--weights")
    add_batch_options(parser, list_format="a file")
    options = parser.parse_args(line.split())
    suffixes = [".txt", ".bak"][: 1 + options.twice]
    jobs = [
        Job(
            e.sources, tuple(Path(options.output) / e.subdirectory / (e.stem + s) for s in suffixes)
        )
        for e in expand_entries(collect_single_entries(options), (".txt", ".json"), options)
    ]
    shared_inputs = [options.table] if options.table else []
    with mock.patch.object(digests, "hash_weights", lambda _, weights: str(weights)):
        return run_jobs(
            options, jobs, convert, system="none", is_batch=True, shared_inputs=shared_inputs
        )


if __name__ == "__main__":
    # A second signal may arrive after the run has restored this handler.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        sys.exit(run_fake_command(" ".join(sys.argv[1:])))
    except KeyboardInterrupt:
        sys.exit(130)
