"""The jobs that a command line resolves to, and the conflicts that it is rejected for."""

import json
import os
from pathlib import Path

import pytest

from jaxcam import JaxcamError
from jaxcam.jobs.conflicts import check_conflicts
from jaxcam.jobs.job import Job
from jaxcam.jobs.list_files import read_list_file
from jaxcam.jobs.shards import Shard
from tests.jobs.fake_command import run_fake_command
from tests.jobs.files import read_files, read_summary_field, write_files


def test_list_accepts_bom_quotes_and_any_line_ending():
    write_files({"in/list": ""})
    text = "\ufeffa b.png\t\"é, 1.png\"\t\r\n\r\n \t\n  '/x/it's.png' \nsub\\#2.png\rlast"
    Path("in/list").write_bytes(text.encode())
    assert read_list_file(Path("in/list")) == [
        (Path("in/a b.png"), Path("in/é, 1.png")),
        (Path("/x/it's.png"),),
        (Path("in/sub/#2.png"),),
        (Path("in/last"),),
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n\n", "lists nothing"),
        ("a".encode("utf-16-le"), "UTF-8"),
        (b"a\tb\n\nc d\n", "line 3: expected 2"),
    ],
)
def test_invalid_list_error_names_the_cause(data, message):
    Path("list").write_bytes(data)
    with pytest.raises(JaxcamError, match=message):
        read_list_file(Path("list"), path_counts=(2,))


def test_subdirectories_are_mirrored_and_outputs_are_not_inputs():
    write_files(
        {"in/a.txt": "a", "in/x/y/a.TXT": "b", "in/.git/c.txt": "", "in/._a.txt": "", "in/d.md": ""}
    )
    for status in ("done", "skipped"):
        assert run_fake_command("in -o in/x/out --summary in/s.json") == 0
        assert read_files("in/x/out") == {"a.txt": b"A", "x/y/a.txt": b"B"}
        assert read_summary_field(summary="in/s.json") == [status] * 2


def test_equal_names_in_different_directories_do_not_collide():
    write_files({"d/one/a.txt": "1", "d/two/a.txt": "2", "d/list": "one/a.txt\ntwo/a.txt"})
    write_files({"elsewhere/list": f"../d/one/a.txt\n{Path('d/two/a.txt').absolute()}"})
    for number, arguments in enumerate(["d/one d/two", "--list d/list", "--list elsewhere/list"]):
        run_fake_command(f"{arguments} -o out{number}")
        assert read_files(f"out{number}") == {"one/a.txt": b"1", "two/a.txt": b"2"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("in/a.txt other/A.txt -o out", "would both be written"),
        ("in/é.txt other/e\u0301.txt -o out", "would both be written"),
        ("in/a.txt -o in --force", "is an input"),
        ("in/a.txt -o linked --force", "is an input"),
        ("other/A.txt in/a.txt -o linked --force --shard 0/2", "is an input"),
        ("in -o in", "among the inputs"),
        ("in -o .", "among the inputs"),
        ("in/b.json -o out --summary in/b.json --force", "is an input"),
        ("in/a.txt -o out --summary in/b.json", "use --force"),
        ("in/a.txt -o out --summary s.txt", "must end in .json"),
        ("in/a.txt -o out --coordinator 127.0.0.1:1", "given together"),
        ("-o out", "name an input"),
    ],
)
def test_conflict_is_rejected_before_any_job(line, message):
    write_files({"in/a.txt": "a", "in/b.json": "[]", "in/in/c.txt": "c", "other/A.txt": "b"})
    Path("linked").symlink_to("in")
    before = read_files(".")
    with pytest.raises(JaxcamError, match=message):
        run_fake_command(line)
    assert read_files(".") == before


def test_path_inside_an_output_directory_is_rejected():
    burst = Job((Path("a"),), (Path("out/a"),))
    for other in (Job((Path("b"),), (Path("out/a/b/c"),)), Job((Path("out/a/1.png"),), ())):
        with pytest.raises(JaxcamError, match="is inside out/a"):
            check_conflicts([burst, other], [])


def test_planning_makes_a_linear_number_of_stat_calls(monkeypatch):
    write_files(
        {f"{directory}/{number}.txt": "" for directory in ("in", "out") for number in range(300)}
    )
    calls, stat = [], os.stat
    monkeypatch.setattr(
        os, "stat", lambda *arguments, **keywords: calls.append(1) or stat(*arguments, **keywords)
    )
    run_fake_command("in -o out --shard 300/301")
    assert 600 <= len(calls) < 3000


def test_shards_partition_the_jobs_regardless_of_existing_outputs():
    write_files({f"in/{number}.txt": "a" for number in range(7)})
    run_fake_command("in/0.txt in/4.txt -o out")
    inputs = []
    for number in range(3):
        assert run_fake_command(f"in -o out --shard {number}/3 --summary s.json") == 0
        inputs += read_summary_field("inputs", f"s.{number}-of-3.json")
    assert sorted(inputs) == [[f"in/{number}.txt"] for number in range(7)]
    nested = (
        Shard(i, 3).split_shard(Shard(j, 2)).select_jobs(range(20))
        for i in range(3)
        for j in range(2)
    )
    assert sorted(job for shard in nested for job in shard) == list(range(20))


def test_earlier_outputs_are_not_inputs_unless_there_are_no_others(caplog):
    write_files({"in/a.txt": "a", "in/notes.md": ""})
    run_fake_command("in -o in/first")
    write_files({"in/first/added.txt": "b"})
    run_fake_command("in -o in/second --summary s.json")
    assert sorted(read_files("in/second")) == ["a.txt", "first/added.txt"]
    assert json.loads(Path("s.json").read_text())["ignored"] == ["in/first/a.txt", "in/notes.md"]
    assert caplog.messages[-1].endswith("in/first/a.txt, in/notes.md")
    run_fake_command("in/a.txt -o results/first")
    run_fake_command("results -o chained")
    assert sorted(read_files("chained")) == ["first/a.txt"]
