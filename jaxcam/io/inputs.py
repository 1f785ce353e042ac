"""Checks, text decoding and error handling that all file readers share."""

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.limits import Limit

# Latin-1 accepts any bytes, so a comment in another code page does not make a file unreadable.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]


def check_file(path: Path, limit: Limit | None = None) -> None:
    """Raises JaxcamError unless `path` is a non-empty regular file of at most `limit` bytes."""
    with wrap_read_errors(path):
        if not path.exists():
            reason = "is a broken symbolic link" if path.is_symlink() else "does not exist"
        elif path.is_dir():
            reason = "is a directory, not a file"
        elif not path.is_file():
            reason = "is a pipe or a device; save it as a file first"
        elif not (size := path.stat().st_size):
            reason = f"is empty; expected {limit.description}" if limit else "is empty"
        else:
            return limit.check_bytes(path, size) if limit else None
    raise JaxcamError(f"{path} {reason}")


def check_sizes(paths: Sequence[Path], limit: Limit) -> Sequence[Path]:
    """Returns `paths` if none is over `limit` bytes. A reader reports any other problem."""
    for path in paths:
        with wrap_read_errors(path):
            if path.is_file():
                limit.check_bytes(path, path.stat().st_size)
    return paths


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 with a byte order mark, or cp1252, and normalizes newlines to LF."""
    import charset_normalizer

    # An empty sample disables the statistical scoring, which misreads short and numeric files.
    # The result is then the first encoding that decodes all of `data`.
    matches = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(matches.best()).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: Limit) -> str:
    """Returns the decoded content of the regular file `path`, of at most `limit` bytes."""
    check_file(path, limit)
    with wrap_read_errors(path):
        return decode_text(path.read_bytes())


@contextmanager
def wrap_read_errors(path: Path | str) -> Generator[None, None, None]:
    """Converts OS errors and floating-point errors into a JaxcamError that names `path`."""
    try:
        with np.errstate(over="raise", divide="raise", invalid="raise"):
            yield
    except OSError as error:
        raise JaxcamError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except ArithmeticError as error:
        raise JaxcamError(f"{path} contains numbers too large or too small to process") from error
