"""Opens a text file as a table, in the format that its content shows."""

from collections.abc import Callable
from pathlib import Path

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.inputs import read_text
from jaxcam.io.tables.delimited import DelimitedTable
from jaxcam.io.tables.records import RecordTable, check_json_preamble, has_records
from jaxcam.io.tables.table import Table


def read_table(
    path: Path, limit: limits.Limit, matches_name: Callable[[str], bool], description: str
) -> Table:
    """Reads a log.

    Args:
        path: A CSV, JSON, JSON lines or key=value file.
        limit: The maximum file size.
        matches_name: Accepts the name of a required column, which identifies a CSV's header line.
        description: Describes that column for error messages.
    """
    # A power failure leaves trailing NUL bytes, and DOS appends a Ctrl-Z.
    text = read_text(path, limit).rstrip("\0\x1a")
    if "\0" in text:
        raise JaxcamError(f"{path} is binary, or UTF-16 with no byte order mark; save it as UTF-8")
    if not text or text.isspace():
        raise JaxcamError(f"{path} is empty")
    if has_records(text):
        limits.RECORDS.check_bytes(path, len(text))
        return RecordTable(path, text)
    check_json_preamble(path, text)
    data = text.encode()
    del text  # A gyro log can be gigabytes long.
    return DelimitedTable(path, data, matches_name, description)
