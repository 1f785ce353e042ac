"""Pairs of greyscale uint8 frames of one size: from videos, CA-Unsupervised, or generated."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Int, UInt8

from jaxcam.data.example_pool import ExamplePool
from jaxcam.data.image_groups import ImageGroupReader
from jaxcam.data.video_segments import Segment, split_videos
from jaxcam.errors import JaxcamError
from jaxcam.homography.benchmark_layouts import is_ca_dataset, list_ca_training_pairs
from jaxcam.homography.config import ShapeHW
from jaxcam.homography.greyscale import resize_image
from jaxcam.synthetic.textures import generate_dead_leaves

GreyFrames = Sequence[UInt8[np.ndarray, "H W"]]
PairAccessor = Callable[[int, np.random.Generator], GreyFrames]
"""Maps an example's index and its generator to two frames of one scene."""

_SEGMENT_FRAME_COUNT = 24
# CA-Unsupervised's pairs are 3 to 7 frames apart.
_MAX_FRAME_GAP = 7
_PAIRS_PER_VALIDATION_PAIR = 100
_GENERATED_TEXTURE_COUNT, _POOLED_TEXTURE_COUNT = 4096, 256


class FrameFormat(NamedTuple):
    shape_hw: ShapeHW
    rgb_weights: tuple[float, ...]

    def convert_frame(self, rgb: UInt8[np.ndarray, "h w 3"]) -> UInt8[np.ndarray, "H W"]:
        return resize_image(cv2.transform(rgb, np.array([self.rgb_weights])), self.shape_hw)


class PooledPairReader:
    """Samples pairs of nearby frames from a pool of converted sequences."""

    def __init__(self, pool: ExamplePool[GreyFrames]) -> None:
        self._pool = pool

    def get_accessor(self, example_indices: Int[np.ndarray, "n"]) -> PairAccessor:
        get_sequence = self._pool.get_accessor(example_indices)

        def sample_pair(example_index: int, rng: np.random.Generator) -> GreyFrames:
            frames = get_sequence(example_index, rng)
            gap = min(int(rng.integers(1, _MAX_FRAME_GAP + 1)), len(frames) - 1)
            first = int(rng.integers(len(frames) - gap))
            return frames[first], frames[first + gap]

        return sample_pair


class ImagePairReader:
    """Reads listed pairs of image files. Each is used once an epoch, so none is cached."""

    def __init__(
        self, pairs: Sequence[Sequence[Path]], frame_format: FrameFormat, seed: int
    ) -> None:
        self._reader, self._format = ImageGroupReader(pairs, seed), frame_format

    def get_accessor(self, example_indices: Int[np.ndarray, "n"]) -> PairAccessor:
        get_images = self._reader.get_accessor(example_indices)
        return lambda index, rng: list(map(self._format.convert_frame, get_images(index, rng)))


class PairReaders(NamedTuple):
    training: ImagePairReader | PooledPairReader
    validation: ImagePairReader | PooledPairReader


def open_pair_readers(
    data: str,
    validation_videos: str,
    frame_format: FrameFormat,
    seed: int,
    *,
    pool_gb: float,
    reuse: int,
) -> PairReaders:
    """Opens `data`: a directory of videos, CA-Unsupervised's, or "" for generated textures."""

    def pool_sequences(
        loaders: list[Callable[[], GreyFrames]], size: float, pool_seed: int
    ) -> PooledPairReader:
        pool = ExamplePool(loaders, size=max(int(size), 1), reuse=reuse, seed=pool_seed)
        return PooledPairReader(pool)

    frame_capacity = pool_gb * 1e9 / math.prod(frame_format.shape_hw)
    if not data:
        size, indices = min(frame_capacity, _POOLED_TEXTURE_COUNT), range(_GENERATED_TEXTURE_COUNT)
        generate = partial(_generate_texture, frame_format)
        return PairReaders(
            pool_sequences([partial(generate, seed + 1, index) for index in indices], size, seed),
            pool_sequences([partial(generate, 0, index) for index in indices], size / 4, 0),
        )
    if is_ca_dataset(Path(data)):
        pairs = list_ca_training_pairs(Path(data))
        # Consecutive pairs share frames, so the validation pairs are one block at the end.
        split = len(pairs) - max(len(pairs) // _PAIRS_PER_VALIDATION_PAIR, 1)
        if split < 1:
            raise JaxcamError(f"{data} must have at least 2 training pairs, got {len(pairs)}")
        return PairReaders(
            ImagePairReader(pairs[:split], frame_format, seed),
            ImagePairReader(pairs[split:], frame_format, 0),
        )
    training, validation = split_videos(
        data, validation_videos, segment_frames=_SEGMENT_FRAME_COUNT, min_frames=8
    )
    size, decode = frame_capacity / _SEGMENT_FRAME_COUNT, partial(_decode_segment, frame_format)
    return PairReaders(
        pool_sequences([partial(decode, segment) for segment in training], size, seed),
        pool_sequences([partial(decode, segment) for segment in validation], size / 4, 0),
    )


def _generate_texture(frame_format: FrameFormat, seed: int, index: int) -> GreyFrames:
    rgba = generate_dead_leaves(np.random.default_rng([seed, index]), *frame_format.shape_hw)
    return [frame_format.convert_frame(rgba[..., :3])]


def _decode_segment(frame_format: FrameFormat, segment: Segment) -> GreyFrames:
    if not (frames := segment.decode_rgb(min(frame_format.shape_hw))):
        raise JaxcamError(
            f"a video ends before {segment.start_s:.1f} s, within its stated duration"
        )
    return list(map(frame_format.convert_frame, frames))
