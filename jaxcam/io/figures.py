"""Saves Matplotlib figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcam.errors import JaxcamError
from jaxcam.io.outputs import check_target, wrap_write_errors, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_figure_target(target: Path, *, force: bool, inputs: Sequence[Path] = ()) -> None:
    """Applies `check_target`, and requires the suffix of a supported format."""
    if target.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise JaxcamError(f"a plot must end in .png, .svg or .pdf, got {target}")
    check_target(target, force=force, inputs=inputs)


def save_figure(
    figure: "Figure", target: Path, *, force: bool, inputs: Sequence[Path] = ()
) -> None:
    """Saves in the format of `target`'s suffix. See `write_atomically` for the options."""
    with write_atomically(target, force=force, inputs=inputs) as path, wrap_write_errors(target):
        figure.savefig(path, format=target.suffix[1:].lower())
