"""Rotations as vectors along their axes, in radians. These run on the host, in float64."""

import numpy as np
from jaxtyping import Float

Vectors = Float[np.ndarray, "*points 3"]


def rotate_vectors(vectors: Vectors, rotation: Vectors) -> Vectors:
    """Rodrigues' formula, with broadcasting. SciPy's takes several times as long to set up."""
    angle = np.sqrt(np.einsum("...i,...i", rotation, rotation))[..., None]
    first_order = np.cross(rotation, vectors)
    second_order = np.cross(rotation, first_order)
    return (
        vectors
        + np.sinc(angle / np.pi) * first_order
        + np.sinc(angle / (2 * np.pi)) ** 2 / 2 * second_order
    )


def integrate_rotation(first: Vectors, second: Vectors) -> Vectors:
    """Returns the rotation over an interval, from the angular rate's integrals over its halves.

    The cross product is the coning term of a rate that changes linearly.
    """
    return first + second + 2 / 3 * np.cross(first, second)


def accumulate_rotations(
    increments: Float[np.ndarray, "steps 3"],
) -> Float[np.ndarray, "steps+1 3 3"]:
    """Returns the orientation after each of `increments`, which are about the body's own axes.

    Each matrix maps the body's axes to its initial ones, so the first is the identity.
    """
    matrices = rotate_vectors(np.eye(3)[None], np.pad(increments, [(1, 0), (0, 0)])[:, None]).mT
    # A cumulative product by recursive doubling.
    for stride in 2 ** np.arange(len(matrices).bit_length()):
        matrices[stride:] = matrices[:-stride] @ matrices[stride:]
    return matrices


def fit_rotation(
    source: Float[np.ndarray, "*batch points 3"], target: Float[np.ndarray, "*batch points 3"]
) -> Float[np.ndarray, "*batch 3 3"]:
    """Returns the matrix that best maps `source` to `target`, which must have one handedness."""
    left, _, right = np.linalg.svd(target.mT @ source)
    return left @ right
