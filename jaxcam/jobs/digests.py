"""SHA-256 digests of a job's inputs, options and weights."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from jaxcam.errors import JaxcamError
from jaxcam.runtime.cancellation import check_cancelled

_CHUNK_BYTES = 2**22


def hash_value(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    if not path.exists():
        raise JaxcamError(f"{path} does not exist")
    if not path.is_file():
        raise JaxcamError(f"{path} is a directory, a pipe or a device; expected a file")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            check_cancelled()
            digest.update(chunk)
    return digest.hexdigest()


def hash_files(paths: Iterable[Path]) -> str:
    return hash_value([hash_file(path) for path in paths])


def hash_weights(system: str, weights: str | None) -> str:
    """Hashes the loaded model, so that its name or path does not matter."""
    import jax

    from jaxcam.registry import resolve_model

    model = resolve_model(system, weights)
    digest = hashlib.sha256(repr(model.config).encode())
    for array in jax.tree.leaves(model.params):
        digest.update(array.tobytes())
    return digest.hexdigest()
