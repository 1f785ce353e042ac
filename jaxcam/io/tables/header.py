"""Finds the header line and the delimiter of delimited text, below any titles and comments."""

import csv
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from jaxcam.errors import JaxcamError
from jaxcam.io.tables.names import format_names
from jaxcam.io.tables.numbers import is_number
from jaxcam.io.tables.table import check_column_count

MAX_PREAMBLE_LINES = 200
# Spreadsheet error values, such as #REF!, also start with a hash.
COMMENT_START = r"#(?!N/A|[A-Z/0]+[!?])"

_EXPLICIT_DELIMITERS = ("\t", ";", ",", "|")
_DELIMITERS = (*_EXPLICIT_DELIMITERS, " ")
# A preamble can contain a small table of its own, so one row does not confirm a header.
_CONFIRMING_ROW_COUNT = 3

CellsByDelimiter = dict[str, list[str]]


class Header(NamedTuple):
    body_start: int
    """The index of the first line after the header."""
    delimiter: str
    names: list[str]
    """Empty if the file has no header."""


def split_line(line: str, delimiter: str) -> list[str]:
    """Returns the stripped cells of one line, or no cells if it is malformed."""
    with suppress(csv.Error):
        reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        return [cell.strip() for cell in next(reader)]
    return []


def find_header(
    path: Path, lines: Sequence[str], matches_name: Callable[[str], bool], description: str
) -> Header:
    """Finds the line that names a required column, or else the first line of a numeric table.

    Args:
        path: The file, for error messages.
        lines: The first lines of the file.
        matches_name: Accepts the name of a required column.
        description: Describes that column for the error message.
    """
    header, headerless, widest_cells, row_count = None, None, [], 0
    for index, line in enumerate(lines):
        splits = {delimiter: split_line(line.strip(" #"), delimiter) for delimiter in _DELIMITERS}
        cells = max((splits[delimiter] for delimiter in _EXPLICIT_DELIMITERS), key=len)
        check_column_count(path, len(cells))
        if not any(splits[" "]):
            continue
        if not headerless and (delimiter := _find_headerless_delimiter(splits, lines[:index])):
            headerless = Header(index, delimiter, [])
        starts_with_number = any(is_number(split[0]) for split in splits.values() if split)
        if header and any(map(is_number, [*cells, *splits[header.delimiter]])):
            # This is not a header, even if a text cell equals a column name.
            pairs = zip(header.names, splits[header.delimiter], strict=False)
            row_count += any(is_number(cell) and matches_name(name) for name, cell in pairs)
            if starts_with_number or row_count == _CONFIRMING_ROW_COUNT:
                break
        elif not starts_with_number:
            widest_cells = max(widest_cells, cells, key=len)
            candidate = _match_header(index, splits, matches_name)
            # A title can contain the column name too. The header is then the wider or the later.
            if candidate and (not header or len(candidate.names) >= len(header.names)):
                header, row_count = candidate, 0
    if header:
        return header
    if not headerless:
        names = format_names(widest_cells)
        raise JaxcamError(f"{path} has no {description}; its columns appear to be {names}")
    if headerless.delimiter == " ":
        _check_comma_ambiguity(path, lines, headerless.body_start)
    return headerless


def _match_header(
    line_index: int, splits: CellsByDelimiter, matches_name: Callable[[str], bool]
) -> Header | None:
    candidates = [
        Header(line_index + 1, delimiter, cells)
        for delimiter, cells in splits.items()
        if any(map(matches_name, cells))
    ]
    # "Lens position" is one name, but "position,time" is two.
    return min(candidates, key=lambda h: (h.delimiter == " ", len(h.names) == 1), default=None)


def _find_headerless_delimiter(splits: CellsByDelimiter, lines_above: Sequence[str]) -> str | None:
    """Returns the delimiter of a mostly numeric line, unless a line above could be its header."""
    # "1,5" can be one number.
    min_counts = {" ": 1, ",": 3 if is_number(splits[" "][0]) else 2}
    for delimiter, cells in splits.items():
        number_count = sum(map(is_number, cells))
        is_mostly_numeric = number_count > sum(map(bool, cells)) * 2 / 3
        if is_mostly_numeric and number_count >= min_counts.get(delimiter, 2):
            has_header = any(
                _is_possible_header(line, delimiter, number_count) for line in lines_above
            )
            return None if has_header else delimiter
    return None


def _is_possible_header(line: str, delimiter: str, column_count: int) -> bool:
    name_count = sum(map(bool, split_line(line.strip(" #"), delimiter)))
    if re.match(COMMENT_START, line):
        return name_count == column_count
    is_title = name_count == 1 and column_count > 2
    return name_count > 0 and not is_title


def _check_comma_ambiguity(path: Path, lines: Sequence[str], body_start: int) -> None:
    """Rejects headerless lines like "2,21", unless one shows that it is a single number."""
    rows = [line.strip() for line in lines[body_start:] if line.strip(" ,")[:1] not in ("", "#")]
    # An integer with no comma, or a fraction such as "1,05", suggests one column. Those can also
    # be a truncated row or zero padding, so they do not count if the first part is a counter.
    counters = [int(match[1]) for row in rows if (match := re.match(r"(\d{1,20}),", row))]
    has_counter = len(counters) >= 3 and all(a < b for a, b in pairwise(counters))
    if not has_counter and any(re.fullmatch(r"[+-]?\d+(,0\d+)?", row) for row in rows):
        return
    if re.fullmatch(r"[+-]?\d+,\d+", row := lines[body_start].strip()):
        raise JaxcamError(
            f"{path}, line {body_start + 1}: {row!r:.40} is ambiguous: it could be two columns, or "
            "one number with a decimal comma; add a header line that names each column"
        )
