"""The interface that delimited text and records share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.tables.names import replace_control_characters
from jaxcam.io.tables.numbers import Column, infer_decimal_mark

HEAD_ROW_COUNT = 100


class Table(ABC):
    """A table whose columns are parsed on request.

    Attributes:
        path: The file, for error messages.
        names: The column names. Empty if the file has no header.
        head: The cells of the first `HEAD_ROW_COUNT` rows, for identifying columns.
        preamble: The cells of each line above the header.
        decimal_mark: The mark that `head` shows, or None if it is ambiguous.
    """

    def __init__(
        self,
        path: Path,
        names: Iterable[str],
        head: Sequence[Sequence[str]],
        preamble: Sequence[Sequence[str]] = (),
    ) -> None:
        self.path, self.head, self.preamble = path, head, preamble
        self.names = [replace_control_characters(name) for name in names]
        self.decimal_mark = infer_decimal_mark(cell for row in head for cell in row)

    @property
    def column_count(self) -> int:
        """Excludes trailing columns with no name or, without a header, no value in `head`."""
        rows = [self.names] if self.names else self.head[:10]
        return max((i + 1 for row in rows for i, cell in enumerate(row) if cell), default=0)

    def get_name(self, index: int) -> str:
        return self.names[index] if self.names else f"column {index + 1}"

    def get_head_cells(self, index: int) -> list[str]:
        """Returns the non-empty cells of column `index` in `head`."""
        return [row[index] for row in self.head if index < len(row) and row[index]]

    def read_columns(self, indices: Sequence[int]) -> list[Column]:
        """Returns the columns at `indices` as text."""
        return [
            Column(self.path, self.get_name(index), cells, self.locate_row, self.decimal_mark)
            for index, cells in zip(indices, self._read_cells(indices), strict=True)
        ]

    def read_numbers(self, indices: Sequence[int]) -> Float[np.ndarray, "rows columns"]:
        """Returns the columns at `indices` as float64, with NaN for missing values."""
        return np.column_stack([column.parse_numbers() for column in self.read_columns(indices)])

    @abstractmethod
    def locate_row(self, row_index: int) -> str:
        """Returns the location of a row for an error message, such as "line 7"."""

    @abstractmethod
    def _read_cells(self, indices: Sequence[int]) -> list:
        """Returns a `pyarrow.StringArray` for each of `indices`."""


def check_column_count(path: Path, column_count: int) -> None:
    if column_count > limits.MAX_COLUMNS:
        raise JaxcamError(f"{path} is over the limit of {limits.MAX_COLUMNS} columns")
