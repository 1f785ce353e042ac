"""Tables with one record for each frame: JSON, JSON lines, or blocks of key=value lines."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import override

from jaxcam.errors import JaxcamError
from jaxcam.io.tables.table import HEAD_ROW_COUNT, Table, check_column_count

_JSON_START = re.compile(r"\s*(\[\s*)?\{")
# A CSV can have one line of JSON above its header, as settings.
_JSON_AFTER_PREAMBLE = re.compile(
    r'\s*+(\S.*+)\n(?:.*+\n){0,20}?[ \t]*+(?:\[\s*+\{\s*+"|\{\s*?\n\s*+"|\{".*\}\s*+\{")'
)
_MAX_PREAMBLE_LENGTH = 2**16
_JSON_SEPARATOR = re.compile(r"[\s,\[\]]*")
_KEY_VALUE_START = re.compile(r"\s*(\w+=.*\n){2}")
_KEY_VALUE_OR_BLANK_LINE = re.compile(r"^[^\S\n]*(?:(\w+)=(.*))?\n", re.MULTILINE)


def check_json_preamble(path: Path, text: str) -> None:
    """Rejects JSON records below other text, which would otherwise be parsed as a CSV."""
    if match := _JSON_AFTER_PREAMBLE.match(text[:_MAX_PREAMBLE_LENGTH]):
        raise JaxcamError(
            f"{path} has JSON below a comment or a Markdown fence ({match[1].strip()!r:.40}); "
            "remove every line that is not JSON"
        )


def has_records(text: str) -> bool:
    return bool(_JSON_START.match(text) or _KEY_VALUE_START.match(text))


class RecordTable(Table):
    """Has a column for each key that occurs in any record."""

    def __init__(self, path: Path, text: str) -> None:
        is_json = _JSON_START.match(text)
        names: dict[str, None] = {}
        self._rows: list[tuple[str, ...]] = []
        for record in _iter_json_records(path, text) if is_json else _iter_key_value_records(text):
            names |= dict.fromkeys(record)
            check_column_count(path, len(names))
            # Interning saves memory, since most values repeat from frame to frame.
            self._rows.append(tuple(sys.intern(str(record.get(n, "")).strip()) for n in names))
        super().__init__(path, names, self._rows[:HEAD_ROW_COUNT])

    @override
    def locate_row(self, row_index: int) -> str:
        return f"frame {row_index + 1}"

    @override
    def _read_cells(self, indices: Sequence[int]) -> list:
        import pyarrow as pa

        def encode_cell(row: tuple[str, ...], index: int) -> bytes:
            # JSON can contain unpaired surrogates, which Arrow rejects.
            return row[index].encode(errors="replace") if index < len(row) else b""

        return [pa.array([encode_cell(row, i) for row in self._rows], pa.string()) for i in indices]


def _iter_key_value_records(text: str) -> Iterator[dict]:
    """Yields blocks that a blank line ends, and the last block if it has as many keys."""
    previous_record, record = {}, {}
    for line in _KEY_VALUE_OR_BLANK_LINE.finditer(text):
        if line[1]:
            record[line[1]] = line[2]
        elif record:
            yield record
            previous_record, record = record, {}
    if len(record) >= len(previous_record):
        yield record


def _iter_json_records(path: Path, text: str) -> Iterator[dict]:
    """Yields the objects of an array or of JSON lines, with their numbers as text."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
    record, offset = None, 0
    while (offset := _JSON_SEPARATOR.match(text, offset).end()) < len(text):  # pyrefly: ignore
        try:
            record, offset = decoder.raw_decode(text, offset)
        except (json.JSONDecodeError, RecursionError) as error:
            is_truncated = "}" not in text[getattr(error, "pos", offset) :]
            if record is not None and is_truncated:
                break
            raise JaxcamError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(record, dict):
            raise JaxcamError(f"{path}: expected an object for each frame, got {record!r:.40}")
        yield record
