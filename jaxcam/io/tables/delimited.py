"""Tables of delimited text, parsed by pyarrow."""

import copy
import csv
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, Self, override

import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError
from jaxcam.io.tables.header import COMMENT_START, MAX_PREAMBLE_LINES, find_header, split_line
from jaxcam.io.tables.table import HEAD_ROW_COUNT, Table, check_column_count

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.csv import InvalidRow

_BLOCK_BYTES = 2**19
_TAIL_BYTES = 2**16
_TAIL_ROW_COUNT = 50
_log = logging.getLogger(__name__)


class DelimitedTable(Table):
    """Omits blank rows, comments and repeated headers. Short rows have empty cells."""

    def __init__(
        self, path: Path, data: bytes, matches_name: Callable[[str], bool], description: str
    ) -> None:
        """`data` is UTF-8 with LF newlines. See `find_header` for the other parameters."""
        lines = [line.decode().rstrip("\n") for line in islice(BytesIO(data), MAX_PREAMBLE_LINES)]
        start, self._delimiter, names = find_header(path, lines, matches_name, description)
        self.path = path
        self._body = _clear_non_data_lines(data, lines[:start], bool(names), self._delimiter)
        # Added to line numbers in `_body`, whose first line stands for the header.
        self._line_offset = start - 1
        self._drop_truncated_row()
        head = [cells for _, cells in islice(self._iter_rows(), HEAD_ROW_COUNT)]
        preamble = [split_line(line, self._delimiter) for line in lines[: start - bool(names)]]
        super().__init__(path, names, head, preamble)
        # Arrow parses rows of one length, so the most common length is used.
        self._row_length = mode([*map(len, head)] or [1])
        check_column_count(path, self._row_length)

    @override
    def locate_row(self, row_index: int) -> str:
        line_number, _ = next(islice(self._iter_rows(), row_index, None), ("unknown", None))
        return f"line {line_number}"

    @override
    def read_numbers(self, indices: Sequence[int]) -> Float[np.ndarray, "rows columns"]:
        """Reads in blocks, so that one irregular row does not slow down a whole long log."""
        values = np.empty((self._body.count(b"\n") + 1, len(indices)), order="F")
        row_count = 0
        for block in self._iter_blocks():
            numbers = block._parse_plain_numbers(indices)
            if numbers is None:
                numbers = Table.read_numbers(block, indices)
            values[row_count : row_count + len(numbers)] = numbers
            row_count += len(numbers)
        return values[:row_count]

    def _iter_blocks(self) -> Iterator[Self]:
        """Yields copies of this table for consecutive ranges of lines."""
        start, line_offset = 0, self._line_offset
        while start < len(self._body):
            end = self._body.find(b"\n", start + _BLOCK_BYTES) + 1 or None
            block = copy.copy(self)
            block._body, block._line_offset = self._body[start:end], line_offset
            # The newline can be inside a quoted cell.
            if b'"' in block._body and block._body.count(b'"') % 2:
                block._body = self._body[start:]
            yield block
            start += len(block._body)
            line_offset += block._body.count(b"\n")

    def _parse_plain_numbers(self, indices: Sequence[int]) -> np.ndarray | None:
        """Converts while parsing. Returns None for a ragged row or a cell that needs checks."""
        import pyarrow as pa

        if max(indices) >= self._row_length or (not self.decimal_mark and b"." in self._body):
            return None
        column_types = dict.fromkeys(self._get_excess_indices(), pa.null())
        try:
            table = self._parse_body(column_types | dict.fromkeys(indices, pa.float64()))
        except pa.ArrowInvalid:
            return None
        values = np.stack([table[str(index)].to_numpy() for index in indices]).T
        return None if np.isinf(values).any() else values

    @override
    def _read_cells(self, indices: Sequence[int]) -> list:
        import pyarrow as pa
        import pyarrow.compute as pc

        ragged_rows: dict[int, list[str]] = {}

        def collect_ragged_row(row: "InvalidRow") -> str:
            ragged_rows[row.number - 1] = split_line(row.text, self._delimiter)
            return "skip"

        excess_indices = self._get_excess_indices()
        column_types = dict.fromkeys([*indices, *excess_indices], pa.string())
        try:
            table = self._parse_body(column_types, collect_ragged_row)
        except pa.ArrowInvalid as error:
            raise JaxcamError(f"{self.path} is not valid CSV: {str(error)!r:.200}") from error
        columns = {i: pc.utf8_trim_whitespace(table[str(i)]).fill_null("") for i in column_types}
        column_count = self.column_count
        if any(any(cells[column_count:]) for cells in ragged_rows.values()) or any(
            pc.any(pc.not_equal(columns[index], "")).as_py() for index in excess_indices
        ):
            self._reject_excess_cells()

        is_ragged = np.zeros(len(table) + len(ragged_rows), bool)
        is_ragged[list(ragged_rows)] = True
        file_order = is_ragged.argsort(kind="stable").argsort(kind="stable")

        def merge_ragged_cells(index: int) -> pa.Array:
            cells = [row[index] if index < len(row) else "" for row in ragged_rows.values()]
            chunks = [*columns[index].chunks, pa.array(cells, pa.string())]
            return pa.concat_arrays(chunks).take(file_order)

        return [merge_ragged_cells(index) for index in indices]

    def _parse_body(
        self,
        column_types: dict[int, "pa.DataType"],
        on_ragged_row: Callable[["InvalidRow"], str] | None = None,
    ) -> "pa.Table":
        """Returns the columns in `column_types`, named by their indices."""
        import pyarrow as pa
        import pyarrow.csv

        types_by_name = {str(index): data_type for index, data_type in column_types.items()}
        return pyarrow.csv.read_csv(
            pa.BufferReader(self._body),
            # Arrow numbers the ragged rows only when it parses in one thread.
            pyarrow.csv.ReadOptions(
                column_names=[*map(str, range(self._row_length))], use_threads=False
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                newlines_in_values=b'"' in self._body,
                invalid_row_handler=on_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types_by_name,
                include_columns=list(types_by_name),
                include_missing_columns=True,
                null_values=[""],
                decimal_point=self.decimal_mark or ".",
            ),
        )

    def _get_excess_indices(self) -> range:
        """Returns the columns that trailing delimiters create, which must be empty."""
        return range(self.column_count, self._row_length)

    def _reject_excess_cells(self) -> None:
        column_count = self.column_count
        for line_number, cells in self._iter_rows():
            if any(cells[column_count:]):
                raise JaxcamError(
                    f"{self.path}, line {line_number} has {len(cells)} cells, not {column_count}; "
                    "decimal commas need semicolons between the cells"
                )

    def _iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields line numbers, which Arrow does not track, and cells. Too slow for all rows."""
        reader = csv.reader(map(bytes.decode, BytesIO(self._body)), delimiter=self._delimiter)
        try:
            for cells in filter(None, reader):
                yield self._line_offset + reader.line_num, [cell.strip() for cell in cells]
        except csv.Error as error:
            line_number = self._line_offset + reader.line_num
            raise JaxcamError(f"{self.path}, line {line_number}: {error}") from error

    def _drop_truncated_row(self) -> None:
        if self._body.endswith(b"\n"):
            return
        # The first line of the slice is either partial or cleared.
        lines = self._body[-_TAIL_BYTES:].split(b"\n")[1:]
        lines = [line.decode() for line in lines if line][-_TAIL_ROW_COUNT:]
        if len(lines) > 1 and _is_truncated([split_line(line, self._delimiter) for line in lines]):
            line_number = self._line_offset + self._body.count(b"\n") + 1
            _log.warning("%s, line %d appears truncated and is omitted", self.path, line_number)
            self._body = self._body[: self._body.rindex(b"\n") + 1]


def _clear_non_data_lines(
    data: bytes, leading_lines: Sequence[str], has_header: bool, delimiter: str
) -> bytes:
    """Empties comments, blank rows and repeated headers. `leading_lines` become one empty line."""
    offset = sum(len(line.encode()) + 1 for line in leading_lines)
    # The patterns below start with a newline, for speed, so the first line needs one too.
    body = b"".join([b"\n", memoryview(data)[offset:]])
    separator = re.escape(delimiter)
    patterns = [rf'[ \t"{separator}]+', rf' *"?{COMMENT_START}.*']
    if has_header:
        patterns.append(f"(?:\ufeff)?{re.escape(leading_lines[-1].strip())}[ \t]*")
    body = re.sub(rf"\n(?![-0-9])(?:{'|'.join(patterns)})(?![^\n])".encode(), b"\n", body)
    # Arrow does not skip the spaces that follow a delimiter.
    if delimiter == " ":
        body = re.sub(b"   *", b" ", body).replace(b"\n ", b"\n")
    elif b' "' in body:
        body = re.sub(rf'([\n{separator}]) +"'.encode(), rb'\1"', body)
    return body


def _is_truncated(rows: Sequence[Sequence[str]]) -> bool:
    """Returns whether the last row has too few cells, or a shorter last cell than any before."""
    *earlier_rows, last_row = [row or [""] for row in rows]
    if len(last_row) != len(earlier_rows[-1]):
        return len(last_row) < len(earlier_rows[-1])
    if re.fullmatch(r"[+-]?[\d.,]+[eE][+-]?", last_row[-1]):
        return True
    lengths = {len(row[-1]) for row in earlier_rows}
    has_enough_rows = len(earlier_rows) >= (4 if len(lengths) == 1 else 20)
    return has_enough_rows and len(last_row[-1]) < min(lengths)
