"""Atomic file writes, and checks that a write replaces no input or existing output."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcam.errors import JaxcamError
from jaxcam.runtime.cancellation import check_cancelled

if TYPE_CHECKING:
    from etils import epath

_output_observer: ContextVar[Callable[[Path, Path], None] | None] = ContextVar(
    "output_observer", default=None
)


def check_target(target: Path, *, force: bool, inputs: Sequence[Path] = ()) -> None:
    """Rejects a `target` that is a directory or one of `inputs`, or that exists without `force`."""
    if not target.exists():
        # The link may point into an unmounted file system.
        if target.is_symlink() and not force:
            raise JaxcamError(f"{target} is a broken symbolic link; use --force to replace it")
        return
    if not target.is_file():
        raise JaxcamError(f"{target} exists and is not a file")
    check_not_inputs([target], inputs)
    if not force:
        raise JaxcamError(f"{target} exists; use --force (force=True) to replace it")


def check_not_inputs(targets: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Rejects `targets` that share an inode with any of `inputs`, with one `stat` per path."""
    existing = {file_id: target for target in targets if (file_id := _get_file_id(target))}
    for source in inputs if existing else ():
        if (file_id := _get_file_id(source)) and (target := existing.get(file_id)):
            raise JaxcamError(f"{target} is an input, and inputs are never overwritten")


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextmanager
def observe_outputs(observer: Callable[[Path, Path], None]) -> Generator[None]:
    """Has `write_atomically` call `observer(target, temporary_path)` just before its rename."""
    token = _output_observer.set(observer)
    try:
        yield
    finally:
        _output_observer.reset(token)


@contextmanager
def write_atomically(target: Path, *, force: bool, inputs: Sequence[Path] = ()) -> Generator[Path]:
    """Yields an empty temporary file, which replaces `target` if the block succeeds.

    `force` and `inputs` are as in `check_target`. A temporary file that a killed process left for
    the same target is removed.
    """
    check_target(target, force=force, inputs=inputs)
    _remove_temporary_files(target)
    with _replace_on_success(target) as temporary_path:
        with wrap_write_errors(target):
            temporary_path.touch()
        yield temporary_path
        check_cancelled()
        # Another program may have created the target during a long job.
        check_target(target, force=force, inputs=inputs)
        if observer := _output_observer.get():
            observer(target, temporary_path)


@contextmanager
def stage_files(target: Path, *, force: bool) -> Generator[Path]:
    """Yields a hidden directory, whose files move to `target.parent` if the block succeeds.

    `target` identifies the group of files, as it does one file in `write_atomically`.
    """
    _remove_temporary_files(target)
    staging_directory = target.parent / _create_temporary_name(target.name)
    try:
        with wrap_write_errors(target):
            staging_directory.mkdir(parents=True)
        yield staging_directory
        moves = {path: target.parent / path.name for path in sorted(staging_directory.iterdir())}
        for path, destination in moves.items():
            check_cancelled()
            check_target(destination, force=force)
            if observer := _output_observer.get():
                observer(destination, path)
        with wrap_write_errors(target):
            for path, destination in moves.items():
                path.replace(destination)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def replace_file(target: "epath.Path", content: bytes) -> None:
    """Atomically creates or overwrites `target`, which may be in a bucket, with `content`."""
    with _replace_on_success(target) as temporary_path, wrap_write_errors(str(target)):
        temporary_path.write_bytes(content)


@contextmanager
def _replace_on_success[PathT: (Path, "epath.Path")](target: PathT) -> Generator[PathT]:
    """Yields a unique hidden path beside `target`, and renames or removes it on exit."""
    temporary_path = target.parent / _create_temporary_name(target.name)
    try:
        with wrap_write_errors(str(target)):
            target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with wrap_write_errors(str(target)):
            temporary_path.replace(target)
    except BaseException:
        with suppress(OSError):
            temporary_path.unlink()
        raise


def _remove_temporary_files(target: Path) -> None:
    for path in _list_temporary_files(target.parent.absolute()):
        if path.name.startswith(_get_temporary_prefix(target.name)):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _create_temporary_name(target_name: str) -> str:
    return f"{_get_temporary_prefix(target_name)}{secrets.token_hex(6)}.partial"


def _get_temporary_prefix(target_name: str) -> str:
    # A hash, because TensorBoard reads any file with "tfevents" in its name.
    return f".jaxcam-{hashlib.sha256(os.fsencode(target_name)).hexdigest()[:12]}-"


@lru_cache(maxsize=1024)
def _list_temporary_files(directory: Path) -> list[Path]:
    """Cached, so that writing N files lists their directory once rather than N times."""
    return list(directory.glob(".jaxcam-*.partial"))


@contextmanager
def wrap_write_errors(target: Path | str) -> Generator[None]:
    """Converts an OSError, such as a full disk, to a JaxcamError that names `target`."""
    try:
        yield
    except OSError as error:
        raise JaxcamError(f"cannot write {target}: {error.strerror or error}") from error
