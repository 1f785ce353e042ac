"""Markdown tables whose columns are also aligned in a terminal."""

import re
from collections.abc import Iterable, Sequence

# An underscore between two letters or digits is never emphasis.
_MARKUP = re.compile(r"[\\|<\[*`~]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table with the column titles `header`. Every cell is rendered as literal text."""
    from tabulate import tabulate

    titles, *cells = ([_escape_cell(cell) for cell in row] for row in (header, *rows))
    return tabulate(cells, titles, tablefmt="github", disable_numparse=True)


def _escape_cell(text: str) -> str:
    """Prevents a file name from ending its cell or row, or from becoming HTML or a link."""
    return _MARKUP.sub(r"\\\g<0>", _CONTROL_CHARACTERS.sub(" ", text))
