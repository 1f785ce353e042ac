"""Writes columns of numbers as CSV or JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxcam.io.outputs import wrap_write_errors, write_atomically

_BLOCK_ROW_COUNT = 2**14


def write_columns(
    target: Path, columns: Mapping[str, np.ndarray], *, force: bool, inputs: Sequence[Path] = ()
) -> None:
    """Writes a JSON object for each row if `target` ends in .json, and otherwise CSV.

    Non-finite values become null or empty cells. `force` and `inputs` are as in `write_atomically`.
    """
    rows = zip(*map(_format_cells, columns.values()), strict=True)
    if target.suffix.lower() == ".json":
        values = ([json.loads(cell or "null") for cell in row] for row in rows)
        text = json.dumps([dict(zip(columns, row, strict=True)) for row in values], indent=1)
    else:
        text = "\n".join([",".join(columns), *map(",".join, rows)])
    with write_atomically(target, force=force, inputs=inputs) as path, wrap_write_errors(target):
        path.write_text(text + "\n", encoding="utf-8")


def _format_cells(values: np.ndarray) -> Iterator[str]:
    """Formats in blocks: NumPy gives the shortest form of a float32, but uses 128 bytes each."""
    for start in range(0, len(values), _BLOCK_ROW_COUNT):
        block = values[start : start + _BLOCK_ROW_COUNT]
        for cell in np.where(np.isfinite(block), block.astype(str), "").tolist():
            yield cell.removesuffix(".0")
