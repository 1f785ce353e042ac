"""Reads the files of `torch.save` as NumPy arrays, without PyTorch and without executing them."""

import zipfile
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import jax.numpy as jnp
import numpy as np

from jaxcam.io import limits
from jaxcam.io.inputs import check_file, wrap_read_errors
from jaxcam.io.pickles import NUMPY_GLOBALS, load_pickle, wrap_pickle_errors

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Double": np.float64,
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": jnp.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}


def read_torch_checkpoint(path: Path) -> Any:  # noqa: ANN401
    """Returns the saved containers, with an array for each tensor.

    Both the ZIP format of PyTorch 1.6 and later and the earlier format are read. A file that names
    any class or function except the builders of tensors and NumPy arrays is rejected.
    """
    check_file(path, limits.WEIGHTS)
    with (
        wrap_read_errors(path),
        path.open("rb") as file,
        wrap_pickle_errors(path, "a PyTorch checkpoint"),
    ):
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        return (_read_archive if is_archive else _read_legacy_stream)(file, path)


def _read_archive(file: BinaryIO, path: Path) -> object:
    with zipfile.ZipFile(file) as archive:
        limits.WEIGHTS.check_bytes(path, sum(member.file_size for member in archive.infolist()))
        (pickle_name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))

        @cache
        def read_member(key: str) -> bytes:
            return archive.read(str(PurePosixPath(pickle_name).parent / "data" / key))

        def load_storage(persistent_id: tuple) -> np.ndarray:
            _, dtype_name, key, *_ = persistent_id
            return np.frombuffer(read_member(key), _STORAGE_DTYPES[dtype_name])

        with archive.open(pickle_name) as member:
            return load_pickle(member, _ALLOWED_GLOBALS, load_storage)  # pyrefly: ignore


def _read_legacy_stream(file: BinaryIO, path: Path) -> object:
    """Reads five pickles and then the storages, which the tensors are views of."""
    magic_number, _version, _system = (load_pickle(file, {}) for _ in range(3))
    if magic_number != _LEGACY_MAGIC_NUMBER:
        raise ValueError(f"expected the magic number {_LEGACY_MAGIC_NUMBER}")
    storages: dict[str, np.ndarray] = {}
    remaining_bytes = path.stat().st_size

    def allocate_storage(persistent_id: tuple) -> np.ndarray:
        nonlocal remaining_bytes
        _, dtype_name, key, _device, size, *_ = persistent_id
        if key not in storages:
            dtype = np.dtype(_STORAGE_DTYPES[dtype_name])
            remaining_bytes -= size * dtype.itemsize
            if remaining_bytes < 0:
                raise ValueError(f"storage {key} of size {size} exceeds the file")
            storages[key] = np.zeros(size, dtype)
        return storages[key]

    content = load_pickle(file, _ALLOWED_GLOBALS, allocate_storage)
    for key in load_pickle(file, {}):
        storage, size = storages[key], int.from_bytes(file.read(8), "little")
        if size != storage.size:
            raise ValueError(f"storage {key} has size {size}; expected {storage.size}")
        storage[:] = np.frombuffer(file.read(storage.nbytes), storage.dtype, size)
    return content


def _build_tensor_view(
    storage: np.ndarray, offset: int, shape: Sequence[int], strides: Sequence[int], *_: object
) -> np.ndarray:
    """`offset` and `strides` count elements. NumPy checks that the view is inside `storage`."""
    byte_strides = [stride * storage.itemsize for stride in strides]
    buffer = storage.view(np.uint8)
    return np.ndarray(shape, storage.dtype, buffer, offset * storage.itemsize, byte_strides)


def _get_parameter_data(data: np.ndarray, *_: object) -> np.ndarray:
    return data


_ALLOWED_GLOBALS = {
    **NUMPY_GLOBALS,
    **{f"torch.{name}Storage": name for name in _STORAGE_DTYPES},
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": _build_tensor_view,
    "torch._utils._rebuild_parameter": _get_parameter_data,
}
