"""Reads pickles without importing or calling anything that the caller has not listed."""

import codecs
import io
import pickle
import pickletools
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxcam.errors import JaxcamError

# NumPy's pickles refer to these two functions, which version 2 moved to numpy._core.
_RECONSTRUCT, _SCALAR = np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]
NUMPY_GLOBALS = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy._core.multiarray._reconstruct": _RECONSTRUCT,
    "numpy.core.multiarray.scalar": _SCALAR,
    "numpy._core.multiarray.scalar": _SCALAR,
    "_codecs.encode": codecs.encode,
}


def load_pickle(
    file: BinaryIO,
    allowed_globals: Mapping[str, object],
    load_persistent_id: Callable[[Any], object] | None = None,
) -> Any:  # noqa: ANN401
    """Reads the next pickle of `file`. `allowed_globals` maps "module.name" to its value."""

    class RestrictedUnpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str, /) -> object:
            if (qualified_name := f"{module}.{name}") not in allowed_globals:
                raise pickle.UnpicklingError(f"the global {qualified_name!r:.200} is not allowed")
            return allowed_globals[qualified_name]

        def persistent_load(self, persistent_id: object, /) -> object:
            if load_persistent_id is None:
                raise pickle.UnpicklingError("persistent IDs are not allowed")
            return load_persistent_id(persistent_id)

    # Unpickling allocates memory for a frame length or a memo index before it validates them.
    start, data = file.tell(), file.read()
    for opcode, argument, _ in pickletools.genops(stream := io.BytesIO(data)):
        if opcode.name.endswith(("PUT", "FRAME")) and int(str(argument)) > len(data):
            raise ValueError(f"{opcode.name} {argument} exceeds the {len(data)} bytes of data")
    file.seek(start + stream.tell())
    return RestrictedUnpickler(io.BytesIO(data), encoding="latin1").load()


@contextmanager
def wrap_pickle_errors(path: Path, description: str) -> Generator[None]:
    """Converts any exception to a JaxcamError. `description` says what `path` should be."""
    try:
        yield
    except JaxcamError:
        raise
    except pickle.UnpicklingError as error:
        raise JaxcamError(f"{path} is rejected: {str(error).splitlines()[0]}") from error
    # A corrupt pickle can raise any exception.
    except Exception as error:
        raise JaxcamError(f"{path} is not {description}, or is corrupt") from error
