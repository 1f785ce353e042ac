"""The manual's examples run, and its links resolve."""

import json
import re
import shlex
from pathlib import Path

import pytest

from jaxcam.cli.main import build_parser
from tests.io.test_fuzzing import PROFILE
from tests.io.test_gyro_logs import format_gcsv

ROOT = Path(__file__).parent.parent
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def extract_code_blocks(language):
    return {
        f"{path.name}-{number}": block
        for path, text in PAGES.items()
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", text, re.S))
    }


def choose_marks(code):
    # The stabilizer takes longer to run than to compile.
    if "jaxcam.stabilize(" in code:
        return []
    # The interpolator's example compiles its largest program, which no other test shares.
    return [pytest.mark.unoptimized] + [pytest.mark.slow] * ("jaxcam.interpolate(" in code)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=choose_marks(code))
        for name, code in extract_code_blocks("python").items()
    ],
)
def test_python_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clip.gcsv").write_text(format_gcsv())
    Path("camera.json").write_text(json.dumps(PROFILE))
    exec(extract_code_blocks("python")[name], {})


def test_documented_commands_parse():
    lines = re.findall(
        r"^(?:\.venv/bin/)?jaxcam ([^>\n]*)", "".join(extract_code_blocks("sh").values()), re.M
    )
    assert len(lines) > 30
    for line in lines:
        # Brackets mark optional arguments.
        build_parser().parse_args(shlex.split(re.sub(r"[][]", "", line), comments=True))


def test_links_resolve_to_pages_and_headings():
    for path, text in PAGES.items():
        for page, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / page).resolve() if page else path
            assert target.exists(), f"{path.name} links to {page}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", PAGES[target].lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
