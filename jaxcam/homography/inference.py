"""Estimates homographies between arrays."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import jax
import numpy as np
from jax.typing import ArrayLike

from jaxcam.errors import JaxcamError
from jaxcam.homography.config import Stages
from jaxcam.homography.estimator import estimate_pairs
from jaxcam.homography.result import Alignment
from jaxcam.homography.working_size import Image
from jaxcam.ops.pixels import check_frames
from jaxcam.registry import Model


def estimate_homography(
    a: ArrayLike,
    b: ArrayLike,
    *,
    weights: str | Path | Model | None = None,
    stages: Stages = "both",
    dtype: str = "float32",
) -> Alignment:
    """Estimates the homography from `a` to `b` of the plane that covers the most of `a`.

    Args:
        a: The reference images, `[..., H, W, C]` with 1 to 4 channels or one `[H, W]`: uint8,
            uint16, or float in [0, 1]. A JAX array stays on its device, except for the pairs that
            fall back to SIFT on the host.
        b: The other images. Their size, channels and dtype may differ from those of `a`. The
            leading axes of `a` and `b` broadcast.
        weights: A shipped name, a path or a loaded model. The default is the shipped "homography".
        stages: "both", or "network" or "refinement" alone. A single stage makes no retries.
        dtype: The network's activations, "float32" or "bfloat16". Coordinates stay float32.

    Returns:
        NumPy arrays with the broadcast leading axes. The mask has the size of `a`.
    """
    a, b = _check_images(a), _check_images(b)
    try:
        batch_shape = np.broadcast_shapes(a.shape[:-3], b.shape[:-3])
    except ValueError:
        raise JaxcamError(
            f"the leading axes of a and b must broadcast, got {a.shape[:-3]} and {b.shape[:-3]}"
        ) from None
    pairs = zip(
        np.ndindex(batch_shape), *(_iter_images(x, batch_shape) for x in (a, b)), strict=True
    )
    is_single_pair = math.prod(batch_shape) == 1
    results = estimate_pairs(
        pairs, weights=weights, stages=stages, dtype=dtype, is_single_pair=is_single_pair
    )
    masks, alignments = np.empty((*batch_shape, *a.shape[-3:-1]), np.float32), []
    with closing(results):
        for index, alignment in results:
            masks[index] = cv2.resize(alignment.mask, masks.shape[:-3:-1])
            alignments.append(alignment)
    if not batch_shape:
        return alignments[0]._replace(mask=masks)
    fields: Any = (np.stack(field) for field in zip(*alignments, strict=True))
    return Alignment(*(x.reshape(*batch_shape, *x.shape[1:]) for x in fields))._replace(mask=masks)


def _check_images(images: ArrayLike) -> Image:
    if isinstance(images, jax.core.Tracer):
        raise JaxcamError('estimate_homography cannot be traced; use jaxcam.load("homography")')
    array = images if isinstance(images, jax.Array) else np.asarray(images)
    array = array[..., None] if array.ndim == 2 else array
    check_frames(array)
    return array


def _iter_images(images: Image, batch_shape: tuple[int, ...]) -> Iterator[Image]:
    """Broadcasts `images` to `batch_shape`. Consecutive repeats are the same object."""
    own_shape = images.shape[:-3]
    get_image = lru_cache(maxsize=1)(images.__getitem__)
    for index in np.ndindex(batch_shape):
        own_index = zip(index[len(index) - len(own_shape) :], own_shape, strict=True)
        yield get_image(tuple(position % size for position, size in own_index))
