"""Reruns, failures, cancellation and worker threads, with a fake converter."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from threading import Barrier

import jax
import pytest

from jaxcam import JaxcamError
from jaxcam.io.outputs import write_atomically
from jaxcam.jobs import manifest
from jaxcam.jobs.job import JobResult
from jaxcam.runtime.executor import Executor, get_executor, use_executor
from jaxcam.runtime.prefetch import prefetch_in_thread
from tests.jobs import fake_command
from tests.jobs.fake_command import run_fake_command
from tests.jobs.files import read_files, read_summary_field, write_files

LINE = "in -o out --summary s.json --table table"


@pytest.fixture
def completed_run():
    write_files({"in/a.txt": "a", "in/b.txt": "b", "table": "1"})
    assert run_fake_command(LINE) == 0


def test_records_depend_on_content_and_contain_no_paths(completed_run, tmp_path):
    for name in ("in", "out", "table"):
        shutil.move(name, f"{name}2")
    os.utime("in2/a.txt", (0, 0))
    assert run_fake_command(f"{tmp_path}/in2 -o out2 --summary s.json --table table2 --jobs 2") == 0
    assert read_summary_field() == ["skipped"] * 2
    records = [path.read_text() for path in Path("out2/.jaxcam").iterdir()]
    assert len(records) == 2
    assert not any("/" in text or "table" in text for text in records)


@pytest.mark.parametrize(
    ("texts", "extra_options", "reason"),
    [
        ({"in/a.txt": "z"}, "", "other inputs"),
        ({"out/a.txt": "Z"}, "", "changed since"),
        ({"table": "2"}, "", "other options"),
        ({}, "--twice", "other options"),
        ({}, "--weights mine", "other weights"),
    ],
)
def test_stale_output_requires_force(completed_run, texts, extra_options, reason):
    write_files(texts)
    before = read_files("out")
    assert run_fake_command(f"{LINE} {extra_options}") == 1
    assert reason in read_summary_field("reason")[0]
    assert read_files("out") == before
    assert run_fake_command(f"{LINE} {extra_options} --force") == 0
    assert read_summary_field() == ["done"] * 2
    assert run_fake_command(f"{LINE} {extra_options}") == 0
    assert read_summary_field() == ["skipped"] * 2


def test_other_version_or_corrupt_record_is_not_skipped(completed_run, monkeypatch):
    monkeypatch.setattr(manifest, "__version__", "99")
    assert run_fake_command(LINE) == 1
    assert "another version" in read_summary_field("reason")[0]
    write_files(dict(zip(Path("out/.jaxcam").iterdir(), ["{", "[]"], strict=True)))
    assert run_fake_command(LINE) == 1
    assert all("exists" in reason for reason in read_summary_field("reason"))


def test_deleted_output_is_regenerated(completed_run):
    run_fake_command(f"{LINE} --twice --force")
    Path("out/b.bak").unlink()
    assert run_fake_command(f"{LINE} --twice") == 0
    assert read_summary_field() == ["skipped", "done"]
    assert read_files("out")["b.bak"] == b"B"


@pytest.mark.parametrize("jobs", [1, 3])
def test_failed_jobs_log_one_line_and_others_continue(jobs, caplog):
    write_files({"in/1.txt": "bad", "in/2.txt": "bug", "in/3.txt": "doubtful", "in/4.txt": "a"})
    for last in ("done", "skipped"):
        caplog.clear()
        assert run_fake_command(f"gone.txt in -o out --twice --summary s.json --jobs {jobs}") == 1
        assert read_summary_field() == [*["failed"] * 4, last]
        assert sorted(caplog.messages[:3]) == [
            "gone.txt does not exist",
            "in/1.txt is bad",
            "in/2.txt: unexpected KeyError: 'two\\nlines'",
        ]
        assert read_summary_field("reason")[3] == "doubtful"
        assert sorted(read_files("out")) == ["3.bak", "3.txt", "4.bak", "4.txt"]


def test_concurrently_created_file_is_preserved():
    def create_target_and_fail(job):
        write_files({job.targets[0]: "precious"})
        raise JaxcamError("too late")

    write_files({"a.txt": "a"})
    assert run_fake_command("a.txt -o out", create_target_and_fail) == 1
    assert read_files("out") == {"a.txt": b"precious"}


@pytest.mark.parametrize(("signal_number", "jobs"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_signal_writes_the_summary_and_removes_partial_files(signal_number, jobs):
    write_files({"in/0.txt": "a"} | {f"in/{number}.txt": "endless" for number in (1, 2, 3)})
    line = f"in -o out --summary s.json --jobs {jobs}"
    process = subprocess.Popen([sys.executable, fake_command.__file__, *line.split()])
    try:
        while len(list(Path("out").glob(".*.partial"))) < jobs or not Path("out/.jaxcam").exists():
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(0.5)
        process.send_signal(signal_number)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 130
    finally:
        process.kill()
        process.wait()
    assert read_summary_field() == ["done", *["interrupted"] * jobs, *["pending"] * (3 - jobs)]
    assert read_files("out") == {"0.txt": b"A"}


def test_suppressed_keyboard_interrupt_still_cancels_the_run():
    def suppress_interrupt(job):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return fake_command.convert_to_uppercase(job)

    write_files({"in/a.txt": "a", "in/b.txt": "b"})
    with pytest.raises(KeyboardInterrupt):
        run_fake_command("in -o out --summary s.json --jobs 1", suppress_interrupt)
    assert read_summary_field() == ["interrupted", "pending"]
    assert not read_files("out")


def test_workers_and_their_threads_share_the_callers_executor():
    barrier, executors = Barrier(4, timeout=60), []

    def generate_executors(depth):
        yield get_executor()
        if depth:
            with prefetch_in_thread(generate_executors(depth - 1)) as nested:
                yield from nested

    def convert_job(job):
        barrier.wait()
        executors.extend(generate_executors(2))
        assert not job.progress
        return JobResult("")

    write_files({f"in/{number}.txt": "" for number in range(4)})
    with use_executor(Executor(jax.devices())) as executor:
        assert run_fake_command("in -o out --jobs 4", convert_job) == 0
    assert executors == [executor] * 12


def convert_each_word(job):
    """Writes one file for each word of the input, into the job's own directory."""
    words = job.sources[0].read_text().split()
    for word in words:
        with write_atomically(job.targets[0] / word, force=job.force) as temporary_path:
            temporary_path.write_text(word)
    return JobResult("", "mismatch" if "mismatch" in words else None)


def test_successful_rerun_removes_only_unmodified_stale_outputs():
    def run_with(words):
        write_files({"a.txt": words})
        run_fake_command("a.txt -o out --force", convert_each_word)
        return sorted(read_files("out/a.txt"))

    run_with("kept removed edited")
    write_files({"out/a.txt/edited": "by the user", "out/a.txt/notes": ""})
    assert run_with("kept mismatch") == ["edited", "kept", "mismatch", "notes", "removed"]
    assert run_with("kept") == ["edited", "kept", "notes"]


def test_record_cannot_delete_a_file_outside_the_jobs_directory():
    write_files({"a.txt": "word", "precious": "word"})
    run_fake_command("a.txt -o out", convert_each_word)
    [record] = Path("out/.jaxcam").iterdir()
    record.write_text(record.read_text().replace("a.txt/word", "a.txt/../../precious"))
    assert run_fake_command("a.txt -o out --force", convert_each_word) == 0
    assert Path("precious").exists()


@pytest.mark.parametrize(("content", "status"), [("KILL", "done"), ("by the user", "failed")])
def test_rerun_after_sigkill_resumes_and_removes_temporary_files(content, status):
    write_files({"a.txt": "kill"})
    line = "a.txt -o out --twice --summary s.json"
    command = [sys.executable, fake_command.__file__, *line.split()]
    assert subprocess.run(command, env=os.environ | {"KILL_AT": ".bak"}).returncode == -9
    assert sorted(Path(name).suffix for name in read_files("out")) == [".partial", ".txt"]
    write_files({"out/a.txt": content})
    run_fake_command(line)
    assert read_summary_field() == [status]
    assert Path("out/a.txt").read_text() == content
    if status == "done":
        assert sorted(read_files("out")) == ["a.bak", "a.txt"]
