"""Reads the benchmarks' labels: matched points, and matrices."""

from pathlib import Path
from typing import BinaryIO
from xml.etree import ElementTree

import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError
from jaxcam.io import limits
from jaxcam.io.inputs import check_file, read_text
from jaxcam.io.pickles import NUMPY_GLOBALS, load_pickle, wrap_pickle_errors

_MAX_VALUE = 1e30


def read_matches(path: Path) -> Float[np.ndarray, "points 2 2"]:
    """Reads a CA-Unsupervised label: each point's (x, y) in the first image, then in the second.

    The file is a pickle, which could call any function. Only NumPy's array builders are allowed.
    """
    check_file(path, limits.SETTINGS)
    with path.open("rb") as file, wrap_pickle_errors(path, "a label with matche_pts"):
        matches = np.array(_load_pickled_array(file).item()["matche_pts"], np.float64)
    if matches.shape[1:] != (2, 2) or not matches.size or not (abs(matches) < _MAX_VALUE).all():
        raise JaxcamError(f"{path}: expected matche_pts to be pairs of finite (x, y) points")
    return matches


def read_matrix(path: Path) -> Float[np.ndarray, "3 3"]:
    """Reads nine numbers as text, or the first matrix in an OpenCV XML file."""
    text = read_text(path, limits.SETTINGS)
    try:
        if path.suffix == ".xml":
            text = ElementTree.fromstring(text).findtext(".//data", "")
        matrix = np.array(text.split(), np.float64).reshape(3, 3)
    except (ValueError, ElementTree.ParseError) as error:
        raise JaxcamError(f"{path}: expected the nine numbers of a 3x3 matrix") from error
    if not (np.abs(matrix) < _MAX_VALUE).all() or np.linalg.det(matrix) == 0:
        raise JaxcamError(f"{path}: expected a finite, invertible matrix")
    return matrix


def _load_pickled_array(file: BinaryIO) -> np.ndarray:
    npy_format = np.lib.format
    major, _ = npy_format.read_magic(file)
    (npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0)(file)
    return load_pickle(file, NUMPY_GLOBALS)
