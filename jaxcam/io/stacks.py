"""Focal stacks: a directory with an image for each lens position and, optionally, time point."""

import re
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float

from jaxcam.errors import JaxcamError
from jaxcam.io.images import get_natural_sort_key, is_image, read_luma

_DATASET_NAME = re.compile(r"IMAGE_(\d+)_(\d+(?:\.\d*)?)", re.IGNORECASE)
# The spacing of Abuolaim et al.'s stacks, for file names that state no position.
_DEFAULT_STEP_DIOPTRES = 0.2


class FocalStacks(NamedTuple):
    dioptres: Float[np.ndarray, "k"]
    files: list[list[Path]]
    """Indexed by time point, then by lens position."""


def find_stacks(directory: Path) -> FocalStacks:
    """Finds files named `IMAGE_<time point>_<dioptres>.jpg`, or else one stack in name order."""
    if not directory.is_dir():
        raise JaxcamError(f"{directory} is not a directory")
    paths = sorted(filter(is_image, directory.rglob("[!.]*")), key=get_natural_sort_key)
    matches = [(match, path) for path in paths if (match := _DATASET_NAME.fullmatch(path.stem))]
    if len(matches or paths) < 3:
        raise JaxcamError(f"{directory} has fewer than three images, too few for a focal stack")
    if not matches:
        return FocalStacks(_DEFAULT_STEP_DIOPTRES * np.arange(1, len(paths) + 1), [paths])

    slices = {(int(match[1]), float(match[2])): path for match, path in matches}
    if len(slices) < len(matches):
        raise JaxcamError(f"{directory} contains several scenes; give the directory of one")
    times, dioptres = (sorted(set(axis)) for axis in zip(*slices, strict=True))
    for time in times:
        if missing := [position for position in dioptres if (time, position) not in slices]:
            raise JaxcamError(
                f"{directory}: time point {time} has no image at {missing[0]} dioptres"
            )
    uniform_dioptres = np.linspace(dioptres[0], dioptres[-1], len(dioptres))
    if len(uniform_dioptres) < 3 or np.abs(uniform_dioptres - dioptres).max() > 0.25 * (
        uniform_dioptres[1] - uniform_dioptres[0]
    ):
        raise JaxcamError(
            f"{directory} needs three or more lens positions, evenly spaced in dioptres"
        )
    return FocalStacks(
        uniform_dioptres, [[slices[time, position] for position in dioptres] for time in times]
    )


def read_stack(files: list[Path], longest_side: int) -> Float[np.ndarray, "k h w"]:
    """Returns the luma of `files` in [0, 1], downscaled to at most `longest_side` pixels."""
    slices = []
    for path in files:
        luma = read_luma(path)
        scale = min(longest_side / max(luma.shape), 1)
        slices.append(cv2.resize(luma / np.float32(255), None, None, scale, scale, cv2.INTER_AREA))
        if slices[-1].shape != slices[0].shape:
            raise JaxcamError(f"{path} is not the size of {files[0].name}")
    return np.stack(slices)
