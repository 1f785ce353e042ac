"""Adds a residual to each planned warp: the network's correction, and high-frequency vibration."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, pairwise
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxcam.geometry import fields
from jaxcam.registry import Model
from jaxcam.runtime.executor import BatchedStep, Executor
from jaxcam.stabilization import steps
from jaxcam.stabilization.analysis import MotionChunk, PairMotion
from jaxcam.stabilization.config import CHUNK_FRAMES, TEMPORAL_RADIUS
from jaxcam.stabilization.gyro.camera import Camera
from jaxcam.stabilization.gyro.virtual_camera import compute_vibration_shift
from jaxcam.stabilization.model import mask_edge_motion
from jaxcam.stabilization.planner import Planner, Warp
from jaxcam.stabilization.trajectory import is_uneven_interval

LOOKAHEAD_FRAMES = CHUNK_FRAMES + TEMPORAL_RADIUS + 1
"""The most warps that are read after a frame before its refined warp is yielded."""


class RefinedWarp(NamedTuple):
    """A planned warp plus `chunk_residual_uv[0, chunk_index]`, at the centres of output cells."""

    planned: Warp
    chunk_residual_uv: Float[jax.Array, "1 chunk rows columns 2"]
    chunk_index: int


class _Frame(NamedTuple):
    warp: Warp
    time_s: float
    has_valid_cells: bool


class WarpRefiner:
    """Runs `model` in `dtype` on a grid of `grid_shape`. Without a model, only the gyro refines."""

    def __init__(
        self, executor: Executor, grid_shape: tuple[int, int], model: Model | None, dtype: str
    ) -> None:
        self._executor, self._grid_shape = executor, grid_shape
        self._network: BatchedStep | None = None
        if model:
            self._network = executor.bind_step(
                steps.refine_warps, model.params, config=model.config, dtype=dtype
            )
        self._zero_cells = executor.upload_arrays(
            np.zeros((1, CHUNK_FRAMES, *grid_shape, 6), np.float32)
        )

    def precompile_network(self) -> None:
        if self._network:
            frame = _Frame(Warp(1.0, np.zeros((fields.TERM_COUNT, 2)), 0), 0.0, False)
            window = _build_window([frame], range(1), 0, 1.0, self._create_zero_residual())
            self._network.precompile((self._zero_cells,) * 3, window)

    def generate_warps(
        self, chunks: Iterable[MotionChunk], planner: Planner, *, use_flow: bool
    ) -> Iterator[RefinedWarp]:
        """Plans and refines each frame's warp. Without `use_flow`, flow only fills gyro gaps."""
        pending_pairs: deque[PairMotion] = deque()
        # The previous chunk's cells, followed by those of every chunk that is not refined yet.
        cells = deque([self._zero_cells])

        def generate_pairs() -> Iterator[PairMotion]:
            for chunk in chunks:
                cells.append(chunk.cells)
                pending_pairs.extend(chunk.pairs)
                yield from chunk.pairs if use_flow else map(_remove_fitted_motion, chunk.pairs)

        frames = _attach_pairs(planner.plan_warps(generate_pairs()), pending_pairs, use_flow)
        window, start = list(islice(frames, LOOKAHEAD_FRAMES)), 0
        while start < len(window):
            cells_nearby = tuple(islice(chain(cells, [self._zero_cells] * 2), 3))
            for warp in list(self._refine_chunk(window, start, cells_nearby, planner)):
                yield warp
                # Reading one frame for each result keeps the stages on both sides busy.
                window.extend(islice(frames, 1))
            del window[: start + CHUNK_FRAMES - TEMPORAL_RADIUS]
            start = TEMPORAL_RADIUS
            cells.popleft()

    def _refine_chunk(
        self, frames: Sequence[_Frame], start: int, cells: tuple, planner: Planner
    ) -> Iterator[RefinedWarp]:
        """Refines the chunk at `frames[start]`, running the network once for each of its shots."""
        chunk = frames[start : start + CHUNK_FRAMES]
        offset_uv = self._create_zero_residual()
        if planner.camera:
            offset_uv[0, : len(chunk)] = self._compute_vibration(planner.camera, chunk)
        for shot, entries in groupby(enumerate(chunk), key=lambda entry: entry[1].warp.shot):
            if self._network:
                indices = [index for index, frame in enumerate(frames) if frame.warp.shot == shot]
                shot_range = range(indices[0], indices[-1] + 1)
                gain = planner.policy.non_rigid_strength
                window = _build_window(frames, shot_range, start, gain, offset_uv)
                residual_uv = self._network(cells, window)
            else:
                residual_uv = self._executor.upload_arrays(offset_uv)
            yield from (RefinedWarp(frame.warp, residual_uv, index) for index, frame in entries)

    def _create_zero_residual(self) -> Float[np.ndarray, "1 chunk rows columns 2"]:
        return np.zeros((1, CHUNK_FRAMES, *self._grid_shape, 2), np.float32)

    def _compute_vibration(
        self, camera: Camera, frames: Sequence[_Frame]
    ) -> Float[np.ndarray, "frames rows columns 2"]:
        uv = fields.compute_cell_centres(*self._grid_shape).reshape(-1, 2)
        crops, field_uv, _, confidence = map(
            np.array, zip(*(frame.warp for frame in frames), strict=True)
        )
        source_uv = crops[:, None, None] * uv + fields.evaluate_basis(uv) @ field_uv
        times_s = np.array([frame.time_s for frame in frames])
        shift_xy = compute_vibration_shift(
            camera, source_uv * camera.half_size, times_s, confidence * (crops < 1)
        )
        return mask_edge_motion((shift_xy / camera.half_size).reshape(-1, *self._grid_shape, 2))


def _attach_pairs(
    warps: Iterable[Warp], pending_pairs: deque[PairMotion], use_flow: bool
) -> Iterator[_Frame]:
    """Takes each frame's pair from `pending_pairs`, which the planner's lookahead has filled."""
    previous_pair, previous_shot = None, -1
    for warp, next_warp in pairwise(chain(warps, [None])):
        assert warp is not None
        if next_warp is None:
            end_s = previous_pair.time_s + previous_pair.interval_s if previous_pair else 0.0
            yield _Frame(warp, end_s, False)
            return
        pair = pending_pairs.popleft()
        # An acceleration is defined only between two equal intervals of one shot.
        is_valid = (
            previous_pair is not None
            and previous_shot == next_warp.shot
            and not is_uneven_interval(pair.interval_s, previous_pair.interval_s)
            and (use_flow or pair.gyro_fields is None)
        )
        yield _Frame(warp, pair.time_s, is_valid)
        previous_pair, previous_shot = pair, warp.shot


def _build_window(
    frames: Sequence[_Frame], shot: range, start: int, gain: float, offset_uv: np.ndarray
) -> steps.WarpWindow:
    """Outside the indices `shot`, the nearest warp is repeated and cells are invalid."""
    indices = range(start - TEMPORAL_RADIUS, start + LOOKAHEAD_FRAMES)
    warps = [frames[min(max(index, shot[0]), shot[-1])].warp for index in indices]
    return steps.WarpWindow(
        np.array([[warp.crop for warp in warps]], np.float32),
        np.array([[warp.field_uv for warp in warps]], np.float32),
        np.array([[index in shot and frames[index].has_valid_cells for index in indices[:-1]]]),
        np.array([gain], np.float32),
        offset_uv,
    )


def _remove_fitted_motion(pair: PairMotion) -> PairMotion:
    if pair.gyro_fields is None:
        return pair
    return pair._replace(velocity=0 * pair.velocity, acceleration=0 * pair.acceleration)
