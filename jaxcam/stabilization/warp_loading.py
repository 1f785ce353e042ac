"""Reads and validates a file of saved warps."""

import os
import zipfile
import zlib
from dataclasses import fields
from pathlib import Path

import numpy as np

from jaxcam.errors import JaxcamError
from jaxcam.io.inputs import check_file, wrap_read_errors
from jaxcam.io.limits import Limit
from jaxcam.ops.warps import mesh_nodes
from jaxcam.stabilization.warps import FORMAT_VERSION, Warps

# Four hours of 1080p at 30 fps.
_SIZE_LIMIT = Limit(8000 * 10**6, "MB", "saved warps")


def load_warps(path: str | os.PathLike[str]) -> Warps:
    """Reads a file that `--save-warps` or `Warps.save` wrote.

    Raises:
        JaxcamError: If `path` is not such a file.
    """
    path = Path(path)
    check_file(path, _SIZE_LIMIT)
    try:
        with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
            _SIZE_LIMIT.check_bytes(path, sum(member.file_size for member in archive.infolist()))
            with np.load(path) as arrays:
                if (version := arrays["version"].item()) != FORMAT_VERSION:
                    raise JaxcamError(f"{path} has format {version}; expected {FORMAT_VERSION}")
                values = {field.name: arrays[field.name] for field in fields(Warps)}
        for name in ("source_size", "output_size", "active_area"):
            values[name] = tuple(map(int, values[name]))
        warps = Warps(**values | {"step": int(values["step"])})
        _check_arrays(warps)
    except JaxcamError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, TypeError, MemoryError) as error:
        raise JaxcamError(f"{path} is not a file of saved warps: {error}") from error
    return warps


def _check_arrays(warps: Warps) -> None:
    (width, height), (top, left, rows, columns) = warps.output_size, warps.active_area
    sizes = warps.step, width, height, rows, columns, *warps.source_size
    if (
        len(warps.source_size) != 2
        or min(sizes) < 1
        or min(top, left, height - top - rows, width - left - columns) < 0
    ):
        raise ValueError("step, a size or active_area is out of range")
    shape = len(warps.shots), mesh_nodes(height, warps.step), mesh_nodes(width, warps.step), 2
    if warps.source_xy.shape != shape or not len(warps) or len(warps.crops) != len(warps):
        raise ValueError(f"source_xy has shape {warps.source_xy.shape}; expected {shape}")
    if warps.shots[0] or not np.isin(np.diff(warps.shots), (0, 1)).all():
        raise ValueError("shots must count from 0 in steps of 1")
    if not np.isfinite(warps.source_xy).all():
        raise ValueError("source_xy has NaN or infinite values")
