"""Parses cells as numbers, with a decimal point or comma and optional thousands separators."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError

if TYPE_CHECKING:
    import pyarrow as pa


_MISSING_VALUES = ["", "nan", "na", "n/a", "#n/a", "null", "none", "-", "--"]
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?", re.IGNORECASE | re.ASCII)
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_GROUPING_SPACES = "[\\s\\p{Z}'\u2019]"
_GROUP_SEPARATORS = {".": ",", ",": "."}
_MAX_SAMPLED_CELLS = 1000


def is_number(cell: str) -> bool:
    """Returns whether `cell` is a number with either decimal mark and no thousands separator."""
    return bool(_NUMBER.fullmatch(cell.replace(",", ".")))


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the mark of the first unambiguous number: "1,23" or "1.234.567", but not "1,234"."""
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if marks and _NUMBER.fullmatch(re.sub("[.,]", "", cell)):
            if not _GROUPED_NUMBER.fullmatch(cell):
                if marks.count(marks[-1]) == 1:
                    return marks[-1]
            elif len(marks) > 1:
                return _GROUP_SEPARATORS[marks[0]]
    return None


class Column(NamedTuple):
    """The text cells of one column, with the context that its error messages need."""

    path: Path
    name: str
    cells: "pa.Array"
    """Strings without surrounding whitespace."""
    locate_row: Callable[[int], str]
    """Maps a row index to its location in the file, such as "line 7"."""
    table_decimal_mark: str | None
    """Applies if the column's own cells are ambiguous."""

    def parse_numbers(self) -> Float[np.ndarray, "rows"]:
        """Returns NaN for a missing value. Raises JaxcamError for any other non-numeric cell."""
        import pyarrow as pa
        import pyarrow.compute as pc

        mark = self._get_decimal_mark()
        if mark == ".":
            # Normalizing costs ten times as much as casting, and few columns need it.
            with suppress(pa.ArrowInvalid):
                values = _cast_to_float(self.cells, pc.not_equal(self.cells, ""))
                if not np.isinf(values).any():
                    return values
        cells, separator = _normalize_cells(self.cells), _GROUP_SEPARATORS[mark]
        integer_part = rf"(\d+|[1-9]\d{{0,2}}([{separator}]\d{{3}})+)"
        pattern = rf"^[+-]?({integer_part}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d{{1,3}})?$"
        numbers = pc.replace_substring(pc.replace_substring(cells, separator, ""), mark, ".")
        values = _cast_to_float(numbers, pc.match_substring_regex(cells, pattern))
        is_missing = np.asarray(pc.is_in(cells, pa.array(_MISSING_VALUES)))
        if len(invalid_rows := np.flatnonzero(~np.isfinite(values) & ~is_missing)):
            raise self.create_cell_error(int(invalid_rows[0]), "not a number")
        return values

    def create_cell_error(self, row_index: int, reason: str) -> JaxcamError:
        """Returns an error that names the location and the value of a cell, and then `reason`."""
        location, cell = self.locate_row(row_index), self.cells[row_index].as_py()
        return JaxcamError(f"{self.path}, {location}: {self.name} is {cell!r:.40}, {reason}")

    def _get_decimal_mark(self) -> str:
        """Without other evidence, 1.234 is a decimal, unless the column has integers like 987."""
        import pyarrow.compute as pc

        rows = pc.indices_nonzero(pc.match_substring_regex(self.cells, "[.,]"))[:_MAX_SAMPLED_CELLS]
        sample = _normalize_cells(self.cells.take(rows)).to_pylist()
        if mark := infer_decimal_mark(sample) or self.table_decimal_mark:
            return mark
        has_hundreds = pc.any(pc.match_substring_regex(self.cells, r"^[+-]?\d{3}$")).as_py()
        for row_index, cell in zip(rows.to_pylist(), sample, strict=True):
            if _GROUPED_NUMBER.fullmatch(cell) and ("," in cell or has_hundreds):
                raise self.create_cell_error(
                    row_index,
                    "which could contain a decimal mark or a thousands separator; "
                    "save it with decimal points and no thousands separators",
                )
        return "."


def _normalize_cells(cells: "pa.Array") -> "pa.Array":
    """Converts to lowercase, replaces the Unicode minus sign, and removes grouping spaces."""
    import pyarrow.compute as pc

    cells = pc.replace_substring_regex(cells, _GROUPING_SPACES, "")
    return pc.ascii_lower(pc.replace_substring(cells, "\u2212", "-"))


def _cast_to_float(cells: "pa.Array", is_present: "pa.Array") -> np.ndarray:
    import pyarrow.compute as pc

    return np.asarray(pc.if_else(is_present, cells, "nan").cast("float64"))
