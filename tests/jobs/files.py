import json
from pathlib import Path


def write_files(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def read_files(directory):
    """Returns every file's bytes by relative path, except the manifest's records."""
    files = (
        p
        for p in Path(directory).rglob("*")
        if p.is_file() and p.parent != Path(directory, ".jaxcam")
    )
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def read_summary_field(field="status", summary="s.json"):
    return [job[field] for job in json.loads(Path(summary).read_text())["jobs"]]
