"""The guided network's training examples, whose optical flow is computed once for several steps.

Examples are prepared on the device in chunks, and kept on the host as uint8 frames and float16
flows. Each use takes another crop and, in the training step, another flip.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, Shaped, UInt8

from jaxcam.data.chunk_cache import ChunkCache
from jaxcam.interpolation.analysis import encode_colors, estimate_flow_pyramid, select_outer_flows
from jaxcam.interpolation.augmentation import add_caption, render_scene
from jaxcam.interpolation.config import Quality
from jaxcam.interpolation.datasets import Windows
from jaxcam.interpolation.flows import FlowPyramid
from jaxcam.interpolation.pairs import map_over_pair
from jaxcam.interpolation.paths import PATH_SCALE, estimate_curvature
from jaxcam.interpolation.planes import get_array_layout, to_planar
from jaxcam.ops.grids import average_pool
from jaxcam.ops.pixels import quantize_pixels
from jaxcam.synthetic.sprites import RandomSampler

MARGIN = 32
"""Cached frames are this many pixels larger than a crop."""

_CHUNK_SIZE = 8
_FAST_FLOW_PROBABILITY = 1 / 3
# The frames of a window that form its pair, the previous pair and the next pair.
_PAIR_INDICES = [0, 1], [3, 0], [1, 4]

HostOrDevice = np.ndarray | Array


class FlowExamples(NamedTuple):
    frames: UInt8[HostOrDevice, "*n 3 side side 3"]
    """Both inputs, then the target."""
    flows: Float[HostOrDevice, "*n 2 side//2 side//2 4"]
    """As `flows.score_flow` returns them."""
    curvature: Float[HostOrDevice, "*n 2 side//4 side//4 3"]
    true_motion_xy: Float[HostOrDevice, "*n 1 side//2 side//2 2"]
    """Zero unless the example is synthetic."""
    t: Float[HostOrDevice, "*n"]
    gaps: Float[HostOrDevice, "*n 2"]
    synthetic: Bool[HostOrDevice, "*n"]


WindowSampler = Callable[[Int[np.ndarray, "n"], bool], Windows]
"""Maps example indices, and whether the examples are synthetic, to their frames."""


class FlowCache:
    """Holds `size` examples of `sample_windows`, each drawn `reuse` times on average."""

    def __init__(
        self,
        sample_windows: WindowSampler,
        *,
        synthetic_share: float,
        size: int,
        reuse: int,
        seed: int,
        augments: bool,
    ) -> None:
        """If `augments`, some examples get a caption, and some the flow of the `fast` quality."""
        self._sample_windows, self._synthetic_share = sample_windows, synthetic_share
        self._seed, self._augments = seed, augments
        chunk_count, interval = -(-size // _CHUNK_SIZE), reuse * _CHUNK_SIZE
        self._chunks = ChunkCache(self._prepare_chunk, size=chunk_count, interval=interval)

    def load_examples(self, indices: Int[np.ndarray, "n"]) -> FlowExamples:
        """Returns the examples at `indices`, uncropped."""
        chunks = [self._chunks.request_chunk(index // _CHUNK_SIZE) for index in indices.tolist()]
        rows = zip(chunks, indices % _CHUNK_SIZE, strict=True)
        return _stack_examples([_select_row(chunk.result(), row) for chunk, row in rows])

    def sample_crops(self, indices: Int[np.ndarray, "n"], two_frame_share: float) -> FlowExamples:
        """Returns random crops of random examples. Cropping before the upload saves bandwidth."""
        generators = [np.random.default_rng([self._seed, index, 1]) for index in indices.tolist()]
        chunks = [*map(self._chunks.draw_chunk, indices.tolist(), generators)]
        crops = []
        for chunk, rng in zip(chunks, generators, strict=True):
            example = _select_row(chunk.result(), rng.integers(_CHUNK_SIZE))
            top, left = PATH_SCALE * rng.integers(MARGIN // PATH_SCALE + 1, size=2)
            gaps = example.gaps * (rng.random() >= two_frame_share)
            crops.append(_crop_example(example, top, left)._replace(gaps=gaps))
        return _stack_examples(crops)

    def _prepare_chunk(self, index: int) -> FlowExamples:
        rng = np.random.default_rng([self._seed, index, 2])
        is_synthetic = rng.random() < self._synthetic_share
        is_fast = self._augments and rng.random() < _FAST_FLOW_PROBABILITY
        windows = self._sample_windows(index * _CHUNK_SIZE + np.arange(_CHUNK_SIZE), is_synthetic)
        frames = windows.frames
        motion_xy = create_blank_examples(_CHUNK_SIZE, frames.shape[2]).true_motion_xy
        seeds = rng.integers(2**31, size=_CHUNK_SIZE, dtype=np.int32)
        if is_synthetic:
            frames, motion_xy = _render_scenes(frames, windows.t, seeds)
        if self._augments:
            frames = _add_captions(frames, seeds)
        frames = np.asarray(frames)
        pair, *outer_pairs = (frames[:, indices] for indices in _PAIR_INDICES)
        pyramid = _estimate_flows(pair, "fast" if is_fast else "best")
        # Outer flows are averaged over many pixels, so the coarser quality suffices.
        outer = [_estimate_flows(x, "fast") if windows.gaps.any() else pyramid for x in outer_pairs]
        flows, curvature = _pack_fields(pyramid, *outer, windows.gaps)
        synthetic = np.full(_CHUNK_SIZE, is_synthetic)
        fields = jax.device_get((flows, curvature, motion_xy))
        return FlowExamples._make(
            [frames[:, :3].copy(), *fields, windows.t, windows.gaps, synthetic]
        )


def create_blank_examples(count: int, side: int) -> FlowExamples:
    return FlowExamples(
        np.zeros((count, 3, side, side, 3), np.uint8),
        np.zeros((count, 2, side // 2, side // 2, 4), np.float16),
        np.zeros((count, 2, side // PATH_SCALE, side // PATH_SCALE, 3), np.float16),
        np.zeros((count, 1, side // 2, side // 2, 2), np.float16),
        np.full(count, 0.5, np.float32),
        np.ones((count, 2), np.float32),
        np.zeros(count, bool),
    )


def flip_example(example: FlowExamples, key: Key[Array, ""]) -> FlowExamples:
    """Randomly flips one example along x, y and the colours, and transposes it."""
    flips_x, flips_y, flips_colors, transposes = jax.random.bernoulli(key, shape=(4,))

    def flip_image(x: Shaped[Array, "k side side c"]) -> Array:
        x = jnp.where(flips_x, x[:, :, ::-1], x)
        x = jnp.where(flips_y, x[:, ::-1], x)
        return jnp.where(transposes, x.swapaxes(1, 2), x)

    def flip_field(field: Shaped[Array, "k side side c"]) -> Array:
        """The first two channels are a vector."""
        x, y, *scalars = jnp.unstack(flip_image(field).astype(jnp.float32), axis=-1)
        x, y = jnp.where(flips_x, -x, x), jnp.where(flips_y, -y, y)
        return jnp.stack([jnp.where(transposes, y, x), jnp.where(transposes, x, y), *scalars], -1)

    frames, *fields = map(jnp.asarray, example[:4])
    frames = flip_image(jnp.where(flips_colors, frames[..., ::-1], frames))
    return FlowExamples._make([frames, *map(flip_field, fields), *example[4:]])


def _select_row(examples: FlowExamples, row: int | np.integer) -> FlowExamples:
    return FlowExamples(*(np.asarray(array[row]) for array in examples))


def _stack_examples(examples: list[FlowExamples]) -> FlowExamples:
    return FlowExamples(*map(np.stack, zip(*examples, strict=True)))


def _crop_example(example: FlowExamples, top: np.integer, left: np.integer) -> FlowExamples:
    side = example.frames.shape[1]

    def crop_image(x: HostOrDevice) -> HostOrDevice:
        cell = side // x.shape[1]
        size = (side - MARGIN) // cell
        return x[:, top // cell :, left // cell :][:, :size, :size]

    return FlowExamples._make([*map(crop_image, example[:4]), *example[4:]])


@jax.jit
@jax.vmap
def _render_scenes(textures: Array, t: Array, seed: Array) -> tuple[Array, Array]:
    """Replaces the first three frames of a window, which has no neighbours, by a scene."""
    key = jax.random.key(seed)
    frames, motion_xy = render_scene(RandomSampler(key), key, textures[:3] / 255, t)
    motion_xy = average_pool(motion_xy[None], 2).astype(jnp.float16)
    return textures.at[:3].set(_quantize_frames(frames)), motion_xy


@jax.jit
@jax.vmap
def _add_captions(frames: Array, seed: Array) -> Array:
    sampler = RandomSampler(jax.random.fold_in(jax.random.key(seed), 2))
    return _quantize_frames(add_caption(sampler, frames / 255))


def _quantize_frames(frames: Array) -> Array:
    return quantize_pixels(255 * frames, jnp.uint8)


@partial(jax.jit, static_argnames="quality")
def _estimate_flows(pairs: UInt8[Array, "n 2 side side 3"], quality: Quality) -> FlowPyramid:
    encode = partial(encode_colors, layout=get_array_layout(3, pairs.dtype), downscale_factor=1)
    return estimate_flow_pyramid(map_over_pair(encode, to_planar(pairs)), quality)


@jax.jit
def _pack_fields(
    pyramid: FlowPyramid, previous: FlowPyramid, following: FlowPyramid, gaps: Array
) -> tuple[Array, Array]:
    """Returns `FlowExamples.flows` and `FlowExamples.curvature`."""
    outer_flows = select_outer_flows(previous, following)
    fields = estimate_curvature(pyramid[PATH_SCALE], outer_flows, gaps).fields
    return pyramid[2][..., 3:].astype(jnp.float16), fields.astype(jnp.float16)
