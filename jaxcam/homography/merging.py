"""Merges aligned images by their mean or median, in memory that is independent of their count."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped

from jaxcam.io.outputs import wrap_write_errors
from jaxcam.runtime.cancellation import check_cancelled

MergeMethod = Literal["mean", "median"]

_STRIP_BYTES = 2**26


class PixelFormat(NamedTuple):
    dtype: np.dtype
    channel_count: int
    """1, 3 or 4: grey, RGB or RGBA."""


class Layer(NamedTuple):
    pixels: Shaped[np.ndarray, "h w c"]
    is_covered: Bool[np.ndarray, "h w"]


def merge_layers(
    layers: Iterable[Layer],
    method: MergeMethod,
    formats: Sequence[PixelFormat],
    spill_directory: Path,
) -> Shaped[np.ndarray, "h w c"]:
    """Returns the merge of the covered pixels, in the widest of the `formats` of `layers`.

    Transparent pixels do not contribute to the colour. The median keeps all layers in a temporary
    file in `spill_directory`, because the system's temporary directory is often in memory.
    """
    dtypes, channel_counts = zip(*formats, strict=True)
    pixel_format = PixelFormat(np.result_type(*dtypes), max(channel_counts))
    layers = (Layer(_convert_pixels(pixels, pixel_format), mask) for pixels, mask in layers)
    if method == "mean":
        return _compute_mean(layers)
    return _compute_median(layers, spill_directory)


def _convert_pixels(pixels: np.ndarray, pixel_format: PixelFormat) -> np.ndarray:
    dtype, channel_count = pixel_format
    white_level = np.iinfo(dtype).max
    if pixels.dtype != dtype:
        pixels = pixels.astype(dtype) * (white_level // np.iinfo(pixels.dtype).max)
    if pixels.shape[2] == channel_count:
        return pixels
    converted = np.full((*pixels.shape[:2], channel_count), white_level, dtype)
    converted[..., :3] = pixels
    return converted


def _compute_mean(layers: Iterator[Layer]) -> np.ndarray:
    layer = next(layers)
    shape, dtype = layer.pixels.shape, layer.pixels.dtype
    sums, counts = np.zeros(shape, np.float32), np.zeros((*shape[:2], 1), np.float32)
    has_alpha = shape[2] == 4
    for pixels, is_covered in chain([layer], layers):
        if has_alpha:
            pixels = pixels.astype(np.float32)
            pixels[..., :3] *= pixels[..., 3:]
        np.add(sums, pixels, out=sums, where=is_covered[..., None])
        counts += is_covered[..., None]
    if has_alpha:
        sums[..., :3] *= counts / np.maximum(sums[..., 3:], 1)
    sums /= np.maximum(counts, 1)
    return np.rint(sums, out=sums).clip(0, np.iinfo(dtype).max, out=sums).astype(dtype)


def _compute_median(layers: Iterator[Layer], spill_directory: Path) -> np.ndarray:
    layer = next(layers)
    merged, layer_count = np.empty(layer.pixels.shape, layer.pixels.dtype), 0
    counts = np.zeros(_get_valid_samples(*layer).shape, np.int32)
    with wrap_write_errors(spill_directory):
        spill_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=spill_directory) as file:
            for pixels, is_covered in chain([layer], layers):
                is_valid = _get_valid_samples(pixels, is_covered)
                counts += is_valid
                layer_count += 1
                # Invalid samples sort last.
                file.write(np.where(is_valid, pixels, np.iinfo(pixels.dtype).max).ravel().data)
            strip_height = math.ceil(_STRIP_BYTES / (layer_count * merged[0].nbytes))
            for top in range(0, len(merged), strip_height):
                check_cancelled()
                rows = slice(top, top + strip_height)
                samples = np.empty((layer_count, *merged[rows].shape), merged.dtype)
                for index, strip in enumerate(samples):
                    file.seek(index * merged.nbytes + top * merged[0].nbytes)
                    file.readinto(strip)
                merged[rows] = _select_median(samples, counts[rows])
    return merged


def _get_valid_samples(pixels: np.ndarray, is_covered: np.ndarray) -> Bool[np.ndarray, "h w #c"]:
    if pixels.shape[2] < 4:
        return is_covered[..., None]
    return np.dstack([is_covered & (pixels[..., 3] > 0)] * 3 + [is_covered])


def _select_median(samples: Shaped[np.ndarray, "n h w c"], counts: np.ndarray) -> np.ndarray:
    """Returns the median of the `counts` smallest `samples`, or 0 where there are none."""
    samples.sort(axis=0)
    lower, upper = (
        np.take_along_axis(samples, index[None], axis=0)[0]
        for index in ((counts - 1) // 2, counts // 2)
    )
    return np.where(counts > 0, np.rint(np.add(lower, upper, dtype=np.float32) / 2), 0)
