"""Training data: crops of frames from image triplets, from videos, or from procedural textures."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from jaxcam.data.example_pool import ExamplePool
from jaxcam.data.image_groups import ImageGroupReader
from jaxcam.data.video_segments import Segment, create_segment_pool
from jaxcam.errors import JaxcamError
from jaxcam.interpolation.benchmark_layouts import Triplet
from jaxcam.interpolation.config import EXTRAPOLATION_TIME
from jaxcam.shots.cut_detection import PROBABLE_CUT, classify_transitions
from jaxcam.shots.thumbnails import Thumbnail, create_thumbnail
from jaxcam.synthetic.textures import generate_dead_leaves

SEGMENT_FRAMES = 24

Crop = UInt8[np.ndarray, "side side 3"]


class Sample(NamedTuple):
    crops: Sequence[Crop | None]
    """In order of time: a neighbour, the three frames of a triplet, and another neighbour.

    A neighbour is None if the shot does not extend that far. Its distance from the triplet is one
    of the triplet's gaps if those must be equal, and otherwise their sum.
    """
    t: float = 0.5
    """The middle frame's time, with the triplet's ends at 0 and 1."""


CropSampler = Callable[[int, np.random.Generator, bool], Sample]
"""Takes an example's index, its generator, and whether the triplet's gaps must be equal."""

# Frame gaps before and after the middle frame, repeated in proportion to their probability.
_GAPS = np.array(
    [(1, 1)] * 8 + [(2, 2)] * 3 + [(3, 3), (1, 2), (2, 1), (1, 3), (3, 1), (1, 4), (4, 1)]
)
_SHORT_SIDES = 270, 380, 540
_CANDIDATES_PER_SEGMENT = 512
# Most regions of a video are static, so the crop with the most motion among this many is taken.
_TOURNAMENT_SIZE = 3
_MAX_ATTEMPTS = 200
_TEXTURE_COUNT = 256


class Examples(NamedTuple):
    frames: UInt8[np.ndarray, "n 3 side side 3"]
    """Both inputs and then the target or, for a synthetic example, three textures."""
    t: Float[np.ndarray, "n"]
    synthetic: Bool[np.ndarray, "n"] | None
    """None if no example can be synthetic, which removes the renderer from the step."""


class Windows(NamedTuple):
    frames: UInt8[np.ndarray, "n 5 side side 3"]
    """As `Examples.frames`, then the frames before and after the inputs."""
    t: Float[np.ndarray, "n"]
    gaps: Float[np.ndarray, "n 2"]
    """1 for each of those two frames that exists, and otherwise 0."""


class TextureDataset:
    """Procedural textures, for training without files."""

    def __init__(self, side: int, seed: int) -> None:
        def generate_texture(index: int) -> np.ndarray:
            return generate_dead_leaves(np.random.default_rng([seed, index]), side, side)[..., :3]

        loaders = [partial(generate_texture, index) for index in range(_TEXTURE_COUNT)]
        self._pool = ExamplePool(loaders, size=_TEXTURE_COUNT, reuse=1, seed=0)

    def get_accessor(self, example_indices: Int[np.ndarray, "n"]) -> CropSampler:
        sample_texture = self._pool.get_accessor(example_indices)

        def sample_crops(index: int, rng: np.random.Generator, _: bool) -> Sample:
            texture = sample_texture(index, rng)
            return Sample([None, texture, texture, texture, None])

        return sample_crops


class ImageTripletDataset:
    """Random crops of triplets of image files."""

    def __init__(self, triplets: Sequence[Triplet], side: int, seed: int) -> None:
        self._reader, self._side = ImageGroupReader(triplets, seed), side

    def get_accessor(self, example_indices: Int[np.ndarray, "n"]) -> CropSampler:
        read_triplet = self._reader.get_accessor(example_indices)

        def sample_crops(index: int, rng: np.random.Generator, _: bool) -> Sample:
            frames = _pad_to_min_side(read_triplet(index, rng), self._side)
            top, left = rng.integers(np.subtract(frames.shape[1:3], self._side) + 1)
            return Sample([None, *frames[:, top:, left:][:, : self._side, : self._side], None])

        return sample_crops


class _DecodedSegment(NamedTuple):
    frames: UInt8[np.ndarray, "t h w 3"]
    run_ids: Int[np.ndarray, "t"]
    candidates: Int[np.ndarray, "n 5"]
    """Three frame indices with no cut or repeat among them, then a crop's top and left."""
    motion_scores: Float[np.ndarray, "n"]
    acceptance: float
    """The probability of accepting a sample from this segment."""


class VideoDataset:
    """Video segments at several scales. Downscaling reduces codec noise and varies the speed."""

    def __init__(
        self,
        segments: Sequence[Segment],
        side: int,
        seed: int,
        *,
        pool_gb: float,
        reuse: int,
    ) -> None:
        """A long video is sampled about as often as one of median length."""
        self._side = side
        segment_counts = Counter(id(segment.clip) for segment in segments)
        median = float(np.median(list(segment_counts.values())))
        self._acceptance = {clip_id: median / count for clip_id, count in segment_counts.items()}
        sides = [max(short_side, side) for short_side in _SHORT_SIDES]
        self._pool = create_segment_pool(
            segments, sides, self._decode_segment, seed, pool_gb=pool_gb, reuse=reuse
        )

    def get_accessor(self, example_indices: Int[np.ndarray, "n"]) -> CropSampler:
        sample_segment = self._pool.get_accessor(example_indices)

        def sample_crops(index: int, rng: np.random.Generator, equal_gaps: bool) -> Sample:
            accepted = []
            for attempt in range(_MAX_ATTEMPTS):
                frames, run_ids, candidates, motion_scores, acceptance = sample_segment(index, rng)
                # The threshold rises, since the pool may hold nothing but one long video.
                threshold = acceptance + attempt / _MAX_ATTEMPTS
                if len(candidates) and (threshold >= 1 or rng.random() < threshold):
                    row = int(rng.random() * len(candidates))
                    first, middle, last, top, left = candidates[row].tolist()
                    if not equal_gaps or middle - first == last - middle:
                        crop = frames[:, top : top + self._side, left : left + self._side]
                        accepted.append((motion_scores[row], crop, run_ids, [first, middle, last]))
                if len(accepted) == _TOURNAMENT_SIZE:
                    break
            if not accepted:
                raise JaxcamError(
                    "the videos have no three consecutive frames without a cut or repeat"
                )
            _, crop, run_ids, (first, middle, last) = max(accepted, key=lambda sample: sample[0])
            gap = (middle if equal_gaps else last) - first
            crops = [
                crop[i] if 0 <= i < len(crop) and run_ids[i] == run_ids[first] else None
                for i in (first - gap, first, middle, last, last + gap)
            ]
            return Sample(crops, (middle - first) / (last - first))

        return sample_crops

    def _decode_segment(self, segment: Segment, short_side: int) -> _DecodedSegment:
        decoded = segment.decode_rgb(short_side)
        if len(decoded) < 3:
            empty = np.empty((0, 5), int)
            return _DecodedSegment(np.empty(0, np.uint8), empty[:, 0], empty, np.empty(0), 0)
        frames = _pad_to_min_side(np.stack(decoded), self._side)
        thumbnails = [create_thumbnail(frame[..., 1], 255) for frame in frames]
        run_ids = _compute_run_ids(thumbnails)

        rng = np.random.default_rng([round(1e3 * abs(segment.start_s)), short_side])
        count = _CANDIDATES_PER_SEGMENT
        gaps = np.pad(_GAPS[rng.integers(len(_GAPS), size=count)], [(0, 0), (1, 0)])
        triplets = rng.integers(len(frames) - 2, size=(count, 1)) + gaps.cumsum(axis=1)
        triplets = triplets[triplets[:, 2] < len(frames)]
        triplets = triplets[run_ids[triplets[:, 0]] == run_ids[triplets[:, 2]]]
        corner_limits = np.subtract(frames.shape[1:3], self._side) + 1
        corners = rng.integers(corner_limits, size=(len(triplets), 2))
        scale = len(thumbnails[0]) / frames.shape[1]
        side, motion_scores = max(int(scale * self._side), 1), []
        for first, (top, left) in zip(triplets[:, 0], (scale * corners).astype(int), strict=True):
            a, b = (x[top : top + side, left : left + side] for x in thumbnails[first : first + 2])
            motion_scores.append(cv2.norm(a, b, cv2.NORM_L1) / side**2)
        acceptance = self._acceptance[id(segment.clip)]
        candidates = np.hstack([triplets, corners])
        return _DecodedSegment(frames, run_ids, candidates, np.array(motion_scores), acceptance)


Dataset = TextureDataset | ImageTripletDataset | VideoDataset


def sample_windows(
    dataset: Dataset,
    indices: Int[np.ndarray, "n"],
    synthetic: Bool[np.ndarray, "n"] | bool,
    *,
    seed: int,
    extrapolation_share: float,
    varies_time: bool,
) -> Windows:
    """Samples an example for each of `indices`. Unless `varies_time`, interpolation is at 0.5."""
    sample_crops, rows = dataset.get_accessor(indices), []
    for index, is_synthetic in np.broadcast(indices, synthetic):
        rng = np.random.default_rng([seed, index])
        extrapolates, is_reversed = rng.random(2) < (extrapolation_share, 0.5)
        crops, t = sample_crops(int(index), rng, bool(extrapolates or not varies_time))
        before, first, middle, last, after = crops[::-1] if is_reversed else crops
        frames = [first, last, middle, before, after]
        t = 1 - t if is_reversed else t
        if is_synthetic:
            textures = (sample_crops(int(index), rng, False).crops[1] for _ in range(2))
            frames = [first, *textures, None, None]
            t = rng.uniform(0.03, 0.97) if varies_time and is_reversed else 0.5
        elif extrapolates:
            frames = [first, middle, last, before, None]
        gaps = [frame is not None for frame in frames[3:]]
        frames = [first if frame is None else frame for frame in frames]
        rows.append((frames, EXTRAPOLATION_TIME if extrapolates else t, gaps))
    frames, times, gaps = zip(*rows, strict=True)
    return Windows(np.array(frames), np.array(times, np.float32), np.array(gaps, np.float32))


def _compute_run_ids(thumbnails: Sequence[Thumbnail]) -> Int[np.ndarray, "t"]:
    """Returns an id for each frame, which increases at every cut and every repeat."""
    transitions = classify_transitions(enumerate(thumbnails))
    return np.cumsum([x.is_repeat or x.cut_certainty >= PROBABLE_CUT for x in transitions])


def _pad_to_min_side(frames: np.ndarray, side: int) -> np.ndarray:
    padding = [(0, max(side - size, 0)) for size in frames.shape[1:3]]
    return np.pad(frames, [(0, 0), *padding, (0, 0)], "symmetric") if np.any(padding) else frames
